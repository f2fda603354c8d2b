"""A job's model and Trainer, as each contender's users would set them up."""

from pathlib import Path
from typing import Any

import torch

from ..case import OURS
from ..models import apply_compile, apply_liger, random_model, with_lora
from .batches import SPECIAL_TOKENS, Row, right_padded
from .contenders import UNSLOTH, Contender
from .job import Job, Model


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def loads_from_disk(job: Job, contender: Contender) -> bool:
    return job.nf4 or contender.method == UNSLOTH


def save(model: Model, folder: Path) -> None:
    """The weights that the other contenders draw, with a tokenizer of bytes, since Unsloth asks for one."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    random_model(model.model_type, model.config, _device()).save_pretrained(folder, max_shard_size="4GB")
    words = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS).save_pretrained(folder)


def base_model(job: Job, contender: Contender, saved: Path) -> tuple[Any, Any]:
    """The model without its adapters, and Unsloth's tokenizer."""
    if contender.method == UNSLOTH:
        from unsloth import FastLanguageModel

        return FastLanguageModel.from_pretrained(
            str(saved),
            max_seq_length=job.batch.longest,
            dtype=torch.bfloat16,
            load_in_4bit=job.nf4,
            full_finetuning=not job.lora,
            use_gradient_checkpointing=job.checkpointing and "unsloth",
        )
    if not job.nf4:
        return random_model(job.model.model_type, job.model.config, _device()), None
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    place = {"": 0 if torch.cuda.is_available() else "cpu"}
    model = AutoModelForCausalLM.from_pretrained(
        saved, dtype=torch.bfloat16, quantization_config=nf4, device_map=place
    )
    return model, None


def arguments_of(job: Job) -> dict[str, Any]:
    return {
        "output_dir": "unused",
        "per_device_train_batch_size": job.batch.rows,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": job.checkpointing,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "optim": "adamw_torch_fused",
        "learning_rate": 2e-4 if job.lora else 2e-5,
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


def stock_trainer(job: Job, contender: Contender, model: Any, rows: list[Row], **arguments: Any) -> Any:
    from transformers import Trainer, TrainingArguments

    if contender.method == "Liger":
        apply_liger(model)
    elif contender.method == "compile":
        apply_compile(model)
    if job.lora:
        torch.manual_seed(0)
        model = with_lora(model, **job.lora)
    args: TrainingArguments
    if contender.method == OURS:
        import kernelgraft

        # An earlier kernelgraft may not know the job's switches.
        switches = {} if contender.folder else job.switches | contender.switches
        args = kernelgraft.TrainingArguments(use_kernelgraft=True, kernelgraft_config=switches, **arguments)
    else:
        args = TrainingArguments(**arguments)
    return Trainer(model=model, args=args, train_dataset=rows, data_collator=right_padded)


def unsloth_trainer(job: Job, model: Any, tokenizer: Any, rows: list[Row], **arguments: Any) -> Any:
    """Its own SFTTrainer, padding-free, with its own checkpointing."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
    from unsloth import FastLanguageModel

    if job.lora:
        model = FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=job.checkpointing and "unsloth", random_state=0, **job.lora
        )
    dataset = Dataset.from_list([{name: ids.tolist() for name, ids in row.items()} for row in rows])
    args = SFTConfig(padding_free=True, max_length=None, dataset_num_proc=1, **arguments)
    return SFTTrainer(model=model, args=args, train_dataset=dataset, processing_class=tokenizer)
