"""The swap for a block of experts. It takes the place of `grouped_mm` in Transformers' experts interface."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.obstacles import silu_obstacle, tensor_obstacle
from ..graft.probe import WIDTH, compare_forwards, noise, rows_of_every_scale, twin_of
from ..graft.rebind import helper_of, rebind
from ..graft.records import note_fallback
from ..kernels import gather_by_expert, sort_by_expert, sum_from_experts, swiglu
from ..kernels.runtime.device import autocast_dtype
from ..kernels.runtime.recompute import recomputed
from ..patching.table import Forward, Swap

INTERFACE = "experts_interface"
# Transformers' defaults. Whoever chooses another implementation keeps it.
REPLACED = ("grouped_mm", "auto")


def _weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@dataclass(frozen=True)
class ExpertsSwap(Swap):
    """Gated experts run SwiGLU, clamped at the attribute named `limit`. Others call their own activation."""

    switch = "experts"
    kernel = "gather_by_expert, sum_from_experts"

    limit: str | None = None

    def expected_in(self, model: nn.Module) -> bool:
        return any("experts" in module._modules for module in model.modules())

    def obstacle(self, module: Any) -> str | None:
        chosen = module.config._experts_implementation
        if chosen not in REPLACED:
            return f"the model was set to experts_implementation={chosen!r}"
        if module.has_bias or getattr(module, "has_post_expert_norm", False):
            return "its experts have a bias or a norm"
        return silu_obstacle(module.act_fn) if module.has_gate and hasattr(module, "act_fn") else None

    def run(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor, matrices: list[Tensor]) -> Tensor:
        from transformers.integrations.moe import _grouped_linear

        # Autocast does not know the grouped matmul, which is slow in float32.
        dtype = autocast_dtype(x) or matrices[0].dtype
        slots, ends = sort_by_expert(choices, matrices[0].shape[0])

        def project(rows: Tensor, matrix: Tensor) -> Tensor:
            return _grouped_linear(rows, matrix.to(dtype), ends, is_transposed=module.is_transposed)

        tokens = x.to(dtype)
        with recomputed(gather_by_expert, tokens, slots=slots) as rows:
            rows = project(rows, matrices[0])
        if module.has_gate:
            with recomputed(swiglu, rows, limit=getattr(module, self.limit) if self.limit else None) as rows:
                rows = project(rows, matrices[1])
        else:
            rows = project(module.act_fn(rows), matrices[1])
        return sum_from_experts(rows, slots, weights).to(x.dtype)

    def build(self, upstream: Forward) -> Forward:
        shared = helper_of(upstream, INTERFACE)
        grouped = shared["grouped_mm"]

        def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            # PEFT computes a weight each time that it is read.
            matrices = [getattr(module, name) for name in _weight_names(module)]
            reason = tensor_obstacle(hidden_states, top_k_weights, *matrices)
            if reason is None:
                return self.run(module, hidden_states, top_k_index, top_k_weights, matrices)
            note_fallback(module, reason)
            return grouped(module, hidden_states, top_k_index, top_k_weights)

        # An interface's own entries hide the shared ones, and no other model sees them.
        own = copy.deepcopy(shared)
        for name in REPLACED:
            own[name] = experts
        rebound, _ = rebind(upstream, {INTERFACE: own})

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            reason = self.obstacle(module)
            if reason is None:
                return rebound(module, *args, **kwargs)
            # `generate` chooses another implementation while it decodes.
            note_fallback(module, reason, harmless=not torch.is_grad_enabled())
            return upstream(module, *args, **kwargs)

        return forward

    def probe(self, module: Any, upstream: Forward) -> None:
        first, second = _weight_names(module)
        inner = noise(3, WIDTH * (1 + module.has_gate), WIDTH) / 4
        matrices = {
            first: inner.mT.contiguous() if module.is_transposed else inner,
            second: noise(3, WIDTH, WIDTH),
        }
        twin = twin_of(
            module,
            matrices,
            {name: twin_of(child) for name, child in module.named_children() if name == "act_fn"},
        )
        config = SimpleNamespace(_experts_implementation="grouped_mm")
        vars(twin).update(config=config, num_experts=3)
        choices = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0]])
        compare_forwards(
            twin, upstream, self.build(upstream), rows_of_every_scale(WIDTH)[0], choices, noise(4, 2)
        )
