"""A group of linear layers with autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from .checkpointing import apply_then_complete, save, saved_tensors
from .passes import FIELDS, Group, Linear, flat_rows


class Recipe(NamedTuple):
    """`op(*inputs)` gives the group's input again, which then need not be saved."""

    op: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


class LinearGroupFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Callable[[Any], None], scale: float, recipe: Recipe | None, x: Tensor,
        adapter_input: Tensor | None, *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        needed, ctx.shape = ctx.needs_input_grad, x.shape
        ctx.group = group = Group(parameters, needed[5:], scale)
        rows, own_rows = flat_rows(x), None if adapter_input is None else flat_rows(adapter_input)
        ys, saved, complete = group.forward(
            rows, ctx.shape[:-1], parameters, rows if own_rows is None else own_rows
        )
        schedule(complete)
        kept: Sequence[Tensor | None] = (None,)
        ctx.remake, ctx.count = None, len(saved)
        if group.trains_weights or (group.trains_as and own_rows is None):
            ctx.remake, kept = (None, (rows,)) if recipe is None else recipe
        save(ctx, *saved, own_rows, *kept)
        if not needed[3] and not needed[4]:
            frozen = (y for i, y in enumerate(ys) if True not in group.needed[i * FIELDS : (i + 1) * FIELDS])
            ctx.mark_non_differentiable(*frozen)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a fused linear layer")
        tensors, needed, dys = saved_tensors(ctx), ctx.needs_input_grad, [flat_rows(dy) for dy in incoming]
        saved, (own_rows, *kept) = tensors[: ctx.count], tensors[ctx.count :]
        down = own_rows.new_empty(ctx.shape) if needed[4] else None
        dx, dlow = ctx.group.input_gradients(saved, dys, needed[3], False if own_rows is None else down)
        rows = kept[0] if ctx.remake is None else flat_rows(ctx.remake(*kept))
        gradients = ctx.group.parameter_gradients(
            saved, dys, dlow, rows, rows if own_rows is None else own_rows
        )
        return None, None, None, None if dx is None else dx.view(ctx.shape), down, *gradients


def linear_group(
    x: Tensor, layers: Sequence[Linear], scale: float = 1.0, *, adapter_input: Tensor | None = None,
    recipe: Recipe | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The outputs of up to three layers, in the dtype of `x`. `adapter_input` is `x` after their dropout."""
    return apply_then_complete(LinearGroupFunction, float(scale), recipe, x, adapter_input, *sum(layers, ()))
