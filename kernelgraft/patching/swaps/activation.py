"""Swaps for activations, and for the gated MLP around one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...kernels import relu_squared, swiglu
from ...kernels.ops.swiglu import reference as swiglu_reference
from ..obstacles import silu_obstacle, tensor_obstacle
from ..probe import WIDTH, small_linear, twin_of
from ..recompute import recomputed
from ..records import note_fallback
from .leaf import LeafSwap


@dataclass(frozen=True)
class ReLUSquaredSwap(LeafSwap):
    """Keeps the input's dtype. Under autocast upstream returns float32, which the next matmul casts back."""

    switch = "activation"
    kernel = "relu_squared"

    def run(self, module: Any, x: Tensor) -> Tensor:
        return relu_squared(x)


@dataclass(frozen=True)
class SwiGLUMLPSwap(LeafSwap):
    """down_proj(silu(gate_proj(x)) · up_proj(x)), where down_proj saves a recipe in place of its input.

    `limit` names the attribute that holds the clamp's limit.
    """

    switch = "activation"
    kernel = "swiglu"

    limit: str | None = None

    def obstacle(self, module: Any) -> str | None:
        return silu_obstacle(module.act_fn)

    def run(self, module: Any, x: Tensor) -> Tensor:
        gate, up = module.gate_proj(x), module.up_proj(x)
        limit = getattr(module, self.limit) if self.limit else None
        reason = tensor_obstacle(gate, up)
        if reason is not None:
            note_fallback(module, reason)
            return module.down_proj(swiglu_reference(gate, up, limit=limit))
        with recomputed(swiglu, gate, up, limit=limit) as hidden:
            return module.down_proj(hidden)

    def twin(self, module: Any) -> nn.Module:
        children = {name: small_linear(WIDTH, WIDTH) for name in ("gate_proj", "up_proj", "down_proj")}
        return twin_of(module, children={**children, "act_fn": twin_of(module.act_fn)})
