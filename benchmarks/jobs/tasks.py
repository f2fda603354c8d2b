"""What a contender's process is asked to do. Each task takes `tell`, which sends figures to the parent."""

import importlib.metadata
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernelgraft
from kernelgraft.commands.bench.timing.batches import IGNORED, Row, right_padded
from kernelgraft.commands.bench.timing.training import settings_for
from kernelgraft.kernels.runtime.device import cap_memory

from ..case import OURS
from ..rehearsal import share_the_gpu
from . import engines, trainers
from .contenders import Contender
from .images import text_vocabulary
from .job import Job, Model, Schedule
from .trl_trainers import as_pairs, prompt_of

Tell = Callable[[dict[str, Any]], None]
LIBRARIES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "accelerate",
    "bitsandbytes",
    "unsloth",
    "trl",
    "torchao",
    "deepspeed",
)


def scored_tokens(batch: Row) -> Tensor:
    """The labels that a loss sees, whether the rows are padded or laid end to end. No row's first is one."""
    scored = batch["labels"] != IGNORED
    scored[:, 0] = False
    if "position_ids" in batch:
        scored &= batch["position_ids"] != 0
    return batch["labels"][scored].cpu()


def _is_the_jobs(batch: Any, rows: list[Row], job: Job) -> bool:
    """Whether the trainer's first batch holds `rows`, those of the first step."""
    if job.trl == "GRPO":
        return [record["prompt"] for record in batch] == [prompt_of(row) for row in rows]
    rows = rows[: job.batch.rows]
    if job.objective.auto_class:
        return torch.equal(batch["input_ids"].cpu(), right_padded(rows)["input_ids"])
    if job.trl != "DPO":
        return torch.equal(scored_tokens(batch), scored_tokens(right_padded(rows)))
    answers = torch.cat([pair[side] for side in ("chosen", "rejected") for pair in as_pairs(rows)])
    return torch.equal(batch["input_ids"][batch["completion_mask"].bool()].cpu(), answers)


def _versions() -> dict[str, str]:
    """The versions of the libraries that this process has imported."""
    found = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    # Liger has no `__version__`.
    if "liger_kernel" in sys.modules:
        found["liger-kernel"] = importlib.metadata.version("liger-kernel")
    return found


def prepared_trainer(
    tell: Tell, job: Job, contender: Contender, saved: Path, order: list[int], **changes: Any
) -> Any:
    model, tokenizer = trainers.base_model(job, contender, saved)
    if job.nf4 and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise RuntimeError("the model was loaded without NF4 weights")
    text = model.config.get_text_config()
    tell({"parameters": model.num_parameters(), "layers": text.num_hidden_layers})
    batches = job.batches((max(order) + 1) * job.accumulation, text_vocabulary(model.config))
    if job.image:
        batches = [[job.image.before(row, model.config) for row in batch] for batch in batches]
    places = (step * job.accumulation + part for step in order for part in range(job.accumulation))
    rows = [row for place in places for row in batches[place]]
    settings = settings_for(job.batch.rows, bool(job.lora), job.checkpointing)
    settings |= {"gradient_accumulation_steps": job.accumulation} | job.objective.settings | changes
    if job.engine:
        settings |= engines.set_up(job.engine, model)
    trainer = trainers.trainer_of(job, contender, model, tokenizer, rows, **settings)
    first = next(iter(trainer.get_train_dataloader()))
    if not _is_the_jobs(first, rows[: job.batch.rows * job.accumulation], job):
        raise RuntimeError("the trainer's first batch does not score the tokens of the job's first batch")
    tell({
        "trainer": type(trainer).__name__,
        "first_batch": [len(first)] if job.trl == "GRPO" else list(first["input_ids"].shape),
        "versions": _versions(),
    })  # fmt: skip
    return trainer


def _evaluate(trainer: Any) -> float:
    """The mean loss on the trainer's training rows."""
    trainer.args.per_device_eval_batch_size = trainer.args.per_device_train_batch_size
    trainer.args.prediction_loss_only = True
    return trainer.evaluate(trainer.train_dataset)["eval_loss"]


def save(tell: Tell, model: Model, folder: Path) -> None:
    trainers.save(model, folder)


def rehearse(tell: Tell, job: Job, contender: Contender, saved: Path, schedule: Schedule) -> None:
    """Meets every batch once. Other processes share the GPU, so the optimizer is one without state."""
    share_the_gpu()
    trainer = prepared_trainer(tell, job, contender, saved, [*range(schedule.steps)], optim="sgd")
    _evaluate(trainer) if job.evaluates else trainer.train()


def measure(tell: Tell, job: Job, contender: Contender, saved: Path, schedule: Schedule) -> None:
    from kernelgraft.commands.bench.timing.passes import train_timed

    from .passes import ProfiledPasses

    if job.cap and torch.cuda.is_available():
        cap_memory(job.cap)
    order = schedule.order()
    trainer = prepared_trainer(tell, job, contender, saved, order)
    passes = ProfiledPasses(trainer, schedule, tell)
    if job.evaluates:
        trainer.add_callback(passes)
        passes.on_train_begin()
        tell({"losses": [_evaluate(trainer)]})
    else:
        train_timed(trainer, passes, len(order))
    if job.engine:
        engines.check_ran(job.engine, trainer)
    if job.trl == "GRPO":
        tell({"reply_tokens": statistics.mean(trainer.reward_funcs[0].lengths[schedule.warm_up :])})
    if contender.method == OURS:
        from kernelgraft.commands.bench.estimate import planned_memory

        tell({"report": str(kernelgraft.report(trainer.model)), **planned_memory(trainer.model)})
