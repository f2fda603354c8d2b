"""down(swiglu(gate(x), up(x))) with autograd. SwiGLU's backward kernel makes its output again on the way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ..swiglu import swiglu_backward, swiglu_forward
from . import products
from .products import FIELDS, Linear, Operands, flat_rows, shaped_like

# The tensors of the gate and up layers come before those of the down layer.
INNER = 2 * FIELDS


class SwiGLUMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pending: list[Any], scale: float, limit: float | None, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        rows, layers = flat_rows(x), products.layers_in(parameters)
        (gate, up), inner, fill = products.start_products(rows, layers[:2], scale)
        fill()
        hidden = torch.empty_like(gate)
        swiglu_forward(gate, up, hidden, limit)
        (y,), outer, fill = products.start_products(hidden, layers[2:], scale)
        pending.append(fill)
        ctx.dtypes = products.gradient_dtypes(parameters, ctx.needs_input_grad[4:])
        kept = rows if products.needs_input(ctx.dtypes[:INNER]) else None
        ctx.save_for_backward(kept, gate, up, *inner.flat(), *outer.flat())
        ctx.scale, ctx.limit, ctx.shape = scale, limit, x.shape
        return shaped_like(y, x)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("swiglu")
        rows, gate, up, *saved = ctx.saved_tensors
        inner, outer = Operands.from_flat(saved[:6]), Operands.from_flat(saved[6:])
        inner_dtypes, outer_dtypes, dy = ctx.dtypes[:INNER], ctx.dtypes[INNER:], flat_rows(incoming)

        dlow = products.low_gradient(outer, [dy], ctx.scale)
        dhidden = products.sum_of_products([(dlow, outer.stacked_a), (dy, outer.weights[0])])
        hidden = torch.empty_like(gate) if products.needs_input(outer_dtypes) else None
        dys = torch.empty_like(gate), torch.empty_like(up)
        swiglu_backward(gate, up, dhidden, *dys, ctx.limit, hidden)
        last = products.parameter_gradients(outer, outer_dtypes, [dy], dlow, hidden, None)
        del dhidden, hidden

        dlow, dx = products.low_gradient(inner, dys, ctx.scale), None
        if ctx.needs_input_grad[3]:
            pairs = [(dlow, inner.stacked_a), *zip(dys, inner.weights, strict=True)]
            dx = products.sum_of_products(pairs).view(ctx.shape)
        return (
            None,
            None,
            None,
            dx,
            *products.parameter_gradients(inner, inner_dtypes, dys, dlow, rows, None),
            *last,
        )


def swiglu_mlp(x: Tensor, layers: Sequence[Linear], scale: float, limit: float | None) -> Tensor:
    """`layers` are gate, up and down, whose adapters share `scale`. The device must run the kernels."""
    parameters = [tensor for layer in layers for tensor in layer]
    return products.apply_then_fill(SwiGLUMLPFunction, scale, limit and float(limit), x, *parameters)
