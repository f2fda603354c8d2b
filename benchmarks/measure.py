"""One contender on one case."""

import re
import time
from typing import Any

import torch
from torch import Tensor

from .case import Case, Step
from .cases import CASES
from .timing import kernel_times, median_run, peak_bytes, wall_ms

# cuBLAS, CUTLASS, cuDNN and FlashAttention, by their kernels' names.
LIBRARY_KERNEL = re.compile("gemm|nvjet|cutlass|cublas|flash|fmha|sdpa", re.IGNORECASE)


def run_once(name: str, contender: str) -> None:
    with CASES[name].prepared(contender, rehearsal=True) as step:
        step()


def _repeats(step: Step) -> int:
    return 7 if wall_ms(step, 1) > 10 else 31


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


def by_the_profiler(case: Case, contender: str) -> dict[str, Any]:
    with case.prepared(contender) as step:
        step()
        kernels = median_run(kernel_times([step] * (3 if case.by_wall_time else _repeats(step))))
        return {
            **({} if case.by_wall_time else {"ms": kernels.total(), **_memory(step)}),
            "gpu_ms": kernels.total(),
            "matmul_and_attention_ms": sum(ms for name, ms in kernels.items() if LIBRARY_KERNEL.search(name)),
            "kernels_ms": [(name[:160], round(ms, 5)) for name, ms in kernels.most_common(40)],
        }
