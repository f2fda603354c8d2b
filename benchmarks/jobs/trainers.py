"""A job's model and Trainer, as each contender's users would set them up."""

from pathlib import Path
from typing import Any

import torch

from ..case import OURS
from ..models import apply_compile, apply_liger, apply_torchao, random_model
from .contenders import TORCHAO, UNSLOTH, Contender
from .job import Job, Model
from .shared.batches import SPECIAL_TOKENS, Row
from .shared.training import stock_trainer, training_device, with_lora
from .trl_trainers import trl_trainer


def loads_from_disk(job: Job, contender: Contender) -> bool:
    return job.nf4 or contender.method == UNSLOTH


def save(model: Model, folder: Path) -> None:
    """The weights that the other contenders draw, with a tokenizer of bytes, since Unsloth asks for one."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    random_model(model.model_type, model.config, training_device()).save_pretrained(
        folder, max_shard_size="4GB"
    )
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
        return random_model(job.model.model_type, job.model.config, training_device()), None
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


def trainer_of(
    job: Job, contender: Contender, model: Any, tokenizer: Any, rows: list[Row], **settings: Any
) -> Any:
    if contender.method == UNSLOTH:
        return _unsloth_trainer(job, model, tokenizer, rows, **settings)
    if contender.method == "Liger":
        apply_liger(model)
    elif contender.method == "compile":
        apply_compile(model)
    elif contender.method == TORCHAO:
        apply_torchao(model)
    if job.lora:
        model = with_lora(model, **job.lora)
    switches = None
    if contender.method == OURS:
        # An earlier kernelgraft may not know the job's switches.
        switches = {} if contender.folder else job.switches | contender.switches
    if job.trl:
        return trl_trainer(job.trl, model, tokenizer, rows, switches, **settings)
    return stock_trainer(model, rows, switches, **settings)


def _unsloth_trainer(job: Job, model: Any, tokenizer: Any, rows: list[Row], **settings: Any) -> Any:
    """Its own versions of TRL's trainers, with its own checkpointing. Its SFT is padding-free."""
    from unsloth import FastLanguageModel

    if job.lora:
        model = FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=job.checkpointing and "unsloth", random_state=0, **job.lora
        )
    if job.trl == "DPO":
        return trl_trainer("DPO", model, None, rows, None, **settings)
    return trl_trainer("SFT", model, tokenizer, rows, None, padding_free=True, **settings)
