"""Watches a Trainer through two passes over the same batches, and takes the figures.

The first pass is that of a new process. It includes loading kernels, compiling those that no cache has, our
probes, tracing, cuDNN's plans, graph captures and the optimizer's state, and not building or patching the
model. `compiled_kernels` counts what Triton's cache lacked.
"""

import gc
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import triton
from torch import Tensor
from transformers import TrainerCallback

Figures = dict[str, Any]


def wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


class Passes(TrainerCallback):
    """Gives `tell` each figure as soon as it is known, so that a later failure loses none."""

    def __init__(self, trainer: Any, steps: int, tell: Callable[[Figures], None]) -> None:
        self.steps, self.tell = steps, tell
        self.second: list[float] = []
        self.loss_sums: dict[int, Tensor] = {}
        self.norms: dict[int, Tensor] = {}
        self.compiled = 0
        self.script = self._script()
        log = trainer._maybe_log_save_evaluate

        # Logging each step would add a host sync to it, so the tensors are kept and read later.
        def keep_and_log(loss_sum: Tensor, norm: Any, *args: Any, **kwargs: Any) -> Any:
            self.loss_sums[trainer.state.global_step] = loss_sum.clone()
            self.norms[trainer.state.global_step] = torch.as_tensor(norm).clone()
            return log(loss_sum, norm, *args, **kwargs)

        trainer._maybe_log_save_evaluate = keep_and_log

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        next(self.script)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        next(self.script, None)

    def curves(self) -> Figures:
        sums = [0.0, *map(float, self.loss_sums.values())]
        return {
            "losses": [after - before for before, after in pairwise(sums)],
            "gradient_norms": [float(norm) for norm in self.norms.values()],
        }

    def _count_compilation(self, *, cache_hit: bool, **_: Any) -> None:
        self.compiled += not cache_hit

    def _pass(self, times: list[float], wait_after: int) -> Iterator[None]:
        """Fills `times`, in ms. A step's end is the host's, except at `wait_after` and the last."""
        wait()
        ends = [time.perf_counter()]
        for step in range(1, self.steps + 1):
            yield
            if step in (wait_after, self.steps):
                wait()
            ends.append(time.perf_counter())
        times += [1e3 * (after - before) for before, after in pairwise(ends)]

    def _script(self, wait_after: int = 0) -> Iterator[None]:
        """Time both passes, with a `yield` for each step. The second also syncs after step `wait_after`."""
        steps, on_gpu = self.steps, torch.accelerator.is_available()
        triton.knobs.compilation.listener = self._count_compilation
        gc.collect()
        if on_gpu:
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats()
        first: list[float] = []
        yield from self._pass(first, wait_after=1)
        self.tell({"first_pass_ms": sum(first) / steps, "first_pass_steps_ms": first})
        # A job's first step is never captured, so its batch runs once more before the clock starts.
        yield
        yield from self._pass(self.second, wait_after)
        self.tell({
            "ms": sum(self.second) / steps,
            "steps_ms": self.second,
            # Allocated memory would leave out the pools of CUDA graphs.
            "reserved_mib": torch.accelerator.max_memory_reserved() / 2**20 if on_gpu else 0.0,
            "compiled_kernels": self.compiled,
        })  # fmt: skip


def train_timed(trainer: Any, passes: Passes, steps: int) -> None:
    """Train under `passes`, and check that the trainer's data gave so many `steps`."""
    trainer.add_callback(passes)
    trainer.train()
    passes.tell(passes.curves())
    if trainer.state.global_step != steps:
        raise RuntimeError(f"the trainer took {trainer.state.global_step} steps, and not {steps}")
