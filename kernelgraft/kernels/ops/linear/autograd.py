"""The autograd functions. Each is given its trained tensors a second time, so that autograd sees them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.recompute import Recipe, restore, save
from ...runtime.rows import check_shape
from ...runtime.torch_private import without_any_autocast
from ..relu_squared import relu_squared_backward, relu_squared_forward
from ..swiglu import Activation, swiglu_backward, swiglu_forward
from . import epilogue
from .fp8 import FP8Call
from .group import Group
from .parts import RELU_SQUARED
from .passes import GroupCall, flat_rows
from .reference import group_reference, mlp_reference

# By a group's `fp8`.
CALLS: dict[bool, type[GroupCall]] = {False: GroupCall, True: FP8Call}


def _info(name: str, switch: str, *groups: Group) -> OpInfo:
    """Name the trained tensors by their layers, which are numbered through all the `groups`."""
    trained: tuple[str, ...] = ()
    first = 1
    for group in groups:
        trained += tuple(
            f"{own if own[1:] else own.upper()} of layer {first + i}" for i, own in group.trained
        )
        first += len(group.layers)
    rounded, adapted = ("x", "activation", *trained), any(group.adapters for group in groups)
    return OpInfo(name, switch, rounded=rounded, variadic=trained, has_adapters=adapted, fp8=groups[0].fp8)


class LinearGroupFunction(OpFunction):
    reference = staticmethod(group_reference)

    @classmethod
    def info_for(cls, *args: Any) -> OpInfo:
        (group,) = (arg for arg in args if isinstance(arg, Group))
        switch = "lora" if group.adapters else "fp8" if group.fp8 else "attention"
        outputs = tuple(f"output of layer {position + 1}" for position in range(len(group.layers)))
        return _info("the linear layers", switch, group)._replace(outputs=outputs)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, amax: Tensor | None, recipe: Recipe | None, group: Group, *trained: Tensor
    ) -> tuple[Tensor, ...]:
        rows, ctx.shape = flat_rows(x), x.shape
        call = CALLS[group.fp8](group, rows)
        ys, saved = call.start(rows, ctx.shape[:-1], amax, recipe)
        if group.grad_enabled and True in ctx.needs_input_grad:
            save(ctx, saved)
        call.finish(rows, ys, saved)
        ctx.call, ctx.materialize_grads = call, False
        if not ctx.needs_input_grad[0]:
            layers = {position for position, _ in group.trained}
            ctx.mark_non_differentiable(*(y for position, y in enumerate(ys) if position not in layers))
        return tuple(ys)

    @staticmethod
    @checked_backward("a fused linear layer")
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        call, (saved,) = ctx.call, restore(ctx)
        dys = call.as_rows(incoming)
        # The backward pass may run under an autocast that the forward pass did not.
        with without_any_autocast():
            dx, halfway = call.input_gradient(saved, dys, ctx.needs_input_grad[0])
            gradients = call.parameter_gradients(saved, dys, halfway)
        return None if dx is None else dx.view(ctx.shape), None, None, None, *gradients


class Halves(NamedTuple):
    gate: Tensor
    up: Tensor | None = None


class MLPFunction(OpFunction):
    """An MLP, which saves only one side of its activation.

    SwiGLU's backward kernel makes the output again on the way. ReLU² overwrites its input with its output,
    whose root then stands for the input. That rules out float16.
    """

    reference = staticmethod(mlp_reference)

    @classmethod
    def info_for(cls, *args: Any) -> OpInfo:
        return _info("the MLP", "activation", *(arg for arg in args if isinstance(arg, Group)))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, amax: Tensor | None, recipe: Recipe | None,
        inner: Group, activation: Activation, outer: Group, *trained: Tensor,
    ) -> Tensor:  # fmt: skip
        rows, ctx.shape = flat_rows(x), x.shape
        first = CALLS[inner.fp8](inner, rows)
        outputs, first_saved = first.start(rows, rows.shape[:1], amax, recipe)
        gate, up = halves = Halves(*outputs)
        hidden, amax = gate, outer.empty_amax(gate)
        if activation is not RELU_SQUARED:
            first.finish(rows, outputs, first_saved)
            check_shape("a gated MLP", "up", up, gate.shape)
            hidden = activation.empty_output(gate, up)
            swiglu_forward(gate, up, activation, hidden, amax)
        elif inner.is_bare() and epilogue.takes(rows, first_saved.operands[0]):
            epilogue.output(rows, first_saved.operands[0], hidden)
        else:
            first.finish(rows, outputs, first_saved)
            relu_squared_forward(hidden, hidden, amax)
        last = CALLS[outer.fp8](outer, hidden)
        ys, last_saved = last.start(hidden, ctx.shape[:-1], amax, saves_input=False)
        if inner.grad_enabled and True in ctx.needs_input_grad:
            save(ctx, first_saved, halves, last_saved)
        last.finish(hidden, ys, last_saved)
        ctx.parts, ctx.materialize_grads = (first, activation, last), False
        return ys[0]

    @staticmethod
    @checked_backward("an MLP")
    def backward(ctx: Any, incoming: Tensor) -> Gradients:
        first, activation, last = ctx.parts
        first_saved, (gate, up), last_saved = restore(ctx)

        with without_any_autocast():
            dys = last.as_rows([incoming])
            dhidden, halfway = last.input_gradient(last_saved, dys, True)
            if activation is RELU_SQUARED:
                hidden = gate if last.group.reads_input else None
                dgate, dup, amax = dhidden, None, first.group.empty_amax(gate, 1)
                relu_squared_backward(gate, dhidden, dgate, amax, True)
            else:
                hidden = activation.empty_output(gate, up) if last.group.reads_input else None
                dgate, dup = torch.empty_like(gate), None if up is None else torch.empty_like(up)
                amax = first.group.empty_amax(gate, 2)
                swiglu_backward(gate, up, activation, dhidden, dgate, dup, hidden, amax)
            of_last = last.parameter_gradients(last_saved, dys, halfway, hidden)
            del dhidden, hidden

            dys = first.as_rows([dgate] if dup is None else [dgate, dup])
            amax = None if amax is None else amax.view(len(dys), -1)
            dx, halfway = first.input_gradient(first_saved, dys, ctx.needs_input_grad[0], amax)
            of_first = first.parameter_gradients(first_saved, dys, halfway)
        return None if dx is None else dx.view(ctx.shape), None, None, None, None, None, *of_first, *of_last
