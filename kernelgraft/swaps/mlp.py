"""Swaps for a gated MLP, and for an activation on its own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ..graft.probe import WIDTH, small_linear, twin_of
from ..graft.recognition import Recognition
from ..graft.records import note_fallback
from ..kernels import relu_squared, swiglu
from ..kernels.ops.linear.api import gated_mlp
from ..kernels.ops.linear.parts import GatedMLP
from ..kernels.ops.swiglu import Activation, silu
from ..kernels.ops.swiglu import reference as swiglu_reference
from ..kernels.runtime.device import has_kernels
from ..kernels.runtime.recompute import recomputed
from .children import check_silu
from .leaf import LeafSwap
from .linear.layers import Layers, one_by_one, recognise_layers
from .modules import MLPModule

NAMES = ("gate_proj", "up_proj", "down_proj")
ONE_BY_ONE = "the grouping of its layers, as {}"


def _relu_squared(module: nn.Module, x: Tensor) -> Tensor:
    return relu_squared(x)


@dataclass(frozen=True)
class ReLUSquaredSwap(LeafSwap):
    """Keeps the input's dtype. Under autocast upstream returns float32, which the next matmul casts back."""

    switch = "activation"
    kernel = "relu_squared"

    def formula(self, module: nn.Module, found: Recognition) -> Callable[..., Tensor]:
        return _relu_squared


@dataclass(eq=False)
class MLP:
    """down(silu(gate(x)) · up(x)), which never saves the input of `down`."""

    # All three as one step of autograd, where none has to be called as a module.
    layers: Layers | None
    gate: Callable[[Tensor], Tensor]
    up: Callable[[Tensor], Tensor]
    down: Callable[[Tensor], Tensor]
    limit_name: str | None

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        limit = None if self.limit_name is None else getattr(module, self.limit_name)
        if self.layers is not None and self.layers.pay() and has_kernels(x.device):
            operands = self.layers.read(x, SwiGLUMLPSwap.kernel)
            if operands is not None:
                rows, (gate, up, down) = operands
                activation = Activation(silu, None if limit is None else float(limit))
                return gated_mlp(rows, GatedMLP(gate, up, down, activation))
        halves = self.gate(x), self.up(x)
        obstacle = tensor_obstacle(*halves)
        if obstacle is not None:
            note_fallback(SwiGLUMLPSwap.kernel, obstacle)
            return self.down(swiglu_reference(*halves, limit=limit))
        with recomputed(swiglu, *halves, limit=limit) as hidden:
            return self.down(hidden)


@dataclass(frozen=True)
class SwiGLUMLPSwap(LeafSwap):
    switch = "activation"
    kernel = "swiglu"

    # The attribute that holds the clamp's limit.
    limit: str | None = None

    def formula(self, module: MLPModule, found: Recognition) -> MLP:
        check_silu(found.reader.child(module, "act_fn"), found.reader)
        if torch.compiler.is_compiling():
            return MLP(None, module.gate_proj, module.up_proj, module.down_proj, self.limit)
        try:
            layers = recognise_layers(module, NAMES, found)
        except Obstacle as obstacle:
            found.leave(self, Obstacle(ONE_BY_ONE.format(obstacle.reason), Alarm.NONE))
            layers = None
        gate, up, down = (one_by_one(found.reader.child(module, name), found) for name in NAMES)
        return MLP(layers, gate, up, down, self.limit)

    def twin(self, module: MLPModule) -> nn.Module:
        children = {name: small_linear(WIDTH, WIDTH) for name in NAMES}
        return twin_of(module, children={**children, "act_fn": twin_of(module.act_fn)})
