"""The stock Trainer, set up for tiny models."""

import torch
import transformers
from transformers import PrinterCallback, Trainer

import kernelgraft
from support import ON_GPU
from support.steps import collate, records

# Transformers has renamed this argument.
RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if RENAMED else "gradient_checkpointing"


def arguments(folder, checkpointing=False, kind=kernelgraft.TrainingArguments, **changes):
    settings = {
        "use_kernelgraft": True,
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 2e-3,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": not ON_GPU,
        CHECKPOINTING: checkpointing,
    }
    return kind(output_dir=str(folder), **settings | changes)


def make_trainer(model, args, **more):
    trainer = Trainer(
        model, args, data_collator=collate, train_dataset=records(240), eval_dataset=records(4), **more
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def logged_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def example_tolerance():
    """For the examples' losses, relative: one rounding of bf16 on a GPU, and a few float32 sums on a CPU."""
    return torch.finfo(torch.bfloat16).eps / 2 if ON_GPU else 16 * torch.finfo(torch.float32).eps
