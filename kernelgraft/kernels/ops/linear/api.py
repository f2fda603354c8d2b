"""A group of layers, and two MLPs, as functions. They compute in the dtype of their input.

With `fp8`, the large matmuls are in fp8, and every layer's widths must be multiples of 16. With
`decodes` no gradient is wanted, and the rows are likely to be few.
"""

from collections.abc import Sequence

from torch import Tensor

from ...runtime.amax import noted_amax
from ...runtime.recompute import recipe_of
from ...runtime.torch_private import direct_apply
from ..swiglu import activate
from . import few_rows
from .autograd import LinearGroupFunction, MLPFunction
from .group import Group
from .parts import RELU_SQUARED, GatedMLP, Linear

_apply_group, _apply_mlp = direct_apply(LinearGroupFunction), direct_apply(MLPFunction)


def linear_group(
    x: Tensor, layers: Sequence[Linear], fp8: bool = False, decodes: bool = False
) -> tuple[Tensor, ...]:
    """Each layer's output."""
    if decodes and few_rows.takes(x, layers):
        return few_rows.linear_group(x, layers)
    # A lone layer is seldom the only reader of its input, which the others would save anyway.
    group, recipe = Group(layers, fp8), recipe_of(x) if len(layers) > 1 else None
    return _apply_group(x, noted_amax(x) if fp8 else None, recipe, group, *group.trained.values())


def _hidden_in_decoding(x: Tensor, mlp: GatedMLP) -> Tensor:
    gate, up, _, activation = mlp
    layers = (gate,) if up is None else (gate, up)
    if up is not None and gate.weight.outputs == up.weight.outputs and few_rows.takes(x, layers):
        return few_rows.linear_group(x, layers, activation)[0]
    return activate(*linear_group(x, layers, decodes=True), how=activation)


def gated_mlp(x: Tensor, mlp: GatedMLP, fp8: bool = False, decodes: bool = False) -> Tensor:
    """The output of `mlp`. The device must run the kernels."""
    if decodes:
        return linear_group(_hidden_in_decoding(x, mlp), (mlp.down,), decodes=True)[0]
    inner, outer = Group((mlp.gate,) if mlp.up is None else (mlp.gate, mlp.up), fp8), Group((mlp.down,), fp8)
    recipe = None if mlp.activation is RELU_SQUARED else recipe_of(x)
    trained = *inner.trained.values(), *outer.trained.values()
    return _apply_mlp(x, noted_amax(x) if fp8 else None, recipe, inner, mlp.activation, outer, *trained)


def relu_squared_mlp(x: Tensor, up: Linear, down: Linear, fp8: bool = False) -> Tensor:
    """down(relu(up(x))²). The device must run the kernels, and `x` must not be in float16."""
    return gated_mlp(x, GatedMLP(up, None, down, RELU_SQUARED), fp8)
