"""down(swiglu(gate(x), up(x))) with autograd. SwiGLU's backward kernel makes its output again on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ...runtime.rows import check_shape
from ..swiglu import swiglu_backward, swiglu_forward
from .checkpointing import apply_then_complete, save, saved_tensors
from .passes import FIELDS, Group, Linear, flat_rows

# The tensors of the gate and up layers come before those of the down layer.
INNER = 2 * FIELDS


class SwiGLUMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Callable[[Any], None], scale: float, limit: float | None, x: Tensor,
        *parameters: Tensor | None,
    ) -> Tensor:  # fmt: skip
        rows, needed, ctx.shape = flat_rows(x), ctx.needs_input_grad[4:], x.shape
        ctx.inner = inner = Group(parameters[:INNER], needed[:INNER], scale)
        ctx.outer = Group(parameters[INNER:], needed[INNER:], scale)
        (gate, up), inner_saved, complete = inner.forward(rows, rows.shape[:1], parameters[:INNER], rows)
        complete()
        check_shape("swiglu", "up", up, gate.shape)
        hidden = torch.empty_like(gate)
        swiglu_forward(gate, up, hidden, limit)
        (y,), outer_saved, complete = ctx.outer.forward(hidden, ctx.shape[:-1], parameters[INNER:], hidden)
        schedule(complete)
        save(
            ctx,
            rows if inner.trains_weights or inner.trains_as else None,
            gate,
            up,
            *inner_saved,
            *outer_saved,
        )
        ctx.limit, ctx.count = limit, len(inner_saved)
        return y

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("swiglu")
        (rows, gate, up, *saved), inner, outer = saved_tensors(ctx), ctx.inner, ctx.outer
        inner_saved, outer_saved, dy = saved[: ctx.count], saved[ctx.count :], [flat_rows(incoming)]

        dhidden, dlow = outer.input_gradients(outer_saved, dy, True)
        hidden = torch.empty_like(gate) if outer.trains_weights or outer.trains_as else None
        dys = torch.empty_like(gate), torch.empty_like(up)
        swiglu_backward(gate, up, dhidden, *dys, ctx.limit, hidden)
        last = outer.parameter_gradients(outer_saved, dy, dlow, hidden, hidden)
        del dhidden, hidden

        dx, dlow = inner.input_gradients(inner_saved, dys, ctx.needs_input_grad[3])
        first = inner.parameter_gradients(inner_saved, dys, dlow, rows, rows)
        return None, None, None, None if dx is None else dx.view(ctx.shape), *first, *last


def swiglu_mlp(x: Tensor, layers: Sequence[Linear], scale: float, limit: float | None) -> Tensor:
    """`layers` are gate, up and down, whose adapters share `scale`. The device must run the kernels."""
    return apply_then_complete(SwiGLUMLPFunction, float(scale), limit and float(limit), x, *sum(layers, ()))
