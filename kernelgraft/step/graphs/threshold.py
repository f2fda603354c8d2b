"""Up to how many tokens the host, and not the GPU, is the limit of a layer."""

import math
from typing import Any

import torch
from torch import nn

from ...graft.classes import has_swap
from ...graft.libraries import bitsandbytes, peft, transformers
from ...kernels.runtime import device as hardware
from ...swaps.attention.documents import PaddedAttentionSwap
from ...swaps.linear.fp8 import names_in_fp8
from ..modules import layers_of
from ..state import History

# Tokens times a layer's active weights, up to which a replay pays on an H100 (`benchmarks.break_even`).
# By whether the layer has adapters, which cost the host much and the GPU little, and is checkpointed.
BREAK_EVEN = {(False, False): 3.6e11, (False, True): 7e11, (True, False): 4.8e11, (True, True): 1e12}
# Beyond this, even a thin layer keeps the GPU busy with its activations.
MOST_TOKENS = 16384
# Float32 matmuls take about this many times as long.
FLOAT32_COST = 8
# In fp8 a layer takes the GPU less time, and the host more.
FP8_GAIN = 2
# Attention that picks or compresses its keys runs many small ops, and so costs the host far more.
OWN_ATTENTION_COST = 3
# A job that runs in tiles costs the host about this many times as much.
TILES_COST = 2


def _active_weights(layer: nn.Module, config: Any) -> float:
    """Those that one token meets. A weight with three dimensions holds a matrix for each expert."""
    chosen = getattr(config, "num_experts_per_tok", None)
    return sum(
        math.prod(shape) * (chosen / shape[0] if chosen and len(shape) == 3 and "experts" in name else 1)
        for name, shape in bitsandbytes.shapes_in(layer).items()
    )


def threshold(decoder: Any) -> int:
    """For 16-bit matmuls."""
    layers = nn.ModuleList(layers_of(decoder))
    weights = sum(_active_weights(layer, decoder.config) for layer in layers) / len(layers)
    adapted = any(map(peft.is_lora, layers.modules()))
    checkpointed = any(vars(layer).get(transformers.CHECKPOINTS) for layer in layers)
    device = next(layers.parameters()).device
    speed = hardware.matmul_speed(device)
    if hardware.has_fp8_matmul(device) and any(map(names_in_fp8, layers.modules())):
        speed *= FP8_GAIN
    if has_swap(layers, PaddedAttentionSwap):
        speed *= OWN_ATTENTION_COST
    return min(MOST_TOKENS, int(BREAK_EVEN[adapted, checkpointed] * speed / weights))


def with_tiles(tokens: int, history: History) -> int:
    return min(MOST_TOKENS, tokens * TILES_COST) if history.tiled else tokens


def in_dtype(tokens: int, dtype: torch.dtype) -> int:
    return tokens if dtype.itemsize == 2 else tokens // FLOAT32_COST
