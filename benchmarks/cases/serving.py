"""RMSNorm's forward-only forms, from bf16 to fp8."""

import torch
from torch import Tensor

from kernelgraft import kernels

from ..case import OpCase, against_size, beside_eager, random
from .layers import EPS, eager_rms_norm

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def _inputs(rows: int, width: int, tensors: int) -> tuple[Tensor, ...]:
    weight = random(width, grad=False)
    scale = weight.new_full((), 0.05, dtype=torch.float32)
    return *(random(rows, width, grad=False) for _ in range(tensors)), weight, scale


def eager_quantised(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (eager_rms_norm(x, weight).float() / scale).clamp(-LARGEST, LARGEST).to(FP8)


def rms_norm(rows: int, width: int) -> OpCase:
    def ours(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return kernels.rms_norm(x, weight, EPS, output_scale=scale, output_dtype=FP8)

    return OpCase(
        f"serving rms_norm to fp8 {rows}x{width}",
        lambda: _inputs(rows, width, 1),
        beside_eager(ours, eager_quantised, {}),
        3 * rows * width,
    )


def add_rms_norm(rows: int, width: int) -> OpCase:
    def ours(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return kernels.add_rms_norm(
            x, residual, weight, EPS,
            input_scale=0.5, output_scale=scale, output_dtype=FP8, update_residual=True,
        )[0]  # fmt: skip

    def eager(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return eager_quantised(residual.add_(x, alpha=0.5), weight, scale)

    return OpCase(
        f"serving add_rms_norm in place to fp8 {rows}x{width}",
        lambda: _inputs(rows, width, 2),
        beside_eager(ours, eager, {}),
        7 * rows * width,
    )


CASES = [
    *against_size("rms_norm to fp8", lambda rows: rms_norm(rows, 4096), 1024, 4096, 16384),
    rms_norm(8192, 7168),
    *against_size("add_rms_norm to fp8", lambda rows: add_rms_norm(rows, 4096), 1024, 4096, 16384),
]
