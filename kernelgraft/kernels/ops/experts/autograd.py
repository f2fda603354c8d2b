"""The autograd functions: of the two layers of the experts' MLP, and of the gather and the sum alone."""

from typing import Any, NamedTuple

from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.recompute import restore, save
from ...runtime.rows import empty_rows
from ..swiglu import Activation, swiglu_forward
from .activation import UNCHANGED, experts_activation_backward
from .passes import GroupedLayer, Operands, Rows, gradient_dtypes, operands_of
from .permute import experts_collect, experts_spread
from .reference import down_reference, gather_reference, sum_reference, up_reference
from .routing import Routing


class Activations(NamedTuple):
    x: Tensor | None
    low: Tensor | None = None
    weights: Tensor | None = None


def _save(ctx: Any, operands: Operands, routing: Routing, activations: Activations) -> None:
    """A 4-bit weight stays out of autograd. Its codes live on anyway, and an offloader would copy them."""
    ctx.four_bit = None if isinstance(operands.weight, Tensor) else operands.weight
    save(ctx, operands if ctx.four_bit is None else Operands(None, *operands[1:]), routing, activations)


def _restore(ctx: Any) -> tuple[GroupedLayer, Routing, Any]:
    operands, routing, activations = restore(ctx)
    if ctx.four_bit is not None:
        operands = Operands(ctx.four_bit, *operands[1:])
    return GroupedLayer(operands, ctx.scale, routing), routing, activations


class UpFunction(OpFunction):
    """From tokens to rows, through the first layer."""

    reference = staticmethod(up_reference)
    info = OpInfo("the experts' first layer", "experts", rounded=("x", "weight"))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None,
        scale: float, slots: Tensor, ends: Tensor, order: Tensor, grad_enabled: bool, decoding: bool,
    ) -> Tensor:  # fmt: skip
        operands, routing = operands_of(x.dtype, weight, bias, a, b), Routing(slots, ends, order)
        x = x.contiguous()
        layer, rows = GroupedLayer(operands, scale, routing, decoding), Rows(x, routing)
        low = layer.low(rows)
        ctx.scale, ctx.dtypes, ctx.materialize_grads = scale, gradient_dtypes(weight, bias, a, b), False
        if grad_enabled and True in ctx.needs_input_grad:
            reads_input = weight.requires_grad or (a is not None and a.requires_grad)
            _save(ctx, operands, routing, Activations(x if reads_input else None, low))
        return layer.output(rows, low)

    @staticmethod
    @checked_backward("a block of experts")
    def backward(ctx: Any, incoming: Tensor) -> Gradients:
        layer, routing, (x, low, _) = _restore(ctx)
        dy = Rows(incoming.contiguous())
        dlow, dx = layer.low_gradient(dy), None
        gradients = layer.parameter_gradients(ctx.dtypes, Rows(x, routing), low, dy, dlow)
        if ctx.needs_input_grad[0]:
            drows = layer.input_gradient(dy, dlow)
            dx = drows.new_empty((routing.slots.shape[0], drows.shape[1]))
            experts_collect(drows, routing.slots, None, dx)
        return dx, *gradients


class DownFunction(OpFunction):
    """From rows to tokens, through the activation, the last layer and the weighted sum.

    Nothing that it makes is saved. The gradient of a router's weight is dy · (hidden · Wᵀ), which is also
    (dy · W) · hidden. So dy is multiplied as it is, and the weights are applied beside the activation.
    """

    reference = staticmethod(down_reference)
    info = OpInfo("the experts' last layer", "experts", rounded=("x", "weight"))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, how: Activation,
        weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None,
        scale: float, slots: Tensor, ends: Tensor, order: Tensor, grad_enabled: bool, decoding: bool,
    ) -> Tensor:  # fmt: skip
        operands, routing = operands_of(x.dtype, weight, bias, a, b), Routing(slots, ends, order)
        hidden = x = x.contiguous()
        ctx.scale, ctx.dtypes, ctx.materialize_grads = scale, gradient_dtypes(weight, bias, a, b), False
        ctx.how = how
        if grad_enabled and True in ctx.needs_input_grad:
            _save(ctx, operands, routing, Activations(x, weights=weights))
        if how != UNCHANGED:
            hidden = how.empty_output(x, None)
            swiglu_forward(x, None, how, hidden, None)
        layer, rows = GroupedLayer(operands, scale, routing, decoding), Rows(hidden)
        y = x.new_empty((slots.shape[0], weight.shape[1]))
        experts_collect(layer.output(rows, layer.low(rows)), slots, weights, y)
        return y

    @staticmethod
    @checked_backward("a block of experts")
    def backward(ctx: Any, incoming: Tensor) -> Gradients:
        layer, routing, (x, _, weights) = _restore(ctx)
        dy = Rows(incoming.contiguous(), routing)
        dlow = layer.low_gradient(dy)
        dx = empty_rows(x) if ctx.needs_input_grad[0] else None
        dweights = empty_rows(weights) if ctx.needs_input_grad[1] else None
        from_bias = None if dweights is None else layer.dots_with_bias(dy)
        dhidden = layer.input_gradient(dy, dlow)
        trained = Operands(*ctx.dtypes)
        reads_hidden = trained.weight is not None or trained.a is not None or trained.b is not None
        weighted = empty_rows(dhidden) if reads_hidden else None
        experts_activation_backward(
            x, dhidden, weights, from_bias, routing.ends, routing.order, dx, weighted, dweights, ctx.how
        )
        del dhidden
        rows = Rows(weighted)
        low = None if trained.b is None else layer.low(rows)
        gradients = layer.parameter_gradients(ctx.dtypes, rows, low, dy, dlow, weights)
        return dx, dweights, None, *gradients


class GatherFunction(OpFunction):
    reference = staticmethod(gather_reference)
    info = OpInfo("the gather", "experts")

    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor) -> Tensor:
        rows = x.new_empty((slots.numel(), x.shape[1]))
        experts_spread(x, slots, None, rows, None, None)
        ctx.save_for_backward(slots)
        ctx.materialize_grads = False
        return rows

    @staticmethod
    @checked_backward("gather_by_expert")
    def backward(ctx: Any, drows: Tensor) -> Gradients:
        (slots,) = ctx.saved_tensors
        dx = drows.new_empty((slots.shape[0], drows.shape[1]))
        experts_collect(drows, slots, None, dx)
        return (dx,)


class SumFunction(OpFunction):
    reference = staticmethod(sum_reference)
    info = OpInfo("the sum", "experts")

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        y = rows.new_empty((slots.shape[0], rows.shape[1]))
        experts_collect(rows, slots, weights, y)
        ctx.save_for_backward(rows if weights.requires_grad else None, slots, weights)
        ctx.materialize_grads = False
        return y

    @staticmethod
    @checked_backward("sum_from_experts")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        rows, slots, weights = ctx.saved_tensors
        drows = dy.new_empty((slots.numel(), dy.shape[1])) if ctx.needs_input_grad[0] else None
        dweights = empty_rows(weights) if ctx.needs_input_grad[2] else None
        experts_spread(dy, slots, weights, drows, rows, dweights)
        return drows, None, dweights
