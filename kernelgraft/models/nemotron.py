"""Nemotron, and Nemotron-H, whose Mamba mixer stays upstream's and whose attention has no RoPE."""

from torch import nn

from ..patching.api import apply_to_family
from ..patching.apply import Patch
from ..patching.table import Architecture, Rule, register
from ..swaps.activation import ReLUSquaredSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.norm import LayerNormSwap, RMSNormSwap
from .step import step_rules

# Older releases have a subclass for each implementation.
ATTENTION = "NemotronSdpaAttention|NemotronFlashAttention2|NemotronAttention"
NEMOTRON = (
    Rule("NemotronLayerNorm1P", LayerNormSwap(follows_autocast=True)),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule(ATTENTION, RopeSwap()),
    Rule(ATTENTION, ProjectionsSwap()),
    Rule("NemotronForCausalLM", FusedLossSwap()),
    *step_rules("NemotronModel", "NemotronAttention", "NemotronForCausalLM"),
)
NEMOTRON_H = (
    Rule("NemotronHRMSNorm", RMSNormSwap()),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule("NemotronHExperts", ExpertsSwap()),
    Rule("NemotronHAttention", ProjectionsSwap(), optional=True),
    Rule("NemotronHForCausalLM", FusedLossSwap()),
    *step_rules("NemotronHModel", "NemotronHAttention", "NemotronHForCausalLM"),
)

register(Architecture("nemotron", "nemotron", NEMOTRON), Architecture("nemotron_h", "nemotron", NEMOTRON_H))


def apply_kernels_to_nemotron(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | None
) -> Patch:
    """`apply_kernels` for one Nemotron, or with no model for every Nemotron built from now on."""
    return apply_to_family("nemotron", model, strict, switches)
