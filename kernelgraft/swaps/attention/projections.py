"""The swap that makes attention's queries, keys and values in one step of autograd."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.records import note_fallback
from ...kernels.ops.linear.group import linear_group
from ...patching.table import Forward, Swap
from ..linear.layers import Shadow, Unfusable, as_operand, call_with_shadows, common_form, worth_grouping
from ..linear.recipes import recipe_for

NAMES = ("q_proj", "k_proj", "v_proj")


def _shadows(module: nn.Module, x: Tensor) -> dict[str, Shadow]:
    children = [getattr(module, name, None) for name in NAMES]
    layers, scale = common_form(children)
    operand, version = as_operand(x, layers), x._version
    made: dict[int, Tensor] = {}

    def project(position: int, *args: Any, **kwargs: Any) -> Tensor:
        if not kwargs and len(args) == 1 and args[0] is x and x._version == version:
            if position == 0 and not made:
                made.update(enumerate(linear_group(operand, layers, scale, recipe=recipe_for(operand))))
            if position in made:
                return made.pop(position)
        return children[position](*args, **kwargs)  # type: ignore[misc]

    return {name: Shadow(children[i], functools.partial(project, i)) for i, name in enumerate(NAMES)}


@dataclass(frozen=True)
class ProjectionsSwap(Swap):
    """Any call but the usual one goes to the layer itself, so the forward may be any."""

    switch = "attention"
    kernel = "grouped projections"

    def build(self, upstream: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            x: Any = args[0] if args else kwargs.get("hidden_states")
            if not worth_grouping(x) or torch.is_inference(x):
                return upstream(module, *args, **kwargs)
            try:
                shadows = _shadows(module, x)
            except Unfusable as reason:
                note_fallback(module, str(reason), harmless=True, switch=self.switch)
                shadows = {}
            return call_with_shadows(shadows, upstream, module, *args, **kwargs)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """No formula is assumed."""
