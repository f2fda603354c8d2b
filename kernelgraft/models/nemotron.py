"""Nemotron, and Nemotron-H, which has Mamba-2 layers, and attention without RoPE."""

from ..patching.table import Architecture, Rule, register
from ..step.decoder import DecoderSwap
from ..swaps.activation import ReLUSquaredSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.norm import LayerNormSwap, RMSNormSwap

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
