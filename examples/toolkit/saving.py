"""Saves checkpoints that plain Transformers and PEFT can load."""

from pathlib import Path

from accelerate import PartialState
from transformers import PreTrainedModel, Trainer


def save_as_base_model(model: PreTrainedModel, folder: Path) -> str:
    """An adapter is useless without its base model, and a randomly initialised one exists nowhere else."""
    if PartialState().is_main_process:
        model.save_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder.resolve())
    PartialState().wait_for_everyone()
    return model.name_or_path


def save_checkpoint(trainer: Trainer, folder: Path) -> None:
    # Trainer turns the key-value cache off for training; whoever loads the model will want to generate.
    trainer.model.config.use_cache = True
    trainer.save_model(str(folder))
    if trainer.args.should_save:
        # This pickle of our arguments class is the only file that would need kernelgraft to open.
        (folder / "training_args.bin").unlink(missing_ok=True)
