"""The autograd functions. Each is given its trained tensors a second time, so that autograd sees them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ...runtime.recompute import restore, save
from ...runtime.rows import check_shape
from ...runtime.torch_private import without_any_autocast
from ..relu_squared import relu_squared_backward, relu_squared_forward
from ..swiglu import Activation
from . import epilogue
from .passes import Group, flat_rows


class LinearGroupFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, amax: Tensor | None, group: Group, *trained: Tensor
    ) -> tuple[Tensor, ...]:
        rows, ctx.shape = flat_rows(x), x.shape
        ys, saved = group.start(rows, ctx.shape[:-1], amax)
        if group.grad_enabled and True in ctx.needs_input_grad:
            save(ctx, saved)
        group.finish(rows, ys, saved)
        ctx.group, ctx.materialize_grads = group, False
        if not ctx.needs_input_grad[0]:
            layers = {position for position, _ in group.trained}
            ctx.mark_non_differentiable(*(y for position, y in enumerate(ys) if position not in layers))
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a fused linear layer")
        group, (saved,) = ctx.group, restore(ctx)
        dys = group.as_rows(incoming)
        if not group.used:
            return (None,) * len(ctx.needs_input_grad)
        # The backward pass may run under an autocast that the forward pass did not.
        with without_any_autocast():
            dx, halfway = group.input_gradient(saved, dys, ctx.needs_input_grad[0])
            gradients = group.parameter_gradients(saved, dys, halfway)
        return None if dx is None else dx.view(ctx.shape), None, None, *gradients


class Halves(NamedTuple):
    gate: Tensor
    up: Tensor | None = None


class GatedMLPFunction(torch.autograd.Function):
    """The activation's output is not saved. Its backward kernel makes it again on the way."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        amax: Tensor | None,
        inner: Group,
        activation: Activation,
        outer: Group,
        *trained: Tensor,
    ) -> Tensor:
        rows, ctx.shape = flat_rows(x), x.shape
        halves, inner_saved = inner.start(rows, rows.shape[:1], amax)
        inner.finish(rows, halves, inner_saved)
        gate, up = Halves(*halves)
        check_shape("a gated MLP", "up", up, gate.shape)
        hidden = activation.empty_output(gate, up)
        amax = outer.empty_amax(hidden)
        activation.forward(gate, up, hidden, amax)
        ys, outer_saved = outer.start(hidden, ctx.shape[:-1], amax, saves_input=False)
        if inner.grad_enabled and True in ctx.needs_input_grad:
            save(ctx, inner_saved, Halves(gate, up), outer_saved)
        outer.finish(hidden, ys, outer_saved)
        ctx.parts, ctx.materialize_grads = (inner, activation, outer), False
        return ys[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a gated MLP")
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        inner, activation, outer = ctx.parts
        inner_saved, (gate, up), outer_saved = restore(ctx)

        with without_any_autocast():
            dys = outer.as_rows([incoming])
            dhidden, halfway = outer.input_gradient(outer_saved, dys, True)
            hidden = activation.empty_output(gate, up) if outer.reads_input else None
            dgate, dup = torch.empty_like(gate), None if up is None else torch.empty_like(up)
            amax = inner.empty_amax(gate, 2)
            activation.backward(gate, up, dhidden, dgate, dup, hidden, amax)
            last = outer.parameter_gradients(outer_saved, dys, halfway, hidden)
            del dhidden, hidden

            dys = inner.as_rows([dgate] if dup is None else [dgate, dup])
            amax = None if amax is None else amax.view(len(dys), -1)
            dx, halfway = inner.input_gradient(inner_saved, dys, ctx.needs_input_grad[0], amax)
            first = inner.parameter_gradients(inner_saved, dys, halfway)
        return None if dx is None else dx.view(ctx.shape), None, None, None, None, *first, *last


class Squares(NamedTuple):
    squares: Tensor


class ReLUSquaredMLPFunction(torch.autograd.Function):
    """Only the activation's output is saved, and its root stands for its input. That rules out float16."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, amax: Tensor | None, inner: Group, outer: Group, *trained: Tensor
    ) -> Tensor:
        rows, ctx.shape = flat_rows(x), x.shape
        (squares,), inner_saved = inner.start(rows, rows.shape[:1], amax)
        (weight,), amax = inner_saved.operands, outer.empty_amax(squares)
        if inner.is_bare() and epilogue.takes(rows, weight):
            epilogue.output(rows, weight, squares)
        else:
            inner.finish(rows, [squares], inner_saved)
            relu_squared_forward(squares, squares, amax)
        ys, outer_saved = outer.start(squares, ctx.shape[:-1], amax, saves_input=False)
        if inner.grad_enabled and True in ctx.needs_input_grad:
            save(ctx, inner_saved, Squares(squares), outer_saved)
        outer.finish(squares, ys, outer_saved)
        ctx.parts, ctx.materialize_grads = (inner, outer), False
        return ys[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("an MLP")
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        inner, outer = ctx.parts
        inner_saved, (squares,), outer_saved = restore(ctx)

        with without_any_autocast():
            dys, amax = outer.as_rows([incoming]), inner.empty_amax(squares, 1)
            dup, halfway = outer.input_gradient(outer_saved, dys, True)
            relu_squared_backward(squares, dup, dup, amax, True)
            last = outer.parameter_gradients(
                outer_saved, dys, halfway, squares if outer.reads_input else None
            )

            dys = inner.as_rows([dup])
            dx, halfway = inner.input_gradient(inner_saved, dys, ctx.needs_input_grad[0], amax)
            first = inner.parameter_gradients(inner_saved, dys, halfway)
        return None if dx is None else dx.view(ctx.shape), None, None, None, *first, *last
