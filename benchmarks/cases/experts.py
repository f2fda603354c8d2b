"""Whole blocks of experts: the sort, both layers, the activation and the weighted sum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft import kernels
from kernelgraft.kernels.ops.experts.api import gated_experts, ungated_experts
from kernelgraft.kernels.ops.linear.parts import GatedMLP, Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.ops.swiglu import Activation

from ..case import OURS, OpCase, random
from ..models import NEMOTRON_H

RANK, SCALE = 16, 0.5
FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16}

# A weight, and then any A and B.
Layer = tuple[Tensor, ...]


class Shape(NamedTuple):
    name: str
    experts: int
    choices: int
    width: int
    inner: int
    gated: bool


QWEN = Shape("qwen3-moe", 128, 8, 2048, 768, gated=True)
_SIZES = "n_routed_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
NEMOTRON = Shape("nemotron-h", *(NEMOTRON_H[size] for size in _SIZES), gated=False)


def ours(gated: bool, x: Tensor, chosen: Tensor, weights: Tensor, *layers: Layer) -> Tensor:
    up, down = (Linear(Dense(weight), None, LoRA(*ab, SCALE) if ab else None) for weight, *ab in layers)
    if gated:
        return gated_experts(x, chosen, weights, GatedMLP(up, None, down, Activation()))
    return ungated_experts(x, chosen, weights, up, kernels.relu_squared, down)


def grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """One kernel for bf16 on Hopper, and otherwise a loop inside PyTorch."""
    return F.grouped_mm(rows, matrices.mT, offs=ends)


def looped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    return torch.cat(list(map(F.linear, rows.split(sizes), matrices.unbind())))


def around(
    product: Callable[..., Tensor], gated: bool, x: Tensor, chosen: Tensor, weights: Tensor, *layers: Layer
) -> Tensor:
    """Our gather, activation and sum around PyTorch's products. An adapter is added to its weight."""

    def merged(weight: Tensor, *ab: Tensor) -> Tensor:
        return weight.baddbmm(ab[1].to(x.dtype), ab[0].to(x.dtype), alpha=SCALE) if ab else weight

    up, down = (merged(*layer) for layer in layers)
    slots, ends = kernels.sort_by_expert(chosen, len(up))
    rows = product(kernels.gather_by_expert(x, slots), up, ends)
    rows = product((kernels.swiglu if gated else kernels.relu_squared)(rows), down, ends)
    return kernels.sum_from_experts(rows, slots, weights)


def experts(shape: Shape, tokens: int, number_format: str, lora: bool) -> OpCase:
    """With LoRA, the weights are frozen and the adapters are in float32."""
    dtype = FORMATS[number_format]
    sizes = ((1 + shape.gated) * shape.inner, shape.width), (shape.width, shape.inner)

    def layer(outputs: int, width: int) -> Layer:
        weight = random(shape.experts, outputs, width, scale=0.02, dtype=dtype, grad=not lora)
        factors = ((RANK, width), (outputs, RANK)) if lora else ()
        return weight, *(random(shape.experts, *size, scale=0.02, dtype=torch.float32) for size in factors)

    def inputs() -> tuple[Any, ...]:
        x, weights = random(tokens, shape.width, dtype=dtype), random(tokens, shape.choices, dtype=dtype)
        chosen = torch.rand(tokens, shape.experts, device=x.device).topk(shape.choices).indices
        return x, chosen, weights, *(layer(*size) for size in sizes)

    contenders = {
        OURS: partial(ours, shape.gated),
        "grouped_mm": partial(around, grouped, shape.gated),
        "a loop": partial(around, looped, shape.gated),
    }
    flops = (4 if lora else 6) * tokens * shape.choices * sum(outputs * width for outputs, width in sizes)
    name = f"experts {shape.name} {tokens} {number_format}{' lora' * lora}"
    return OpCase(name, inputs, contenders, flops=flops)


def by_the_clock(case: OpCase) -> OpCase:
    """The GPU's time leaves out a loop's waits."""
    return replace(case, name=f"wall time, {case.name}", by_wall_time=True)


CASES = [
    experts(shape, tokens, number_format, lora)
    for shape, tokens in ((QWEN, 8192), (QWEN, 512), (NEMOTRON, 8192))
    for number_format in FORMATS
    for lora in (False, True)
]
CASES += [by_the_clock(case) for case in CASES if QWEN.name in case.name and "lora" not in case.name]
