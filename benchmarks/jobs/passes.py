"""Watches a Trainer through its passes, and takes the figures.

The first pass is that of a new process, alone on the GPU, after a rehearsal has filled the compilers' disk
caches. It includes loading kernels, our probes, tracing, cuDNN's plans, graph captures and the optimizer's
state, and not building or patching the model. `compiled_kernels` counts what Triton's cache still lacked.
"""

import cProfile
import gc
import io
import pstats
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import triton
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

from ..timing import busy_ms, gpu_events, longest_kernels
from .job import Schedule

Figures = dict[str, Any]


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def gpu_figures(profiler: Any, steps: int, wall_ms: float) -> Figures:
    """`wall_ms` is a step's time on the same batches without the profiler, which slows the host."""
    events = gpu_events(profiler)
    if not events:
        return {}
    kernels: Counter[str] = Counter()
    for event in events:
        kernels[event.name()] += event.duration_ns() / 1e6 / steps
    replays = {
        e.correlation_id() for e in profiler.profiler.kineto_results.events() if "GraphLaunch" in e.name()
    }
    gpu_ms = busy_ms(events) / steps
    return {
        "gpu_ms": gpu_ms,
        "idle": max(1 - gpu_ms / wall_ms, 0.0),
        "launches": len(events) / steps,
        "graph_replays": len(replays) / steps,
        "launches_in_graphs": sum(event.correlation_id() in replays for event in events) / steps,
        "kernels_ms": longest_kernels(kernels),
    }


class Passes(TrainerCallback):
    """Gives `tell` each figure as soon as it is known, so that a later failure loses none."""

    def __init__(self, trainer: Any, schedule: Schedule, tell: Callable[[Figures], None]) -> None:
        self.schedule, self.tell = schedule, tell
        self.loss_sums: dict[int, Tensor] = {}
        self.norms: dict[int, Tensor] = {}
        self.compiled = 0
        self.script = self._script()
        log = trainer._maybe_log_save_evaluate

        # Logging each step would add a wait for the GPU to it, so the tensors are kept and read later.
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
        _wait()
        ends = [time.perf_counter()]
        for step in range(1, self.schedule.steps + 1):
            yield
            if step in (wait_after, self.schedule.steps):
                _wait()
            ends.append(time.perf_counter())
        times += [1e3 * (after - before) for before, after in pairwise(ends)]

    def _script(self) -> Iterator[None]:
        """Each `yield` is one training step."""
        steps, profiled, on_gpu = self.schedule.steps, self.schedule.profiled, torch.cuda.is_available()
        triton.knobs.compilation.listener = self._count_compilation
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        first: list[float] = []
        yield from self._pass(first, wait_after=1)
        self.tell({"first_pass_ms": sum(first) / steps, "first_pass_steps_ms": first})
        second: list[float] = []
        yield from self._pass(second, wait_after=profiled)
        self.tell({
            "ms": sum(second) / steps,
            "steps_ms": second,
            # Allocated memory would leave out the pools of CUDA graphs.
            "reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
            "compiled_kernels": self.compiled,
        })  # fmt: skip

        # Once the profiler has run, it slows every launch in the process, so the clock goes first.
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            yield from [None] * profiled
            _wait()
        self.tell(gpu_figures(profiler, profiled, sum(second[:profiled]) / profiled))

        if self.schedule.host_profile:
            # The backward pass moves to this thread, where cProfile sees it.
            with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as host:
                yield from [None] * profiled
            text = io.StringIO()
            stats = pstats.Stats(host, stream=text)
            for order in ("tottime", "cumtime"):
                stats.sort_stats(order).print_stats(60)
            self.tell({"host_profile": text.getvalue()})
