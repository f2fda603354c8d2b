"""One contender on one case."""

import re
import time
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgraft.kernels.runtime.launch import launch_counts

from .case import Case, Step
from .cases import CASES
from .timing import kernel_times, longest_kernels, mark, peak_bytes, wall_ms

# By their kernels' names, in this order. Our attention kernels count as attention.
LIBRARIES = {
    "attention": re.compile("flash|fmha|sdpa|cudnn::fusion|^attention_", re.IGNORECASE),
    "matmul": re.compile("gemm|nvjet|cutlass|cublas|splitk", re.IGNORECASE),
}
PARTS = ("matmul", "attention", "our kernels", "other kernels")


def run_once(name: str, contender: str) -> None:
    with CASES[name].prepared(contender, rehearsal=True) as step:
        step()


def _repeats(step: Step) -> int:
    ms = wall_ms(step, 1)
    return 9 if ms > 10 else 31 if ms > 2 else 301


def _memory(step: Step) -> dict[str, float]:
    peak, extra = peak_bytes(step)
    return {"peak_mib": peak / 2**20, "extra_mib": extra / 2**20}


def by_the_clock(case: Case, contender: str) -> dict[str, Any]:
    with case.prepared(contender) as step:
        start = time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        found = {"first_step_s": time.perf_counter() - start}
        # Contenders start from the same weights and tokens, so their losses can be compared.
        if isinstance(loss, Tensor):
            found["loss"] = float(loss)
        del loss
        repeats = _repeats(step)
        return {**_memory(step), "ms": wall_ms(step, repeats), **found}


def parts_of(kernels: Counter[str]) -> dict[str, float]:
    parts = dict.fromkeys(PARTS, 0.0)
    for name, ms in kernels.items():
        own = "our kernels" if name in launch_counts else "other kernels"
        parts[next((part for part, pattern in LIBRARIES.items() if pattern.search(name)), own)] += ms
    return parts


def _profile(kernels: Counter[str]) -> dict[str, Any]:
    return {
        "gpu_ms": kernels.total(),
        "parts_ms": parts_of(kernels),
        "kernels_ms": longest_kernels(kernels),
    }


def _passes_apart(step: Step) -> dict[str, Any]:
    runs = kernel_times([partial(step, mark)] * min(_repeats(step), 15))
    pairs = sorted(zip(runs[::2], runs[1::2], strict=True), key=lambda pair: (pair[0] + pair[1]).total())
    forward, backward = pairs[len(pairs) // 2]
    peaks: list[int] = []
    peak, extra = peak_bytes(partial(step, lambda: peaks.append(torch.cuda.max_memory_allocated())))
    return {
        "ms": (forward + backward).total(),
        "forward_ms": forward.total(),
        "backward_ms": backward.total(),
        "forward_mib": (peaks[0] - (peak - extra)) / 2**20,
        "extra_mib": extra / 2**20,
        **_profile(forward + backward),
    }


def by_the_profiler(case: Case, contender: str) -> dict[str, Any]:
    with case.prepared(contender) as step:
        step()
        return _passes_apart(step)
