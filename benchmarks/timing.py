"""GPU time, wall time, peak memory, and the card's two ceilings."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch.profiler import ProfilerActivity, profile

from .case import Step

MARKER = "spin_kernel"


def mark() -> None:
    torch.cuda._sleep(1)


def kernel_times(steps: Iterable[Step]) -> list[Counter[str]]:
    """The milliseconds that the GPU spent in each kernel, for each step and after each `mark` in one."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for step in steps:
            mark()
            step()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    found: list[Counter[str]] = []
    for event in sorted(on_gpu, key=lambda e: e.start_ns()):
        if MARKER in event.name():
            found.append(Counter())
        elif found and not event.is_user_annotation():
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


def ceilings() -> tuple[float, float]:
    """Bytes read and written per second by a copy, and FLOPs per second of a bf16 matmul."""

    def rate(amount: int, step: Callable[[], object]) -> float:
        return 1e3 * amount / median_run(kernel_times([step] * 15)).total()

    source = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    square = source[:8192, :8192].contiguous()
    return rate(2 * source.nbytes, lambda: target.copy_(source)), rate(2 * 8192**3, lambda: square @ square)
