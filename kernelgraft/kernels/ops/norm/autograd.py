"""The norms' shared reference, argument checks and autograd function."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.device import KERNEL_DTYPES, uses_kernels
from ...runtime.launch import refuse_double_backward
from ...runtime.rows import check_shape, empty_rows, widened
from .kernels import norm_backward, norm_forward


class Kind(NamedTuple):
    eps: float
    zero_centered: bool = False
    subtracts_mean: bool = False
    # False for the L2 norm, which sums the squares.
    averages: bool = True


def reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, kind: Kind
) -> Tensor:
    x = widened(x)
    if kind.subtracts_mean:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt((x * x).sum(-1, keepdim=True) / (x.shape[-1] if kind.averages else 1) + kind.eps)
    if weight is not None:
        y = y * (widened(weight) + kind.zero_centered)
    if gate is not None:
        y = y * F.silu(widened(gate))
    return y if bias is None else y + bias


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        gate: Tensor | None, kind: Kind, dtype: torch.dtype,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        y = empty_rows(x, dtype)
        summed = None if residual is None else empty_rows(x, torch.promote_types(x.dtype, residual.dtype))
        rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
        mean = torch.empty_like(rstd) if kind.subtracts_mean else None
        ctx.form = int(kind.zero_centered), x.shape[-1] if kind.averages else 1
        norm_forward(x, residual, weight, bias, gate, y, summed, mean, rstd, float(kind.eps), *ctx.form)
        ctx.save_for_backward(x if summed is None else summed, weight, gate, mean, rstd)
        ctx.bias_dtype = None if bias is None else bias.dtype
        if summed is None:
            return y
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a norm")
        needs_dx, needs_dresidual, needs_dweight, needs_dbias, needs_dgate = ctx.needs_input_grad[:5]
        dx, dweight, dbias, dgate = dsum, None, None, None
        if dy is not None:
            x, weight, gate, mean, rstd = ctx.saved_tensors
            dx = empty_rows(x) if needs_dx or needs_dresidual else None
            dweight = empty_rows(weight) if needs_dweight else None
            dbias = x.new_empty(x.shape[-1], dtype=ctx.bias_dtype) if needs_dbias else None
            dgate = empty_rows(gate) if needs_dgate else None
            norm_backward(x, weight, gate, mean, rstd, dy, dsum, dx, dweight, dbias, dgate, *ctx.form)
        return dx if needs_dx else None, dx if needs_dresidual else None, dweight, dbias, dgate, None, None


def check_arguments(
    op: str, x: Tensor, kind: Kind, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    gate: Tensor | None,
) -> None:  # fmt: skip
    shape = x.shape
    if not shape:
        raise ValueError(f"{op}: expected at least one dimension, but got a scalar")
    row = shape[-1:]
    check_shape(op, "residual", residual, shape)
    check_shape(op, "gate", gate, shape)
    check_shape(op, "weight", weight, row)
    check_shape(op, "bias", bias, row)
    if not kind.eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, but got {kind.eps}")


def normalise(
    op: str, x: Tensor, kind: Kind, dtype: torch.dtype | None, weight: Tensor | None = None,
    *, bias: Tensor | None = None, residual: Tensor | None = None, gate: Tensor | None = None,
) -> Any:  # fmt: skip
    """The normalised tensor, or that and the sum where there is a residual."""
    check_arguments(op, x, kind, weight, bias, residual, gate)
    if dtype is None:
        dtype = x.dtype
    elif dtype not in KERNEL_DTYPES and dtype != x.dtype:
        raise TypeError(f"{op}: output_dtype must be float32, bfloat16 or float16, but got {dtype}")
    if residual is None and gate is None and x.ndim == 4 and x.stride(1) < x.stride(2):
        # Attention's heads come transposed. In memory order they are rows, and need no copy.
        return normalise(op, x.transpose(1, 2), kind, dtype, weight, bias=bias).transpose(1, 2)
    if uses_kernels(op, x, residual, weight, bias, gate):
        return NormFunction.apply(x, residual, weight, bias, gate, kind, dtype)
    summed = x if residual is None else x + residual
    y = reference(summed, weight, bias, gate, kind).to(dtype)
    return y if residual is None else (y, summed)
