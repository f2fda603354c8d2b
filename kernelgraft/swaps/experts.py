"""The swap for a block of experts. It takes the place of `grouped_mm` in Transformers' experts interface."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.code import REPLACED_AFTER, Code
from ..graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ..graft.probe import WIDTH, compare_forwards, noise, rows_of_every_scale, twin_of
from ..graft.rebind import helper_of, rebind
from ..graft.recognition import Recognition, forward_with
from ..graft.records import note_fallback
from ..graft.swap import Forward, Swap
from ..kernels import gather_by_expert, sort_by_expert, sum_from_experts, swiglu
from ..kernels.runtime.device import autocast_dtype
from ..kernels.runtime.recompute import recomputed
from ..kernels.runtime.torch_private import children_of
from .children import check_silu
from .modules import ExpertsModule

INTERFACE, CHOICE = "experts_interface", "_experts_implementation"
# Transformers' defaults. Whoever chooses another implementation keeps it.
REPLACED = ("grouped_mm", "auto")


def _weight_names(module: ExpertsModule) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@dataclass(frozen=True)
class ExpertsSwap(Swap):
    """Gated experts run SwiGLU, clamped at the attribute named `limit`. Others call their own activation."""

    switch = "experts"
    kernel = "gather_by_expert, sum_from_experts"

    limit: str | None = None

    def absence(self, model: nn.Module) -> str | None:
        blocks = [children_of(module).get("experts") for module in model.modules()]
        names = sorted({type(block).__name__ for block in blocks if block is not None})
        if not names:
            return None
        return (
            f"its experts are {', '.join(names)}, as those of a quantised checkpoint or of remote code are; "
            "load plain weights into Transformers' own class, or pass experts=False"
        )

    def relies_on(self, upstream: Forward, code: Code) -> None:
        code.add(upstream)
        for name in REPLACED:
            code.add(helper_of(upstream, INTERFACE).get(name))

    def recognise(self, module: ExpertsModule, found: Recognition) -> None:
        reader = found.reader
        chosen = reader.attribute(reader.attribute(module, "config"), CHOICE)
        if chosen not in REPLACED:
            raise Obstacle(f"the model was set to experts_implementation={chosen!r}")
        if reader.attribute(module, "has_bias") or reader.attribute(module, "has_post_expert_norm"):
            raise Obstacle("its experts have a bias or a norm")
        if module.has_gate and hasattr(module, "act_fn"):
            check_silu(reader.attribute(module, "act_fn"), reader)

    def obstacle_for_call(
        self, obstacle: Obstacle, module: ExpertsModule, given: Mapping[str, Any]
    ) -> Obstacle:
        # `generate` chooses another implementation while it decodes.
        return obstacle if torch.is_grad_enabled() else obstacle.with_alarm(Alarm.NONE)

    def run(
        self, module: ExpertsModule, x: Tensor, choices: Tensor, weights: Tensor, matrices: list[Tensor]
    ) -> Tensor:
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

    def rebound(self, forward: Forward) -> Forward:
        shared = helper_of(forward, INTERFACE)
        probed = {name: shared[name] for name in REPLACED if name in shared}

        def experts(
            module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
        ) -> Tensor:
            # PEFT computes a weight each time that it is read.
            matrices = [getattr(module, name) for name in _weight_names(module)]
            obstacle = tensor_obstacle(hidden_states, top_k_weights, *matrices)
            chosen = getattr(module.config, CHOICE)
            theirs = shared[chosen]
            if theirs is not probed.get(chosen):
                obstacle = Obstacle(REPLACED_AFTER.format(f"the experts' {chosen} function"), Alarm.WARNING)
            if obstacle is None:
                return self.run(module, hidden_states, top_k_index, top_k_weights, matrices)
            note_fallback(self.kernel, obstacle)
            return theirs(module, hidden_states, top_k_index, top_k_weights)

        # An interface's own entries hide the shared ones, and no other model sees them.
        own = copy.deepcopy(shared)
        for name in REPLACED:
            own[name] = experts
        return rebind(forward, {INTERFACE: own})[0]

    def probe(self, module: ExpertsModule, upstream: Forward) -> None:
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
        config = SimpleNamespace(**{CHOICE: "grouped_mm"})
        vars(twin).update(config=config, num_experts=3)
        choices = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0]])
        compare_forwards(
            twin, upstream, forward_with(self), rows_of_every_scale(WIDTH)[0], choices, noise(4, 2)
        )
