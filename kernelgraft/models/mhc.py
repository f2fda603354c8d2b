"""Models with manifold-constrained hyper-connections."""

from collections.abc import Iterator

from ..patching.table import Architecture, Rule, register
from ..step.decoder import DecoderSwap
from ..step.packing.document_rows import DocumentRowsSwap
from ..swaps.attention.documents import PaddedAttentionSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.attention.sinks import SinkAttentionSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mhc.layer import HyperLayerSwap
from ..swaps.mhc.site import HyperConnectionSwap, HyperHeadSwap
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import RMSNormSwap


def _step_hints(decoder: str, attention: str) -> Iterator[Rule]:
    yield Rule(decoder, DecoderSwap(known=True), required=False)
    # It picks or compresses its keys, and so needs its rows back.
    yield Rule(attention, PaddedAttentionSwap(known=True), required=False)


DEEPSEEK_V4 = (
    Rule("DeepseekV4DecoderLayer", HyperLayerSwap()),
    Rule("DeepseekV4HyperConnection", HyperConnectionSwap()),
    Rule("DeepseekV4HyperHead", HyperHeadSwap()),
    Rule("DeepseekV4RMSNorm", RMSNormSwap()),
    Rule("DeepseekV4UnweightedRMSNorm", RMSNormSwap(), attributes=("q_b_norm",)),
    Rule("DeepseekV4MLP", GatedMLPSwap()),
    Rule("DeepseekV4Experts", ExpertsSwap()),
    Rule("DeepseekV4Attention", RopeSwap()),
    Rule("DeepseekV4Attention", SinkAttentionSwap()),
    Rule("DeepseekV4ForCausalLM", FusedLossSwap()),
    *_step_hints("DeepseekV4Model", "DeepseekV4Attention"),
)

# Its text model has no RoPE, and its final collapse is a mean, which is one kernel already.
GLM5_NEXT = (
    Rule("Glm5NextTextDecoderLayer", HyperLayerSwap()),
    Rule("Glm5NextTextHyperConnection", HyperConnectionSwap()),
    Rule("Glm5NextTextRMSNorm", RMSNormSwap()),
    Rule("Glm5NextTextModel", DocumentRowsSwap(), required=False),
    Rule("Glm5NextTextMLP", GatedMLPSwap()),
    Rule("Glm5NextTextExperts", ExpertsSwap()),
    Rule("Glm5NextForConditionalGeneration", FusedLossSwap()),
    *_step_hints("Glm5NextTextModel", "Glm5NextTextAttention"),
)


def hy_v4(prefix: str, decoder: str, head: str) -> tuple[Rule, ...]:
    return (
        Rule(f"{prefix}DecoderLayer", HyperLayerSwap(has_res=False)),
        Rule(f"{prefix}HyperConnection", HyperConnectionSwap(parts=2)),
        Rule(f"{prefix}HyperHead", HyperHeadSwap()),
        Rule(f"{prefix}RMSNorm", RMSNormSwap(), outside=("vision_tower",)),
        Rule(f"{prefix}MLP", GatedMLPSwap()),
        Rule(f"{prefix}Experts", ExpertsSwap()),
        Rule(f"{prefix}Attention", RopeSwap()),
        Rule(f"{prefix}{head}", FusedLossSwap()),
        *_step_hints(f"{prefix}{decoder}", f"{prefix}Attention"),
    )


TABLES = {
    "deepseek_v4": DEEPSEEK_V4,
    "glm5_next": GLM5_NEXT,
    "hy_v4": hy_v4("HYV4", "Model", "ForCausalLM"),
    "hy_v4_vl": hy_v4("HYV4VL", "TextModel", "ForConditionalGeneration"),
}
# A site's kernel does its norm's work. An indexer's norm decides which keys are picked, and has no gradient.
register(*(Architecture(name, "mhc", rules, ("input_norm", "k_norm")) for name, rules in TABLES.items()))
