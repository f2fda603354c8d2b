"""Triton ops with autograd, each as a function and as a module. Nothing here imports Transformers."""

from .ops.loss.api import LinearCrossEntropy, linear_cross_entropy
from .ops.norm.layer import LayerNorm, layer_norm
from .ops.norm.rms import AddRMSNorm, RMSNorm, add_rms_norm, rms_norm
from .ops.relu_squared import ReLUSquared, relu_squared
from .ops.rope import RoPE, rope
from .ops.swiglu import SwiGLU, swiglu

__all__ = [
    "AddRMSNorm",
    "LayerNorm",
    "LinearCrossEntropy",
    "RMSNorm",
    "ReLUSquared",
    "RoPE",
    "SwiGLU",
    "add_rms_norm",
    "layer_norm",
    "linear_cross_entropy",
    "relu_squared",
    "rms_norm",
    "rope",
    "swiglu",
]
