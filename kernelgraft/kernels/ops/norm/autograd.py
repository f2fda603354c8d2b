"""The norms' shared autograd function."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .kernels import norm_backward, norm_forward
from .reference import Kind, reference


class NormFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("the norm", "norm", outputs=("output", "sum"))

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        gate: Tensor | None,
        kind: Kind,
        dtype: torch.dtype,
        amax: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y = empty_rows(x, dtype)
        summed = None if residual is None else empty_rows(x, torch.promote_types(x.dtype, residual.dtype))
        rstd = x.new_empty((*x.shape[:-1], kind.groups), dtype=torch.float32)
        mean = torch.empty_like(rstd) if kind.subtracts_mean else None
        norm_forward(x, residual, weight, bias, gate, y, summed, mean, rstd, amax, kind)
        ctx.save_for_backward(x if summed is None else summed, weight, gate, mean, rstd)
        ctx.kind, ctx.bias_dtype = kind, None if bias is None else bias.dtype
        ctx.materialize_grads = False
        return y if summed is None else (y, summed)

    @staticmethod
    @checked_backward("a norm")
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> Gradients:
        needs_dx, needs_dresidual, needs_dweight, needs_dbias, needs_dgate = ctx.needs_input_grad[:5]
        dx, dweight, dbias, dgate = dsum, None, None, None
        if dy is not None:
            x, weight, gate, mean, rstd = ctx.saved_tensors
            dx = empty_rows(x) if needs_dx or needs_dresidual else None
            dweight = weight.new_empty(x.shape[-1]) if needs_dweight else None
            dbias = x.new_empty(x.shape[-1], dtype=ctx.bias_dtype) if needs_dbias else None
            dgate = empty_rows(gate) if needs_dgate else None
            norm_backward(x, weight, gate, mean, rstd, dy, dsum, dx, dweight, dbias, dgate, ctx.kind)
        of_inputs = dx if needs_dx else None, dx if needs_dresidual else None
        return *of_inputs, dweight, dbias, dgate
