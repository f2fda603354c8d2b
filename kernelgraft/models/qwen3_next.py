"""Qwen3-Next, and Qwen3.5 and Qwen4, which have its layers."""

from ..patching.table import Architecture, Rule, register
from ..step.decoder import DecoderSwap
from ..swaps.attention.output_gate import OutputGateSwap
from ..swaps.attention.rope import IndexerRopeSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mhc.gated import GatedLayerSwap, GatedSiteSwap
from ..swaps.mixers.delta_rule import DeltaNetSwap
from ..swaps.mixers.documents import DocumentsSwap
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import RMSNormSwap


def like_qwen3_next(prefix: str, decoder: str = "TextModel") -> tuple[Rule, ...]:
    heads = f"{prefix}ForCausalLM|{prefix}ForConditionalGeneration"
    before_matmuls = RMSNormSwap(feeds_only_matmuls=True)
    return (
        Rule(f"{prefix}RMSNorm", before_matmuls, attributes=("input_layernorm",)),
        Rule(f"{prefix}RMSNorm", RMSNormSwap()),
        Rule(f"{prefix}GatedDeltaNet", DeltaNetSwap()),
        Rule(f"{prefix}{decoder}", DocumentsSwap(), required=False),
        Rule(f"{prefix}MLP", GatedMLPSwap()),
        Rule(f"{prefix}Experts", ExpertsSwap()),
        Rule(f"{prefix}Attention", OutputGateSwap(), required=False),
        Rule(heads, FusedLossSwap()),
        Rule(f"{prefix}{decoder}", DecoderSwap(known=True), required=False),
    )


def like_qwen4(prefix: str, experts: bool = True) -> tuple[Rule, ...]:
    return (
        Rule(f"{prefix}TextDecoderLayer", GatedLayerSwap()),
        Rule(f"{prefix}TextGatedResidual", GatedSiteSwap()),
        Rule(f"{prefix}TextRMSNorm", RMSNormSwap()),
        Rule(f"{prefix}TextGatedDeltaNet", DeltaNetSwap()),
        Rule(f"{prefix}TextModel", DocumentsSwap(), required=False),
        Rule(f"{prefix}TextMLP", GatedMLPSwap()),
        Rule(f"{prefix}TextExperts", ExpertsSwap(), required=experts),
        Rule(f"{prefix}TextAttention", OutputGateSwap(), required=False),
        Rule(f"{prefix}TextQSAIndexer", IndexerRopeSwap(), required=False),
        Rule(f"{prefix}ForCausalLM|{prefix}ForConditionalGeneration", FusedLossSwap()),
    )


register(
    Architecture("qwen3_next", "qwen3_next", like_qwen3_next("Qwen3Next", "Model")),
    Architecture("qwen3_5", "qwen3_next", like_qwen3_next("Qwen3_5")),
    Architecture("qwen3_5_moe", "qwen3_next", like_qwen3_next("Qwen3_5Moe")),
    Architecture("qwen4", "qwen3_next", like_qwen4("Qwen4", experts=False)),
    Architecture("qwen4_moe", "qwen3_next", like_qwen4("Qwen4Moe")),
    Architecture("qwen4_exp", "qwen3_next", like_qwen4("Qwen4Exp")),
)
