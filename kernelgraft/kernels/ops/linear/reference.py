"""A group of layers and an MLP in plain PyTorch. `trained` stands in for the groups' trained tensors."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import relu_squared, swiglu
from .four_bit import FourBit
from .group import Group
from .parts import RELU_SQUARED


def _outputs(group: Group, x: Tensor, trained: Iterator[Tensor], through_adapters: bool) -> list[Tensor]:
    given, outputs = dict(zip(group.trained, trained, strict=False)), []
    for position, (weight, bias, adapter) in enumerate(group.layers):
        matrix = weight.reference() if isinstance(weight, FourBit) else weight.stored
        matrix, bias = given.get((position, "weight"), matrix), given.get((position, "bias"), bias)
        y = F.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if adapter is not None:
            a, b = given.get((position, "a"), adapter.a), given.get((position, "b"), adapter.b)
            read = x if through_adapters else x.detach()
            if adapter.dropout:
                kept = F.dropout(x.new_ones(x.shape, dtype=adapter.a.dtype), adapter.dropout) != 0
                read = read * kept / (1 - adapter.dropout)
            y = y + F.linear(F.linear(read, a.to(x.dtype)), b.to(x.dtype)) * adapter.scale
        outputs.append(y)
    return outputs


def group_reference(
    x: Tensor, amax: Any, recipe: Any, group: Group, *trained: Tensor, through_adapters: bool = True
) -> tuple[Tensor, ...]:
    return tuple(_outputs(group, x, iter(trained), through_adapters))


def mlp_reference(
    x: Tensor, amax: Any, recipe: Any, inner: Group, activation: swiglu.Activation, outer: Group,
    *trained: Tensor, through_adapters: bool = True,
) -> Tensor:  # fmt: skip
    rest = iter(trained)
    halves = _outputs(inner, x, rest, through_adapters)
    is_square = activation is RELU_SQUARED
    hidden = relu_squared.reference(*halves) if is_square else swiglu.reference(*halves, how=activation)
    return _outputs(outer, hidden, rest, through_adapters)[0]
