"""Linear layers: with LoRA adapters, over 4-bit weights, in fp8, and with ReLU² in the epilogue."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft import kernels
from kernelgraft.kernels.ops.linear.api import gated_mlp, linear_group, relu_squared_mlp
from kernelgraft.kernels.ops.linear.parts import GatedMLP, Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.ops.swiglu import Activation
from kernelgraft.swaps.linear.four_bit import weight_of

from ..case import OURS, OpCase, against_size, beside_eager, peer, random

RANK, SCALE = 16, 0.5
# The groups of one of llama-8b's layers: the width of their input, and those of their outputs.
LAYER = (4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))

Groups = tuple[tuple[int, tuple[int, ...]], ...]


def lora(name: str, tokens: int, groups: Groups, dropout: float = 0.0) -> OpCase:
    """Frozen bf16 weights and float32 adapters, as autocast runs them."""

    def layer(width: int, outputs: int) -> tuple[Tensor, ...]:
        a, b = (random(*shape, scale=0.02, dtype=torch.float32) for shape in ((RANK, width), (outputs, RANK)))
        return random(outputs, width, scale=0.02, grad=False), a, b

    def inputs() -> tuple[Any, ...]:
        return tuple((random(tokens, width), [layer(width, n) for n in heights]) for width, heights in groups)

    def ours(*given: Any) -> list[Any]:
        return [
            linear_group(
                x, [Linear(Dense(weight), None, LoRA(a, b, SCALE, dropout)) for weight, a, b in layers]
            )
            for x, layers in given
        ]

    def eager(*given: Any) -> list[Tensor]:
        with torch.autocast(given[0][0].device.type, torch.bfloat16):
            return [
                F.linear(x, weight) + F.linear(F.linear(F.dropout(x.float(), dropout), a), b) * SCALE
                for x, layers in given
                for weight, a, b in layers
            ]

    flops = 4 * tokens * sum(width * sum(heights) for width, heights in groups)
    return OpCase(name, inputs, beside_eager(ours, eager, {}), flops=flops)


def one_lora(tokens: int) -> OpCase:
    return lora(f"lora {tokens}x2048x8192", tokens, ((2048, (8192,)),))


def dequantise(outputs: int, width: int) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        return (
            peer("bitsandbytes.nn.Params4bit")(random(outputs, width, grad=False), quant_type="nf4").cuda(),
        )

    theirs = peer("bitsandbytes.functional.dequantize_4bit")
    contenders = {
        OURS: lambda weight: weight_of(weight).matrix(None),
        "bitsandbytes": lambda weight: theirs(weight.data, weight.quant_state),
    }
    return OpCase(f"dequantise {outputs}x{width}", inputs, contenders, outputs * width * 5 // 2)


def fp8_mlp(tokens: int, width: int, inner: int, frozen: bool) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        shapes = (inner, width), (inner, width), (width, inner)
        return random(tokens, width), *(random(*shape, scale=0.02, grad=not frozen) for shape in shapes)

    def ours(fp8: bool, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up, down = (Linear(Dense(weight)) for weight in weights)
        return gated_mlp(x, GatedMLP(gate, up, down, Activation()), fp8)

    name = f"fp8 mlp {tokens}x{width}x{inner}{' frozen' * frozen}"
    contenders = {OURS: functools.partial(ours, True), "in bf16": functools.partial(ours, False)}
    # At twice bf16's rate.
    return OpCase(name, inputs, contenders, flops=(2 if frozen else 3) * 3 * tokens * width * inner)


def relu_squared_in_matmul(tokens: int, width: int, inner: int) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        return random(tokens, width), random(inner, width, scale=0.02), random(width, inner, scale=0.02)

    contenders = beside_eager(
        lambda x, up, down: relu_squared_mlp(x, Linear(Dense(up)), Linear(Dense(down))),
        lambda x, up, down: F.linear(F.linear(x, up).relu().square(), down),
        {"cuBLAS and our kernel": lambda x, up, down: F.linear(kernels.relu_squared(F.linear(x, up)), down)},
    )
    return OpCase(
        f"relu_squared mlp {tokens}x{width}x{inner}", inputs, contenders, flops=12 * tokens * width * inner
    )


CASES = [
    *against_size("LoRA layer", one_lora, 512, 2048, 8192),
    *(lora(f"lora, a layer of llama-8b, {tokens} tokens", tokens, LAYER) for tokens in (512, 3072)),
    lora("lora with dropout, a layer of llama-8b, 3072 tokens", 3072, LAYER, 0.05),
    dequantise(14336, 4096),
    *(fp8_mlp(tokens, 4096, 14336, frozen) for tokens, frozen in ((8192, False), (3072, True), (1024, True))),
    fp8_mlp(8192, 2048, 8192, False),
    relu_squared_in_matmul(8192, 3072, 9216),
]
