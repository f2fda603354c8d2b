"""Llama, and the models that are built like it."""

from ..patching.table import Architecture, Rule, register
from ..step.decoder import DecoderSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import RMSNormSwap

LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")


def like_llama(prefix: str, experts: bool = False) -> tuple[Rule, ...]:
    # A block of experts returns its input's dtype, so the norm before it must keep its own.
    before_matmuls = LAYER_NORMS[:1] if experts else LAYER_NORMS
    return (
        Rule(f"{prefix}RMSNorm", RMSNormSwap(feeds_only_matmuls=True), attributes=before_matmuls),
        Rule(f"{prefix}RMSNorm", RMSNormSwap()),
        Rule(f"{prefix}Experts", ExpertsSwap()) if experts else Rule(f"{prefix}MLP", GatedMLPSwap()),
        Rule(f"{prefix}Attention", RopeSwap()),
        Rule(f"{prefix}Attention", ProjectionsSwap()),
        Rule(f"{prefix}ForCausalLM", FusedLossSwap()),
        Rule(f"{prefix}Model", DecoderSwap(known=True), required=False),
    )


register(
    Architecture("llama", "llama", like_llama("Llama")),
    Architecture("mistral", "llama", like_llama("Mistral")),
    Architecture("qwen2", "llama", like_llama("Qwen2")),
    Architecture("qwen3", "llama", like_llama("Qwen3")),
    Architecture("qwen3_moe", "llama", like_llama("Qwen3Moe", experts=True)),
)
