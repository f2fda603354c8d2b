"""One contender on one case."""

import re
from typing import Any

from torch import Tensor

from .case import Case
from .cases import CASES
from .timing import kernel_times, median_run, peak_bytes, wall_ms

# cuBLAS, CUTLASS, cuDNN and FlashAttention, by their kernels' names.
MATMUL_OR_ATTENTION = re.compile("gemm|nvjet|cutlass|cublas|flash|fmha|sdpa", re.IGNORECASE)


def run_once(name: str, contender: str) -> None:
    with CASES[name].prepared(contender, rehearsal=True) as step:
        step()


def measure(case: Case, contender: str) -> dict[str, Any]:
    with case.prepared(contender) as step:
        result = step()
        loss = {"loss": float(result)} if isinstance(result, Tensor) else {}
        del result
        repeats = 7 if wall_ms(step, 1) > 10 else 31
        peak, extra = peak_bytes(step)
        wall = wall_ms(step, repeats)
        kernels = median_run(kernel_times([step] * (3 if case.by_wall_time else repeats)))
    return {
        "ms": wall if case.by_wall_time else kernels.total(),
        "wall_ms": wall,
        "gpu_ms": kernels.total(),
        "matmul_and_attention_ms": sum(
            ms for name, ms in kernels.items() if MATMUL_OR_ATTENTION.search(name)
        ),
        "peak_mib": peak / 2**20,
        "extra_mib": extra / 2**20,
        "kernels_ms": [(name[:160], round(ms, 5)) for name, ms in kernels.most_common(40)],
        **loss,
    }
