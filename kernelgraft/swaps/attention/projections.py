"""The swap that computes attention's queries, keys and values in one autograd function."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.proxy import Proxy
from ...graft.swap import Forward, Recognition
from ...kernels.ops.linear.api import linear_group
from ...kernels.runtime.torch_private import children_of, version_of
from ..linear.adapters import LinearChildrenSwap
from ..linear.layers import Layers, fused_children, recognise_layers

NAMES = ("q_proj", "k_proj", "v_proj")


def has_projections(module: nn.Module) -> bool:
    """Whether it has all three, and they can read one input."""
    widths = {getattr(children_of(module).get(name), "in_features", None) for name in NAMES}
    return len(widths) == 1 and None not in widths


class _Outputs:
    """One call's projections. The first that the forward asks for makes all three.

    Each is handed out once, and only for the input that it was made from. Any other call of a projection runs
    that layer alone, so the forward may be any.
    """

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.waiting: dict[str, Tensor] = {}
        self.x: Any = None
        self.version = 0

    def project(self, name: str, alone: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1:
            return alone(*args, **kwargs)
        (x,) = args
        if self.x is None:
            self.x, operands = x, self.layers.read(x, ProjectionsSwap.kernel)
            # Nothing tells whether an inference tensor has changed in place.
            if operands is not None and not x.is_inference():
                self.waiting = dict(zip(NAMES, self.layers.run(linear_group, *operands), strict=True))
                self.version = version_of(x)
        if name in self.waiting and x is self.x and version_of(x) == self.version:
            return self.waiting.pop(name)
        return alone(x)


@dataclass(eq=False)
class Projections:
    layers: Layers
    # What runs a child alone: the three projections, and any other that is fused.
    children: Mapping[str, Callable[..., Tensor]]

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        children = dict(self.children)
        if self.layers.gains():
            outputs = _Outputs(self.layers)
            for name in NAMES:
                children[name] = Proxy(
                    children[name], functools.partial(outputs.project, name, children[name])
                )
        return inner(Proxy(module, **children), *args, **kwargs)


@dataclass(frozen=True)
class ProjectionsSwap(LinearChildrenSwap):
    switch = "attention"
    kernel = "grouped projections"

    def recognise(self, module: nn.Module, found: Recognition) -> Projections:
        layers = recognise_layers(module, NAMES, found)
        plain = {name: found.reader.child(module, name) for name in NAMES}
        return Projections(layers, plain | fused_children(module, found))
