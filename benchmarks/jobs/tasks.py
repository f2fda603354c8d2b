"""What a contender's process is asked to do. Each task takes `tell`, which sends figures to the parent."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..case import OURS
from ..rehearsal import share_the_gpu
from . import trainers
from .batches import right_padded, rows_of, scored_tokens
from .contenders import UNSLOTH, Contender
from .job import Job, Model, Schedule

Tell = Callable[[dict[str, Any]], None]
LIBRARIES = ("torch", "triton", "transformers", "peft", "accelerate", "bitsandbytes", "unsloth", "trl")


def prepared_trainer(
    tell: Tell, job: Job, contender: Contender, saved: Path, order: list[int], **changes: Any
) -> Any:
    model, tokenizer = trainers.base_model(job, contender, saved)
    if job.nf4 and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise RuntimeError("the model was loaded without NF4 weights")
    tell({"parameters": model.num_parameters(), "layers": model.config.num_hidden_layers})
    batches = rows_of(job.batch, max(order) + 1, model.config.vocab_size)
    rows = [row for index in order for row in batches[index]]
    arguments = trainers.arguments_of(job) | changes
    if contender.method == UNSLOTH:
        trainer = trainers.unsloth_trainer(job, model, tokenizer, rows, **arguments)
    else:
        trainer = trainers.stock_trainer(job, contender, model, rows, **arguments)
    first = next(iter(trainer.get_train_dataloader()))
    if not torch.equal(scored_tokens(first), scored_tokens(right_padded(batches[0]))):
        raise RuntimeError("the trainer's first batch does not score the tokens of the job's first batch")
    tell({
        "trainer": type(trainer).__name__,
        "first_batch": list(first["input_ids"].shape),
        "versions": {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)},
    })  # fmt: skip
    return trainer


def save(tell: Tell, model: Model, folder: Path) -> None:
    trainers.save(model, folder)


def rehearse(tell: Tell, job: Job, contender: Contender, saved: Path, schedule: Schedule) -> None:
    """Meets every batch once. Other processes share the GPU, so the optimizer is one without state."""
    share_the_gpu()
    prepared_trainer(tell, job, contender, saved, [*range(schedule.steps)], optim="sgd").train()


def measure(tell: Tell, job: Job, contender: Contender, saved: Path, schedule: Schedule) -> None:
    from .passes import Passes

    order = schedule.order()
    trainer = prepared_trainer(tell, job, contender, saved, order)
    passes = Passes(trainer, schedule, tell)
    trainer.add_callback(passes)
    trainer.train()
    tell(passes.curves())
    if contender.method == OURS:
        import kernelgraft

        tell({"report": str(kernelgraft.report(trainer.model))})
    if trainer.state.global_step != len(order):
        raise RuntimeError(f"the trainer took {trainer.state.global_step} steps, and not {len(order)}")
