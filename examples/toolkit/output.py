"""The output folder, and the checkpoint in it."""

from argparse import Namespace

from transformers import Trainer


def make_output_folder(options: Namespace) -> None:
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"error: cannot create --output {options.output}: {error.strerror}.") from error


def save_checkpoint(trainer: Trainer, options: Namespace) -> None:
    """Saves the model or its adapters, in a form that loads without kernelgraft."""
    checkpoint = options.output / ("adapter" if options.lora else "model")
    trainer.model.config.use_cache = True  # Trainer turned it off, and whoever loads the model will generate.
    trainer.save_model(str(checkpoint))
    if trainer.args.should_save:  # This pickle is the only file that would need kernelgraft to open.
        (checkpoint / "training_args.bin").unlink(missing_ok=True)
    trainer.accelerator.print(f"Saved {checkpoint}")
