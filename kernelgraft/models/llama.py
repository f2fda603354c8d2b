"""Llama."""

from torch import nn

from ..patching.api import apply_to_family
from ..patching.apply import Patch
from ..patching.swaps.activation import SwiGLUMLPSwap
from ..patching.swaps.loss import FusedLossSwap
from ..patching.swaps.norm import RMSNormSwap
from ..patching.swaps.rope import RopeSwap
from ..patching.table import Architecture, Rule, register

LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")

register(
    Architecture(
        "llama",
        family="llama",
        rules=(
            Rule("LlamaRMSNorm", RMSNormSwap(feeds_only_matmuls=True), attributes=LAYER_NORMS),
            Rule("LlamaRMSNorm", RMSNormSwap()),
            Rule("LlamaMLP", SwiGLUMLPSwap()),
            Rule("LlamaAttention", RopeSwap()),
            Rule("LlamaForCausalLM", FusedLossSwap()),
        ),
    )
)


def apply_kernels_to_llama(
    model: nn.Module | None = None, *, strict: bool = False, **switches: bool
) -> Patch:
    """`apply_kernels` for one Llama, or with no model for every Llama built from now on."""
    return apply_to_family("llama", model, strict, switches)
