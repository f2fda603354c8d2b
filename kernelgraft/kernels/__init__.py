"""Triton ops with autograd, each as a function and as a module. Nothing here imports Transformers."""

from .ops.experts import GatherByExpert, SumFromExperts, gather_by_expert, sort_by_expert, sum_from_experts
from .ops.loss.api import LinearCrossEntropy, linear_cross_entropy
from .ops.mhc.functions import (
    collapse_streams,
    expand_streams,
    mhc_coefficients,
    mhc_post_residual,
    mhc_pre_aggregate,
    mhc_site,
)
from .ops.mhc.modules import MHCCoefficients, MHCPostResidual, MHCPreAggregate, MHCSite
from .ops.norm.layer import LayerNorm, layer_norm
from .ops.norm.rms import AddRMSNorm, RMSNorm, add_rms_norm, rms_norm
from .ops.relu_squared import ReLUSquared, relu_squared
from .ops.rope import RoPE, rope
from .ops.swiglu import SwiGLU, swiglu

__all__ = [
    "AddRMSNorm",
    "GatherByExpert",
    "LayerNorm",
    "LinearCrossEntropy",
    "MHCCoefficients",
    "MHCPostResidual",
    "MHCPreAggregate",
    "MHCSite",
    "RMSNorm",
    "ReLUSquared",
    "RoPE",
    "SumFromExperts",
    "SwiGLU",
    "add_rms_norm",
    "collapse_streams",
    "expand_streams",
    "gather_by_expert",
    "layer_norm",
    "linear_cross_entropy",
    "mhc_coefficients",
    "mhc_post_residual",
    "mhc_pre_aggregate",
    "mhc_site",
    "relu_squared",
    "rms_norm",
    "rope",
    "sort_by_expert",
    "sum_from_experts",
    "swiglu",
]
