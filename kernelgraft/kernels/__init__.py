"""Triton ops with autograd, each as a function and as a module. Nothing here imports Transformers."""

from .ops.conv.api import CausalConv1d, causal_conv1d
from .ops.delta_rule.api import GatedDeltaRule, gated_delta_rule
from .ops.experts import GatherByExpert, SumFromExperts, gather_by_expert, sort_by_expert, sum_from_experts
from .ops.loss.api import LinearCrossEntropy, linear_cross_entropy
from .ops.mamba2.api import Mamba2Scan, mamba2_scan
from .ops.mhc.api import (
    collapse_streams,
    expand_streams,
    mhc_coefficients,
    mhc_post_residual,
    mhc_pre_aggregate,
    mhc_site,
)
from .ops.mhc.modules import MHCCoefficients, MHCPostResidual, MHCPreAggregate, MHCSite
from .ops.norm.l2 import L2Norm, l2_norm
from .ops.norm.layer import LayerNorm, layer_norm
from .ops.norm.rms import AddRMSNorm, GatedRMSNorm, RMSNorm, add_rms_norm, gated_rms_norm, rms_norm
from .ops.relu_squared import ReLUSquared, relu_squared
from .ops.rope import RoPE, rope
from .ops.sigmoid_gate import SigmoidGate, sigmoid_gate
from .ops.swiglu import SwiGLU, swiglu

__all__ = [
    "AddRMSNorm",
    "CausalConv1d",
    "GatedDeltaRule",
    "GatedRMSNorm",
    "GatherByExpert",
    "L2Norm",
    "LayerNorm",
    "LinearCrossEntropy",
    "MHCCoefficients",
    "MHCPostResidual",
    "MHCPreAggregate",
    "MHCSite",
    "Mamba2Scan",
    "RMSNorm",
    "ReLUSquared",
    "RoPE",
    "SigmoidGate",
    "SumFromExperts",
    "SwiGLU",
    "add_rms_norm",
    "causal_conv1d",
    "collapse_streams",
    "expand_streams",
    "gated_delta_rule",
    "gated_rms_norm",
    "gather_by_expert",
    "l2_norm",
    "layer_norm",
    "linear_cross_entropy",
    "mamba2_scan",
    "mhc_coefficients",
    "mhc_post_residual",
    "mhc_pre_aggregate",
    "mhc_site",
    "relu_squared",
    "rms_norm",
    "rope",
    "sigmoid_gate",
    "sort_by_expert",
    "sum_from_experts",
    "swiglu",
]
