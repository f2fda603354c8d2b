"""A group of layers, and a gated MLP, as functions. They compute in the dtype of their input."""

from collections.abc import Sequence

from torch import Tensor

from ...runtime.recompute import recipe_of
from ...runtime.torch_private import direct_apply
from .autograd import GatedMLPFunction, LinearGroupFunction
from .parts import GatedMLP, Linear
from .passes import Group

_apply_group, _apply_mlp = direct_apply(LinearGroupFunction), direct_apply(GatedMLPFunction)


def linear_group(x: Tensor, layers: Sequence[Linear]) -> tuple[Tensor, ...]:
    """Each layer's output."""
    # A lone layer is seldom the only reader of its input, which the others would save anyway.
    group = Group(layers, recipe_of(x) if len(layers) > 1 else None)
    return _apply_group(x, group, *group.trained.values())


def gated_mlp(x: Tensor, mlp: GatedMLP) -> Tensor:
    """The device must run the kernels."""
    first = (mlp.gate,) if mlp.up is None else (mlp.gate, mlp.up)
    inner, outer = Group(first, recipe_of(x)), Group((mlp.down,))
    trained = *inner.trained.values(), *outer.trained.values()
    return _apply_mlp(x, inner, mlp.activation, outer, *trained)
