"""Times the passes of a schedule, and then runs some batches again under the profilers."""

import cProfile
import io
import pstats
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from kernelgraft.commands.bench.timing.passes import Figures, Passes, wait

from ..timing import busy_ms, gpu_events, longest_kernels
from .job import Schedule

WARM_UP_TOKENS = 2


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


class ProfiledPasses(Passes):
    def __init__(self, trainer: Any, schedule: Schedule, tell: Callable[[Figures], None]) -> None:
        self.trainer, self.schedule = trainer, schedule
        super().__init__(trainer, schedule.steps, tell)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self.on_step_end()

    def _warm_up(self) -> Iterator[None]:
        config = self.trainer.generation_config
        usual, config.max_new_tokens = config.max_new_tokens, WARM_UP_TOKENS
        yield
        config.max_new_tokens = usual

    def _script(self, wait_after: int = 0) -> Iterator[None]:
        profiled, on_gpu = self.schedule.profiled, torch.cuda.is_available()
        if self.schedule.warm_up:
            yield from self._warm_up()
        passes = super()._script(wait_after=profiled)
        yield from islice(passes, self.steps)
        # The schedule's untimed steps take the place of the single one after the first pass.
        next(passes)
        yield from [None] * len(self.schedule.between)
        yield from passes
        if not profiled:
            return

        # Once the profiler has run, it slows every launch in the process, so the clock goes first.
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            yield from [None] * profiled
            wait()
        self.tell(gpu_figures(profiler, profiled, sum(self.second[:profiled]) / profiled))

        if self.schedule.host_profile:
            # The backward pass moves to this thread, where cProfile sees it.
            with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as host:
                yield from [None] * profiled
            text = io.StringIO()
            stats = pstats.Stats(host, stream=text)
            for order in ("tottime", "cumtime"):
                stats.sort_stats(order).print_stats(60)
            self.tell({"host_profile": text.getvalue()})
