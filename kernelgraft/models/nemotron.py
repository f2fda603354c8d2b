"""Nemotron, and Nemotron-H, which has Mamba-2 layers, and attention without RoPE."""

from torch import nn

from ..patching.apply import Patch
from ..patching.table import Architecture, Rule, register
from ..step.decoder import DecoderSwap
from ..swaps.activation import ReLUSquaredSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.norm import LayerNormSwap, RMSNormSwap
from .api import apply_to_family

# Older releases have a subclass for each implementation.
ATTENTION = "NemotronSdpaAttention|NemotronFlashAttention2|NemotronAttention"
NEMOTRON = (
    Rule("NemotronLayerNorm1P", LayerNormSwap(follows_autocast=True)),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule(ATTENTION, RopeSwap()),
    Rule(ATTENTION, ProjectionsSwap()),
    Rule("NemotronForCausalLM", FusedLossSwap()),
    Rule("NemotronModel", DecoderSwap(known=True), required=False),
)
NEMOTRON_H = (
    Rule("NemotronHRMSNorm", RMSNormSwap()),
    Rule("ReLUSquaredActivation", ReLUSquaredSwap()),
    Rule("NemotronHExperts", ExpertsSwap()),
    Rule("NemotronHForCausalLM", FusedLossSwap()),
    Rule("NemotronHModel", DecoderSwap(known=True), required=False),
)

register(Architecture("nemotron", "nemotron", NEMOTRON), Architecture("nemotron_h", "nemotron", NEMOTRON_H))


def apply_kernels_to_nemotron(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | str | None
) -> Patch:
    """`apply_kernels` for one Nemotron, or with no model for every Nemotron built from now on."""
    return apply_to_family("nemotron", model, strict, switches)
