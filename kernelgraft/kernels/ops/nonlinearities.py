"""The functions that an MLP applies. Each is written once for the kernels, with its derivative."""

import functools
import math
from collections.abc import Callable

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.jit import LOG2_E, sigmoid

ROOT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
TANH_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
TANH_CUBE = tl.constexpr(0.044715)
SIGMOID_SLOPE = tl.constexpr(1.702)


@triton.jit
def identity(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x, tl.full(x.shape, 1.0, tl.float32)


@triton.jit
def silu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    s = sigmoid(x)
    return x * s, s * (1.0 + x * (1.0 - s))


@triton.jit
def gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    below = 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    return x * below, below + x * NORMAL_PEAK * tl.exp2(x * x * (-0.5 * LOG2_E))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    square = x * x
    s = sigmoid(x * TANH_SLOPE * (1.0 + square * TANH_CUBE))
    return x * s, s * (1.0 + x * (1.0 - s) * TANH_SLOPE * (1.0 + square * (3.0 * TANH_CUBE)))


@triton.jit
def gelu_sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    s = sigmoid(x * SIGMOID_SLOPE)
    return x * s, s * (1.0 + x * (1.0 - s) * SIGMOID_SLOPE)


IN_TRITON = {
    "identity": identity,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "gelu_sigmoid": gelu_sigmoid,
}
IN_PYTORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * (x * SIGMOID_SLOPE.value).sigmoid(),
}
