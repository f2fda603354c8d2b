"""RMSNorm's forward-only forms: scales, fp8 output, and writing into the caller's tensors.

s = x · input_scale + residual
y = clamp(rms_norm(s) / output_scale, to the finite range of y's dtype)
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import KERNEL_DTYPES, describe, uses_kernels
from ...runtime.fp8 import FORMATS, as_target, store_any
from ...runtime.jit import store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import plan_tiles
from ...runtime.rows import as_rows, check_shape, dense, empty_rows, row_count, upcast
from ...runtime.torch_private import under_forward_ad
from .api import check_arguments
from .kernels import FORWARD, NARROW, NARROW_FORWARD, load_gain, load_sum, row_mean
from .reference import Inputs, Kind, reference

Scale = float | Tensor | None


class Scales(NamedTuple):
    """Each scale as a number and a tensor, of which the tensor counts if there is one."""

    input_number: float
    input_scale: Tensor | None
    output_number: float
    output_scale: Tensor | None


@triton.jit
def _scale(number: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    if pointer is not None:
        number = tl.load(pointer).to(tl.float32)
    return number


@triton.jit(
    do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["input_scale_ptr", "output_scale_ptr"]
)
def norm_serving_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, sum_stride: tl.tensor, y_ptr: tl.tensor, y_stride: tl.tensor, weight_ptr: tl.tensor,
    input_scale: tl.tensor, input_scale_ptr: tl.tensor, output_scale: tl.tensor, output_scale_ptr: tl.tensor,
    limit: tl.tensor, eps: tl.tensor, n_rows: tl.tensor,
    MANTISSA: tl.constexpr, BIAS: tl.constexpr, NAN: tl.constexpr,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    factor, divisor = _scale(input_scale, input_scale_ptr), _scale(output_scale, output_scale_ptr)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        if WIDTH > BLOCK:
            squares = tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, WIDTH, BLOCK):
                places = first + tl.arange(0, BLOCK)[None, :]
                part = load_sum(
                    x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, places,
                    (rows < n_rows) & (places < WIDTH), factor,
                )  # fmt: skip
                squares += part * part
            mean_square = row_mean(squares, WIDTH)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = (rows < n_rows) & (columns < WIDTH)
            x = load_sum(
                x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, columns, mask, factor
            )  # fmt: skip
            gain = load_gain(weight_ptr, columns, WIDTH, OFFSET)
            if WIDTH <= BLOCK:
                mean_square = row_mean(x * x, WIDTH)
            # An output may be an input too, which every thread must have read first.
            tl.debug_barrier()
            if residual_ptr is not None:
                store(sum_ptr + rows * sum_stride + columns, x, mask)
            y = x * (tl.rsqrt(mean_square + eps) / divisor) * gain
            if limit is not None:
                y = tl.clamp(y, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
            # Left alone, 8-bit stores would give each thread 16 columns, and the loads would have gaps.
            offsets = tl.max_contiguous(rows * y_stride + columns, (1, 8 if BLOCK > 8 else BLOCK))
            store_any(y_ptr + offsets, y, mask, MANTISSA, BIAS, NAN)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of the first element, and the one after the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _writable(out: Tensor, by_row: tuple[Tensor | None, ...], apart: tuple[Tensor | None, ...]) -> Tensor:
    """`out` if the kernel can write it directly, and otherwise a new tensor to be copied into it.

    `out` may coincide with a tensor of `by_row`, since a row is read before it is written.
    """
    start, end = _span(out)
    if not out.is_contiguous():
        rows, stride = as_rows(out)
        assert rows is not None
        if rows.data_ptr() != start or stride < out.shape[-1]:
            return empty_rows(out)
    for position, other in enumerate((*by_row, *apart)):
        if other is not None:
            first, after = _span(other)
            if first < end and start < after:
                same = (first, other.stride(), other.dtype) == (start, out.stride(), out.dtype)
                if not same or position >= len(by_row):
                    return empty_rows(out)
    return out


@opaque("y", "summed")
def norm_serving(
    inputs: Inputs, y: Tensor, summed: Tensor | None, scales: Scales, limit: float | None, kind: Kind
) -> None:
    """Without `residual`, `summed` is the residual, and is updated in place."""
    x, residual, weight, _, _ = inputs
    if x.numel() == 0:
        return
    device, n_rows, width = describe(x.device), row_count(x), x.shape[-1]
    shared = weight, scales.input_scale, scales.output_scale
    new_y, new_sum = _writable(y, (x, residual), (*shared, summed)), summed
    if residual is None and summed is not None:
        residual, new_sum = summed, _writable(summed, (x,), shared)
    target, encoding = as_target(new_y, device)
    if y.dtype in device.native_fp8:
        limit = None
    plan = plan_tiles(device, NARROW_FORWARD if width <= NARROW else FORWARD, width)
    launch(
        norm_serving_kernel, plan.programs_for_rows(n_rows), plan.warps,
        *as_rows(x), *as_rows(residual), *as_rows(new_sum), *as_rows(target), dense(weight),
        *scales, limit, float(kind.eps), n_rows,
        **encoding, OFFSET=int(kind.zero_centered), WIDTH=width, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip
    if summed is not None and new_sum is not None and new_sum is not summed:
        summed.copy_(new_sum)
    if new_y is not y:
        y.copy_(new_y)


def _split_scale(op: str, name: str, scale: Scale) -> tuple[float, Tensor | None]:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"{op}: {name} must have one element, but has shape {tuple(scale.shape)}")
        return 1.0, scale
    if scale is None:
        return 1.0, None
    if not isinstance(scale, int | float):
        raise TypeError(f"{op}: {name} must be a number or a tensor, but got {type(scale).__name__}")
    if not 0 < scale < math.inf:
        raise ValueError(f"{op}: {name} must be positive and finite, but got {scale}")
    return float(scale), None


def _output_dtype(op: str, x: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if out is not None:
        check_shape(op, "out", out, x.shape)
        if out.device != x.device:
            raise ValueError(f"{op}: out must be on {x.device}, but is on {out.device}")
        if dtype is not None and dtype != out.dtype:
            raise TypeError(f"{op}: output_dtype is {dtype}, but out is {out.dtype}")
        dtype = out.dtype
    if dtype is not None and dtype != x.dtype and dtype not in KERNEL_DTYPES and dtype not in FORMATS:
        raise TypeError(f"{op}: the output must be float32, bfloat16, float16 or fp8, but got {dtype}")
    return dtype or x.dtype


def _refuse_gradients(op: str, **tensors: Tensor | None) -> None:
    what = f"{op}: scales, fp8 output, out and update_residual are forward only"
    if under_forward_ad():
        raise RuntimeError(f"{what}, and would lose the tangents of forward-mode differentiation")
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(f"{what}, but {name} wants a gradient. Call it under torch.no_grad()")


def serve(
    op: str,
    inputs: Inputs,
    kind: Kind,
    dtype: torch.dtype | None,
    input_scale: Scale,
    output_scale: Scale,
    out: Tensor | None,
    update_residual: bool,
) -> Any:
    """The normalised tensor, or that and the sum where there is a residual."""
    check_arguments(op, inputs, kind)
    x, residual, weight, _, _ = inputs
    dtype = _output_dtype(op, x, dtype, out)
    scales = Scales(
        *_split_scale(op, "input_scale", input_scale), *_split_scale(op, "output_scale", output_scale)
    )
    input_number, factor, output_number, divisor = scales
    launches = uses_kernels(op, x, residual, weight, factor, divisor)
    _refuse_gradients(
        op, x=x, residual=residual, weight=weight, out=out, input_scale=factor, output_scale=divisor
    )
    updated = residual if update_residual else None
    if out is not None and out is updated:
        raise ValueError(f"{op}: out cannot be the residual, which update_residual fills with the sum")

    limit = torch.finfo(dtype).max if output_scale is not None or dtype in FORMATS else None
    y, summed = empty_rows(x, dtype) if out is None else out, updated
    if residual is not None and updated is None:
        summed = empty_rows(x, torch.promote_types(x.dtype, residual.dtype))
    if launches:
        norm_serving(inputs if updated is None else Inputs(x, None, weight), y, summed, scales, limit, kind)
        if not torch.compiler.is_compiling():
            # A backward pass that saved one of these must refuse to run, as after any in-place op.
            torch.autograd.graph.increment_version([t for t in (out, updated) if t is not None])
    else:
        total = upcast(x) * (input_number if factor is None else factor.reshape(()))
        if residual is not None and summed is not None:
            total = (total + residual).to(summed.dtype)
        unit = reference(total, None, weight, None, None, kind, upcast(total).dtype)
        scaled = unit / (output_number if divisor is None else divisor.reshape(()))
        if summed is not None:
            summed.copy_(total)
        y.copy_(scaled if limit is None else scaled.clamp(-limit, limit))
    return y if summed is None else (y, summed)
