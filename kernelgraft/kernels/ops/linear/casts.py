"""A matrix in fp8 with one scale, and the matmul of two.

The scale is the smallest power of two that brings the largest magnitude into range. So scaling is exact, and
a slightly different maximum does not make every element round differently. An infinity or a NaN anywhere
makes the scale NaN, and with it the whole matmul.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.amax import measure_amax
from ...runtime.device import describe, has_fp8_matmul, has_kernels, without_autocast
from ...runtime.fp8 import as_target, store_any
from ...runtime.jit import load, tile_rows
from ...runtime.launch import launch, launch_counts
from ...runtime.plan import DotTuning, ceil_div, plan_dot_tiles, power_of_two
from ...runtime.torch_private import scaled_matmul

TUNING = DotTuning(rows=128, block=64, warps=4, stages=1, programs_per_core=8)
E4M3 = torch.float8_e4m3fn
# PyTorch's fp8 matmul takes only such widths. Rows are padded to it where they become columns.
MULTIPLE = 16
FP8_MATMUL = "fp8_matmul"

# E4M3 ends at 1.75 · 2⁸. Added to a float32's bits, this carries into the exponent if the mantissa is larger.
LARGEST, TOP_EXPONENT, CARRY = tl.constexpr(448.0), tl.constexpr(8), tl.constexpr(0x1FFFFF)
INFINITY = tl.constexpr(0x7F800000)


class Cast(NamedTuple):
    """x / scale, and its transpose, each contiguous if it was asked for."""

    straight: Tensor
    transposed: Tensor
    scale: Tensor


@triton.jit(do_not_specialize=["n_rows"])
def fp8_cast_kernel(
    x_ptr: tl.tensor, amax_ptr: tl.tensor, straight_ptr: tl.tensor, transposed_ptr: tl.tensor,
    scale_ptr: tl.tensor, n_rows: tl.tensor, n_padded: tl.tensor, n_parts: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    MANTISSA: tl.constexpr, BIAS: tl.constexpr, NAN: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.max(tl.load(amax_ptr + tl.arange(0, PARTS), mask=tl.arange(0, PARTS) < n_parts, other=0))
    # With float32's bias. At 1, the scale and its inverse are still normal numbers.
    exponent = tl.maximum(((tl.minimum(amax, INFINITY) + CARRY) >> 23) - TOP_EXPONENT, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    if tl.program_id(0) == 0:
        tl.store(
            scale_ptr, tl.where(amax < INFINITY, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
        )
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for tile in range(tl.program_id(0), tl.cdiv(n_padded, ROWS) * blocks, tl.num_programs(0)):
        rows = tile_rows(tile // blocks, ROWS)[:, None]
        columns = tile % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (rows < n_rows) & (columns < WIDTH)
        x = load(x_ptr + rows * WIDTH + columns, mask) * inverse
        if MANTISSA != 0:
            # An amax from before a rounding may be just too low. The native conversion clamps by itself.
            x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
        if straight_ptr is not None:
            store_any(straight_ptr + rows * WIDTH + columns, x, mask, MANTISSA, BIAS, NAN)
        if transposed_ptr is not None:
            pointers = transposed_ptr + columns.to(tl.int64) * n_padded + rows
            store_any(pointers, x, (rows < n_padded) & (columns < WIDTH), MANTISSA, BIAS, NAN)


def reference(x: Tensor, straight: bool = True, transposed: bool = True) -> Cast:
    amax = x.abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
    mantissa, exponent = torch.frexp(amax)
    exponent = (
        (exponent + (mantissa > 0.875) - (TOP_EXPONENT.value + 1)).where(amax > 0, -126).clamp(min=-126)
    )
    scale = torch.exp2(exponent.float()).where(amax.isfinite(), torch.nan)
    codes, nothing = (x.float() / scale).to(E4M3), x.new_empty(0, dtype=E4M3)
    turned = F.pad(codes.view(torch.int8).t(), (0, -len(x) % MULTIPLE)) if transposed else nothing
    return Cast(codes if straight else nothing, turned.contiguous().view(E4M3), scale)


def cast(x: Tensor, amax: Tensor | None, straight: bool, transposed: bool) -> Cast:
    """Cast the contiguous matrix `x` to fp8. Without `amax`, a first pass finds it."""
    if not has_kernels(x.device) or not x.numel():
        return reference(x, straight, transposed)
    (n_rows, width), device = x.shape, describe(x.device)
    padded, amax = n_rows + -n_rows % MULTIPLE, measure_amax(x) if amax is None else amax
    found = Cast(
        x.new_empty((n_rows, width) if straight else 0, dtype=E4M3),
        x.new_empty((width, padded) if transposed else 0, dtype=E4M3),
        x.new_empty((), dtype=torch.float32),
    )
    # ptxas 12.9 corrupts the transposed store of natively converted values that are also stored straight:
    # https://github.com/triton-lang/triton/issues/11111
    (first, form), (second, _) = (as_target(out, device, straight and transposed) for out in found[:2])
    plan = plan_dot_tiles(device, TUNING, width, 4)
    tiles = ceil_div(padded, plan.rows) * ceil_div(width, plan.block)
    launch(
        fp8_cast_kernel, min(tiles, device.cores * TUNING.programs_per_core, device.max_programs), plan.warps,
        x, amax, first if straight else None, second if transposed else None, found.scale,
        n_rows, padded, amax.numel(),
        WIDTH=width, PARTS=power_of_two(amax.numel()), ROWS=plan.rows, BLOCK=plan.block, **form,
    )  # fmt: skip
    return found


def matmul(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """out = left · rightᵀ · scales + bias. With `fast`, the whole sum stays in the tensor cores' bits."""
    launch_counts[FP8_MATMUL] += 1
    fused = None
    if not has_fp8_matmul(out.device) or not left.numel():
        with without_autocast(out):
            out.copy_((left.float() @ right.float().t()).mul_(scales[0]).mul_(scales[1]))
    else:
        fused = None if bias is None or out.dtype == torch.float32 else bias.to(out.dtype)
        scaled_matmul(left, right.t(), *scales, fused, out_dtype=out.dtype, use_fast_accum=fast, out=out)
    return out if bias is None or fused is not None else out.add_(bias)
