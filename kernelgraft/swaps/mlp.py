"""Swaps for activations, and for the gated MLP around one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..graft.obstacles import silu_obstacle, tensor_obstacle
from ..graft.probe import WIDTH, small_linear, twin_of
from ..graft.records import note_fallback
from ..kernels import relu_squared, swiglu
from ..kernels.ops.linear.mlp import swiglu_mlp
from ..kernels.ops.swiglu import reference as swiglu_reference
from ..kernels.runtime.recompute import recomputed
from .leaf import LeafSwap
from .linear.layers import Unfusable, as_operand, common_form, worth_grouping


@dataclass(frozen=True)
class ReLUSquaredSwap(LeafSwap):
    """Keeps the input's dtype. Under autocast upstream returns float32, which the next matmul casts back."""

    switch = "activation"
    kernel = "relu_squared"

    def run(self, module: Any, x: Tensor) -> Tensor:
        return relu_squared(x)


@dataclass(frozen=True)
class SwiGLUMLPSwap(LeafSwap):
    """down_proj(silu(gate_proj(x)) · up_proj(x)), which never saves down_proj's input.

    `limit` names the attribute that holds the clamp's limit.
    """

    switch = "activation"
    kernel = "swiglu"

    limit: str | None = None

    def obstacle(self, module: Any) -> str | None:
        return silu_obstacle(module.act_fn)

    def run(self, module: Any, x: Tensor) -> Tensor:
        limit = getattr(module, self.limit) if self.limit else None
        if worth_grouping(x):
            try:
                layers, scale = common_form((module.gate_proj, module.up_proj, module.down_proj))
                operand = as_operand(x, layers)
            except Unfusable:
                # The same kernel runs below, between the layers' own calls.
                pass
            else:
                return swiglu_mlp(operand, layers, scale, limit)
        gate, up = module.gate_proj(x), module.up_proj(x)
        reason = tensor_obstacle(gate, up)
        if reason is not None:
            note_fallback(module, reason)
            return module.down_proj(swiglu_reference(gate, up, limit=limit))
        with recomputed(swiglu, gate, up, limit=limit) as hidden:
            return module.down_proj(hidden)

    def twin(self, module: Any) -> nn.Module:
        children = {name: small_linear(WIDTH, WIDTH) for name in ("gate_proj", "up_proj", "down_proj")}
        return twin_of(module, children={**children, "act_fn": twin_of(module.act_fn)})
