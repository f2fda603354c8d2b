"""Time a plan unpatched and patched. Each side has a process, so neither inherits the other's memory."""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ...kernels.runtime.device import cap_memory, device_name
from ...patching.report import report
from .estimate import planned_memory
from .plan import OPTIMIZERS, Plan
from .timing import training
from .timing.batches import order_of, rows_of
from .timing.worker import Worker

Figures = dict[str, Any]
SIDES = "unpatched", "patched"


def _load() -> None:
    importlib.import_module("transformers.trainer")


def measure(tell: Callable[[Figures], None], plan: Plan, patched: bool) -> None:
    from transformers import TrainerCallback

    from ...patching.quantizer import quantising_experts
    from .timing.passes import Passes, train_timed

    class Progress(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            tell({"steps_done": state.global_step})

    device = training.training_device()
    tell({"device": device_name(torch.device(device))})
    if plan.memory:
        cap_memory(plan.memory)
    with quantising_experts() if plan.qlora and patched else contextlib.nullcontext():
        model = (
            training.drawn_in_nf4(plan.config) if plan.qlora else training.drawn_model(plan.config, device)
        )
    batches = rows_of(plan.batch, plan.steps, plan.config.get_text_config().vocab_size)
    trainer = training.stock_trainer(
        training.with_lora(model, **plan.lora) if plan.lora else model,
        [row for step in order_of(plan.steps) for row in batches[step]],
        plan.switches if patched else None,
        **training.settings_for(plan.batch.rows, bool(plan.lora), plan.checkpointing)
        | {"optim": OPTIMIZERS[plan.optimizer].name},
    )
    trainer.add_callback(Progress())
    train_timed(trainer, Passes(trainer, plan.steps, tell), len(order_of(plan.steps)))
    if patched:
        tell({"report": str(report(trainer.model)), **planned_memory(trainer.model)})


def time_side(plan: Plan, side: str) -> Figures:
    """What `measure` told, with its output and any "error". Progress goes to the standard error."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tqdm(total=len(order_of(plan.steps)), desc=f"{side}: building", unit="step", file=sys.stderr) as bar,
    ):

        def show(found: Figures) -> None:
            if done := found.get("steps_done"):
                bar.set_description(f"{side}: {'warming up' if done < plan.steps else 'timing'}", False)
                bar.update(done - bar.n)

        worker = Worker(_load, "spawn", Path(scratch), timeout=None)
        try:
            return worker.run(measure, plan, side == "patched", keep=show)
        finally:
            worker.stop()
