"""Nemotron, and Nemotron-H, which has Mamba-2 layers, and attention without RoPE."""

from torch import nn

from ..patching.apply import Patch
from ..patching.table import Architecture, Rule, register
from ..swaps.activation import ReLUSquaredSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mixers.documents import DocumentsSwap
from ..swaps.mixers.mamba2 import Mamba2Swap
from ..swaps.norm import GatedRMSNormSwap, LayerNormSwap, RMSNormSwap
from .api import apply_to_family
from .step import step_rules

# Older releases have a subclass for each implementation.
ATTENTION = "NemotronSdpaAttention|NemotronFlashAttention2|NemotronAttention"
NEMOTRON = (
    Rule("NemotronLayerNorm1P", LayerNormSwap(follows_autocast=True)),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule(ATTENTION, RopeSwap()),
    Rule(ATTENTION, ProjectionsSwap()),
    Rule("NemotronForCausalLM", FusedLossSwap()),
    *step_rules("NemotronModel", "NemotronAttention"),
)
NEMOTRON_H = (
    Rule("NemotronHRMSNorm", RMSNormSwap()),
    # Older releases borrow Zamba2's.
    Rule("NemotronHRMSNormGated|Zamba2RMSNormGated", GatedRMSNormSwap(), optional=True, proposed=True),
    Rule("NemotronHMamba2Mixer", Mamba2Swap(), optional=True),
    Rule("NemotronHModel", DocumentsSwap(), optional=True),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule("NemotronHExperts", ExpertsSwap()),
    Rule("NemotronHAttention", ProjectionsSwap(), optional=True),
    Rule("NemotronHForCausalLM", FusedLossSwap()),
    *step_rules("NemotronHModel", "NemotronHAttention"),
)

register(Architecture("nemotron", "nemotron", NEMOTRON), Architecture("nemotron_h", "nemotron", NEMOTRON_H))


def apply_kernels_to_nemotron(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | None
) -> Patch:
    """`apply_kernels` for one Nemotron, or with no model for every Nemotron built from now on."""
    return apply_to_family("nemotron", model, strict, switches)
