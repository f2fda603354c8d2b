"""A model with random bf16 weights, and the Trainer that trains it with fused AdamW and clipping."""

from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

import torch

from .batches import Row, right_padded


def training_device() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if found is None else found.type


def auto_class_of(config: Any) -> Any:
    """What loads such a model with its loss on the next token, if anything does."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    classes = AutoModelForImageTextToText, AutoModelForCausalLM
    return next((auto for auto in classes if type(config) in auto._model_mapping), None)


def drawn_model(config: Any, device: str) -> Any:
    """A model with random weights on `device`, which are the same at each call."""
    config.get_text_config().use_cache = False
    torch.manual_seed(0)
    with torch.device(device):
        return auto_class_of(config).from_config(config, dtype=torch.bfloat16).train()


def in_nf4() -> dict[str, Any]:
    """The keywords with which `from_pretrained` loads a model for QLoRA, without Hub kernels."""
    from transformers import BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    place = {"": 0 if torch.accelerator.is_available() else "cpu"}
    return {"dtype": torch.bfloat16, "quantization_config": nf4, "device_map": place, "use_kernels": False}


def drawn_in_nf4(config: Any) -> Any:
    """A model with random 4-bit weights. They share their draws, so that the 16-bit model need not fit."""
    empty = drawn_model(config, "meta")
    # Transformers initialises the vectors, which the state lacks.
    shapes = {name: p.shape for name, p in empty.named_parameters() if p.ndim > 1 or name.endswith(".bias")}
    draws = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16).normal_(
        std=0.02
    )
    state = {name: draws[: shape.numel()].view(shape) for name, shape in shapes.items()}
    return type(empty).from_pretrained(None, config=config, state_dict=state, **in_nf4()).train()


def with_lora(model: Any, **settings: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def settings_for(rows: int, lora: bool, checkpointing: bool) -> dict[str, Any]:
    return {
        "output_dir": "unused",
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": checkpointing,
        "bf16": True,
        "use_cpu": training_device() == "cpu",
        "optim": "adamw_torch_fused",
        "learning_rate": 2e-4 if lora else 2e-5,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "seed": 0,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def arguments_of(kind: type, switches: Mapping[str, Any] | None, **settings: Any) -> Any:
    """Build training arguments of the class `kind`, with our flag unless `switches` is None."""
    if switches is not None:
        import kernelgraft

        kind = make_dataclass(kind.__name__, [], bases=(kernelgraft.KernelgraftArguments, kind))
        settings |= {"use_kernelgraft": True, "kernelgraft_config": dict(switches)}
    args = kind(**settings)
    # Trainer would give each GPU that it sees a copy of the model and a batch.
    args._n_gpu = min(args.n_gpu, 1)
    return args


def stock_trainer(model: Any, rows: list[Row], switches: Mapping[str, Any] | None, **settings: Any) -> Any:
    from transformers import Trainer, TrainingArguments

    args = arguments_of(TrainingArguments, switches, **settings)
    return Trainer(model=model, args=args, train_dataset=rows, data_collator=right_padded)
