"""A job's model and Trainer, as each contender's users would set them up."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelgraft.commands.bench.timing.batches import SPECIAL_TOKENS, Row
from kernelgraft.commands.bench.timing.training import arguments_of, drawn_in_nf4, in_nf4

from ..case import OURS
from ..models import apply_compile, apply_liger, apply_torchao, config_of, random_model, with_lora
from .contenders import TORCHAO, UNSLOTH, Contender
from .engines import FSDP2
from .job import Job, Model
from .objectives import NEXT_TOKEN
from .trl_trainers import trl_trainer


def loads_from_disk(job: Job, contender: Contender) -> bool:
    return (job.nf4 and not job.nf4_experts) or contender.method == UNSLOTH


def save(model: Model, folder: Path) -> None:
    """The weights that the other contenders draw, with a tokenizer of bytes, since Unsloth asks for one."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    random_model(model.model_type, model.config).save_pretrained(folder, max_shard_size="4GB")
    words = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS).save_pretrained(folder)


def base_model(job: Job, contender: Contender, saved: Path) -> tuple[Any, Any]:
    """The model without its adapters, and Unsloth's tokenizer."""
    if contender.method == UNSLOTH:
        if job.objective != NEXT_TOKEN:
            raise ValueError("Unsloth is timed with its own trainers, which lack this job's loss")
        from unsloth import FastLanguageModel

        return FastLanguageModel.from_pretrained(
            str(saved),
            max_seq_length=job.batch.longest + (job.prompts.longest if job.prompts else 0),
            dtype=torch.bfloat16,
            load_in_4bit=job.nf4,
            full_finetuning=not job.lora,
            use_gradient_checkpointing=job.checkpointing and "unsloth",
        )
    if not job.nf4:
        return random_model(job.model.model_type, job.model.config, job.objective.auto_class), None
    if job.nf4_experts:
        from kernelgraft.patching.quantizer import quantising_experts

        # In 16 bits these models may not fit the disk.
        with quantising_experts():
            return drawn_in_nf4(config_of(job.model.model_type, job.model.config)), None
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(saved, **in_nf4()), None


def trainer_of(
    job: Job, contender: Contender, model: Any, tokenizer: Any, rows: list[Row], **settings: Any
) -> Any:
    if contender.method == UNSLOTH:
        return _unsloth_trainer(job, model, tokenizer, rows, **settings)
    if contender.method == "Liger":
        # Its fused loss reads the head's weight while FSDP2 has it sharded, and fails.
        apply_liger(model, fused_loss=job.engine != FSDP2)
    elif contender.method == "compile":
        apply_compile(model)
    elif contender.method == TORCHAO:
        apply_torchao(model)
    if job.lora:
        model = with_lora(model, job.objective.peft_task, **job.lora)
    switches = job.switches | contender.switches if contender.method == OURS else None
    if job.trl:
        return trl_trainer(job, model, tokenizer, rows, switches, **settings)
    return _trainer(job, model, rows, switches, **settings)


def _trainer(job: Job, model: Any, rows: list[Row], switches: dict[str, Any] | None, **settings: Any) -> Any:
    from transformers import Trainer, TrainingArguments

    objective = job.objective
    collate = job.image.collator(objective.collate, model.config) if job.image else objective.collate

    class OwnLossTrainer(Trainer):
        def compute_loss(self, model: Any, inputs: Row, *_: Any, **__: Any) -> torch.Tensor:
            return objective.loss(model, inputs)

    # The collator reads each row's labels, which a base model's forward does not name.
    args = arguments_of(TrainingArguments, switches, remove_unused_columns=False, **settings)
    kind = OwnLossTrainer if objective.loss else Trainer
    return kind(model=model, args=args, train_dataset=rows, data_collator=collate)


def _unsloth_trainer(job: Job, model: Any, tokenizer: Any, rows: list[Row], **settings: Any) -> Any:
    """Its own versions of TRL's trainers, with its own checkpointing. Its SFT is padding-free."""
    from unsloth import FastLanguageModel

    if job.lora:
        model = FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=job.checkpointing and "unsloth", random_state=0, **job.lora
        )
    if job.trl in ("DPO", "GRPO"):
        return trl_trainer(job, model, None, rows, None, **settings)
    return trl_trainer(replace(job, trl="SFT"), model, tokenizer, rows, None, padding_free=True, **settings)
