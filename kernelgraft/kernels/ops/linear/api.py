"""A group of layers, and two MLPs, as functions. They compute in the dtype of their input.

With `fp8`, the large products are in fp8, and every layer's widths must be multiples of 16.
"""

from collections.abc import Sequence

from torch import Tensor

from ...runtime.amax import noted_amax
from ...runtime.recompute import recipe_of
from ...runtime.torch_private import direct_apply
from .autograd import GatedMLPFunction, LinearGroupFunction, ReLUSquaredMLPFunction
from .fp8 import FP8Group
from .parts import GatedMLP, Linear
from .passes import Group

_apply_group, _apply_mlp = direct_apply(LinearGroupFunction), direct_apply(GatedMLPFunction)
_apply_relu_squared_mlp = direct_apply(ReLUSquaredMLPFunction)


def linear_group(x: Tensor, layers: Sequence[Linear], fp8: bool = False) -> tuple[Tensor, ...]:
    """Each layer's output."""
    kind, amax = (FP8Group, noted_amax(x)) if fp8 else (Group, None)
    # A lone layer is seldom the only reader of its input, which the others would save anyway.
    group = kind(layers, recipe_of(x) if len(layers) > 1 else None)
    return _apply_group(x, amax, group, *group.trained.values())


def gated_mlp(x: Tensor, mlp: GatedMLP, fp8: bool = False) -> Tensor:
    """The device must run the kernels."""
    kind, amax = (FP8Group, noted_amax(x)) if fp8 else (Group, None)
    first = (mlp.gate,) if mlp.up is None else (mlp.gate, mlp.up)
    inner, outer = kind(first, recipe_of(x)), kind((mlp.down,))
    trained = *inner.trained.values(), *outer.trained.values()
    return _apply_mlp(x, amax, inner, mlp.activation, outer, *trained)


def relu_squared_mlp(x: Tensor, up: Linear, down: Linear, fp8: bool = False) -> Tensor:
    """down(relu(up(x))²). The device must run the kernels, and `x` must not be in float16."""
    kind, amax = (FP8Group, noted_amax(x)) if fp8 else (Group, None)
    inner, outer = kind((up,)), kind((down,))
    return _apply_relu_squared_mlp(x, amax, inner, outer, *inner.trained.values(), *outer.trained.values())
