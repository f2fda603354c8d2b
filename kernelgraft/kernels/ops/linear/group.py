"""A group of linear layers with autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from . import products
from .products import FIELDS, Linear, Operands, flat_rows, shaped_like


class Recipe(NamedTuple):
    """`op(*inputs)` gives the group's input again, which then need not be saved."""

    op: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


class LinearGroupFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pending: list[Any], scale: float, recipe: Recipe | None, x: Tensor,
        adapter_input: Tensor | None, *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        rows, adapter_rows = flat_rows(x), flat_rows(adapter_input)
        ys, operands, fill = products.start_products(
            rows, products.layers_in(parameters), scale, adapter_rows
        )
        pending.append(fill)
        ctx.dtypes = dtypes = products.gradient_dtypes(parameters, ctx.needs_input_grad[5:])
        kept: tuple[Tensor | None, ...]
        if not products.needs_input(dtypes, adapter_input is None):
            ctx.remake, kept = None, (None,)
        else:
            ctx.remake, kept = (None, (rows,)) if recipe is None else recipe
        ctx.save_for_backward(*operands.flat(), adapter_rows, *kept)
        ctx.scale, ctx.shape = scale, x.shape
        outputs = tuple(shaped_like(y, x) for y in ys)
        if not any(ctx.needs_input_grad[3:5]):
            frozen = (y for i, y in enumerate(outputs) if not any(dtypes[i * FIELDS : (i + 1) * FIELDS]))
            ctx.mark_non_differentiable(*frozen)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a fused linear layer")
        saved, split = ctx.saved_tensors, 2 + 2 * len(incoming)
        operands, (adapter_rows, *kept) = Operands.from_flat(saved[:split]), saved[split:]
        dys = [flat_rows(dy) for dy in incoming]
        dlow = products.low_gradient(operands, dys, ctx.scale)
        through_adapters = [(dlow, operands.stacked_a)]
        dx = dadapter_input = None
        if ctx.needs_input_grad[3]:
            pairs = [
                *(through_adapters if adapter_rows is None else ()),
                *zip(dys, operands.weights, strict=True),
            ]
            dx = products.sum_of_products(pairs).view(ctx.shape)
        if ctx.needs_input_grad[4]:
            dadapter_input = products.sum_of_products(through_adapters).view(ctx.shape)
        rows = kept[0] if ctx.remake is None else flat_rows(ctx.remake(*kept))
        gradients = products.parameter_gradients(operands, ctx.dtypes, dys, dlow, rows, adapter_rows)
        return None, None, None, dx, dadapter_input, *gradients


def linear_group(
    x: Tensor, layers: Sequence[Linear], scale: float = 1.0, *, adapter_input: Tensor | None = None,
    recipe: Recipe | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each layer's output, in the dtype of `x`. `adapter_input` is `x` after the adapters' dropout."""
    parameters = [tensor for layer in layers for tensor in layer]
    return products.apply_then_fill(LinearGroupFunction, scale, recipe, x, adapter_input, *parameters)
