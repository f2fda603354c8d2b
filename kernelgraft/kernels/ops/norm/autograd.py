"""The norms' shared reference, argument checks and autograd function."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.device import KERNEL_DTYPES, uses_kernels
from ...runtime.launch import refuse_double_backward
from ...runtime.rows import check_shape, empty_rows, widened
from .kernels import norm_backward, norm_forward


def reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: int, subtract_mean: bool
) -> Tensor:
    x = widened(x)
    if subtract_mean:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * (widened(weight) + offset)
    return y if bias is None else y + bias


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        eps: float, offset: int, subtract_mean: bool, dtype: torch.dtype,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        y = empty_rows(x, dtype)
        summed = None if residual is None else empty_rows(x, torch.promote_types(x.dtype, residual.dtype))
        rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
        mean = torch.empty_like(rstd) if subtract_mean else None
        norm_forward(x, residual, weight, bias, y, summed, mean, rstd, eps, offset)
        ctx.save_for_backward(x if summed is None else summed, weight, mean, rstd)
        ctx.offset = offset
        ctx.bias_dtype = None if bias is None else bias.dtype
        if summed is None:
            return y
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("rms_norm or layer_norm")
        needs_dx, needs_dresidual, needs_dweight, needs_dbias = ctx.needs_input_grad[:4]
        dx, dweight, dbias = dsum, None, None
        if dy is not None:
            x, weight, mean, rstd = ctx.saved_tensors
            dx = empty_rows(x) if needs_dx or needs_dresidual else None
            dweight = empty_rows(weight) if needs_dweight else None
            dbias = x.new_empty(x.shape[-1], dtype=ctx.bias_dtype) if needs_dbias else None
            norm_backward(x, weight, mean, rstd, dy, dsum, dx, dweight, dbias, ctx.offset)
        return dx if needs_dx else None, dx if needs_dresidual else None, dweight, dbias, *(None,) * 4


def normalise(
    op: str, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, zero_centered: bool, subtract_mean: bool, dtype: torch.dtype | None,
) -> Any:  # fmt: skip
    """The normalised tensor, or that and the sum where there is a residual."""
    if x.ndim == 0:
        raise ValueError(f"{op}: expected at least one dimension, but got a scalar")
    check_shape(op, "residual", residual, x.shape)
    check_shape(op, "weight", weight, x.shape[-1:])
    check_shape(op, "bias", bias, x.shape[-1:])
    if not eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, but got {eps}")
    if dtype is None:
        dtype = x.dtype
    elif dtype not in KERNEL_DTYPES and dtype != x.dtype:
        raise TypeError(f"{op}: output_dtype must be float32, bfloat16 or float16, but got {dtype}")
    if residual is None and x.ndim == 4 and x.stride(1) < x.stride(2):
        # Attention's heads come transposed. In memory order they are rows, and need no copy.
        swapped = x.transpose(1, 2)
        return normalise(op, swapped, None, weight, bias, eps, zero_centered, subtract_mean, dtype).transpose(
            1, 2
        )
    offset = int(zero_centered)
    if uses_kernels(op, x, residual, weight, bias):
        return NormFunction.apply(x, residual, weight, bias, float(eps), offset, subtract_mean, dtype)
    summed = x if residual is None else x + residual
    y = reference(summed, weight, bias, eps, offset, subtract_mean).to(dtype)
    return y if residual is None else (y, summed)
