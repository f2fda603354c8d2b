"""GPU time, wall time, peak memory, and the card's two ceilings."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .case import Step

MARKER = "spin_kernel"


def mark() -> None:
    torch.cuda._sleep(1)


def gpu_events(profiler: Any) -> list[Any]:
    """Kernels and copies, in the order of their starts. Those of a replayed CUDA graph are among them."""
    events = profiler.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
    return sorted(on_gpu, key=lambda e: e.start_ns())


def busy_ms(events: Iterable[Any]) -> float:
    """How long at least one of the sorted `events` ran. Where streams overlap, it is less than their sum."""
    busy = reached = 0
    for event in events:
        end = event.start_ns() + event.duration_ns()
        busy += max(end - max(event.start_ns(), reached), 0)
        reached = max(reached, end)
    return busy / 1e6


def longest_kernels(kernels: Counter[str]) -> list[tuple[str, float]]:
    return [(name[:160], round(ms, 5)) for name, ms in kernels.most_common(40)]


def kernel_times(steps: Iterable[Step]) -> list[Counter[str]]:
    """The milliseconds that the GPU spent in each kernel, for each step and after each `mark` in one."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for step in steps:
            mark()
            step()
        torch.cuda.synchronize()
    found: list[Counter[str]] = []
    for event in gpu_events(profiler):
        if MARKER in event.name():
            found.append(Counter())
        elif found:
            found[-1][event.name()] += event.duration_ns() / 1e6
    return found


def median_run(runs: list[Counter[str]]) -> Counter[str]:
    return sorted(runs, key=Counter.total)[len(runs) // 2]


def wall_ms(step: Step, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_bytes(step: Step) -> tuple[int, int]:
    """The most memory allocated during `step`: in all, and beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def counted_replays() -> Iterator[Callable[[], int]]:
    """Gives a function that says how often any CUDA graph has been replayed within the block."""
    replay, count = torch.cuda.CUDAGraph.replay, 0

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal count
        count += 1
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield lambda: count


def ceilings() -> tuple[float, float]:
    """Bytes read and written per second by a copy, and FLOPs per second of a bf16 matmul."""

    def rate(amount: int, step: Callable[[], object]) -> float:
        return 1e3 * amount / median_run(kernel_times([step] * 15)).total()

    source = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    square = source[:8192, :8192].contiguous()
    return rate(2 * source.nbytes, lambda: target.copy_(source)), rate(2 * 8192**3, lambda: square @ square)
