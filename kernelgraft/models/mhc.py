"""Models with manifold-constrained hyper-connections. Their vision towers stay upstream's."""

from torch import nn

from ..patching.apply import Patch
from ..patching.table import Architecture, Rule, register
from ..step.packing.document_rows import DocumentRowsSwap
from ..swaps.attention.projections import ProjectionsSwap
from ..swaps.attention.rope import RopeSwap
from ..swaps.attention.sinks import SinkAttentionSwap
from ..swaps.experts import ExpertsSwap
from ..swaps.loss.fused import FusedLossSwap
from ..swaps.mhc.layer import HyperLayerSwap
from ..swaps.mhc.site import HyperConnectionSwap, HyperHeadSwap
from ..swaps.mixers.documents import DocumentsSwap
from ..swaps.mixers.kda import ForgetGateSwap, KDASwap
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import GatedRMSNormSwap, RMSNormSwap
from .api import apply_to_family
from .step import step_rules

DEEPSEEK_V4 = (
    Rule("DeepseekV4DecoderLayer", HyperLayerSwap()),
    Rule("DeepseekV4HyperConnection", HyperConnectionSwap()),
    Rule("DeepseekV4HyperHead", HyperHeadSwap()),
    Rule("DeepseekV4RMSNorm", RMSNormSwap()),
    Rule("DeepseekV4UnweightedRMSNorm", RMSNormSwap(), attributes=("q_b_norm",)),
    Rule("DeepseekV4MLP", GatedMLPSwap()),
    Rule("DeepseekV4Experts", ExpertsSwap()),
    Rule("DeepseekV4Attention", RopeSwap()),
    Rule(
        "DeepseekV4Compressor|DeepseekV4HCACompressor|DeepseekV4CSACompressor",
        RopeSwap(),
        optional=True,
    ),
    Rule("DeepseekV4Indexer", RopeSwap(), optional=True),
    Rule("DeepseekV4Attention", SinkAttentionSwap()),
    Rule("DeepseekV4ForCausalLM", FusedLossSwap()),
    *step_rules("DeepseekV4Model", "DeepseekV4Attention", pads_attention=True),
)

# Its text model has no RoPE, and its final collapse is a mean, which is one kernel already.
GLM5_NEXT = (
    Rule("Glm5NextTextDecoderLayer", HyperLayerSwap()),
    Rule("Glm5NextTextHyperConnection", HyperConnectionSwap()),
    Rule("Glm5NextTextRMSNorm", RMSNormSwap()),
    Rule("Glm5NextTextRMSNormGated", GatedRMSNormSwap(), optional=True, proposed=True),
    Rule("Glm5NextTextLinearAttention", KDASwap(), optional=True),
    Rule("Glm5NextTextLinearAttention", ProjectionsSwap(), optional=True, proposed=True),
    Rule("Glm5NextTextForgetGate", ForgetGateSwap(), optional=True, proposed=True),
    Rule("Glm5NextTextModel", DocumentRowsSwap(), optional=True),
    Rule("Glm5NextTextModel", DocumentsSwap(), optional=True),
    Rule("Glm5NextTextMLP", GatedMLPSwap()),
    Rule("Glm5NextTextExperts", ExpertsSwap()),
    Rule("Glm5NextForConditionalGeneration", FusedLossSwap()),
    *step_rules("Glm5NextTextModel", "Glm5NextTextAttention", pads_attention=True),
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
        Rule(f"{prefix}Indexer", RopeSwap(), optional=True),
        Rule(f"{prefix}{head}", FusedLossSwap()),
        *step_rules(f"{prefix}{decoder}", f"{prefix}Attention", pads_attention=True),
    )


register(
    Architecture("deepseek_v4", "mhc", DEEPSEEK_V4),
    Architecture("glm5_next", "mhc", GLM5_NEXT),
    Architecture("hy_v4", "mhc", hy_v4("HYV4", "Model", "ForCausalLM")),
    Architecture("hy_v4_vl", "mhc", hy_v4("HYV4VL", "TextModel", "ForConditionalGeneration")),
)


def apply_kernels_to_mhc(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | None
) -> Patch:
    """`apply_kernels` for one mHC model, or with no model for every one built from now on."""
    return apply_to_family("mhc", model, strict, switches)
