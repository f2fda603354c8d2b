"""Groups of linear layers with LoRA adapters, and the MLP that is made of them."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kernelgraft.kernels.ops.linear.group import linear_group
from kernelgraft.kernels.ops.linear.mlp import swiglu_mlp
from kernelgraft.kernels.ops.linear.passes import Linear

from .layers import SWIGLU, plain_swiglu
from .row import row

SCALE = 0.7
# More than a block of the kernels, and enough elements to judge a bias by one draw.
INNER = 136


class Layer(NamedTuple):
    """One layer's tensors. An op's inputs are flat, so there they are `weight0`, `bias0` and so on."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    lora_a: torch.Tensor | None
    lora_b: torch.Tensor | None


def layers_of(named):
    return [Layer(*(named.get(f"{field}{i}") for field in Layer._fields)) for i in range(3)]


def our_group(x, **named):
    return linear_group(x, [Linear(*layer) for layer in layers_of(named)], SCALE)


def our_mlp(x, **named):
    return swiglu_mlp(x, [Linear(*layer) for layer in layers_of(named)], SCALE, None)


def plain_layer(layer, x):
    y = F.linear(x, layer.weight, layer.bias)
    if layer.lora_a is None:
        return y
    return y + F.linear(F.linear(x, layer.lora_a.to(x.dtype)), layer.lora_b.to(x.dtype)) * SCALE


def plain_group(x, **named):
    return [plain_layer(layer, x) for layer in layers_of(named)]


def plain_mlp(x, **named):
    gate, up, down = layers_of(named)
    return plain_layer(down, plain_swiglu(plain_layer(gate, x), plain_layer(up, x)))


def layer_inputs(draw, shapes, ranks=(8, 0, 3), adapter_dtype=None):
    """`shapes` are the weights'. A rank of zero is no adapter, and the last layer has no bias."""
    inputs = {"x": draw.rows(shapes[0][1])}
    for i, ((outputs, width), rank) in enumerate(zip(shapes, ranks, strict=True)):
        inputs[f"weight{i}"] = draw.leaf(outputs, width, scale=width**-0.5)
        if i < 2:
            inputs[f"bias{i}"] = draw.leaf(outputs)
        if rank:
            inputs[f"lora_a{i}"] = draw.leaf(rank, width, scale=width**-0.5, dtype=adapter_dtype)
            inputs[f"lora_b{i}"] = draw.leaf(outputs, rank, scale=0.3, dtype=adapter_dtype)
    return inputs


def group_inputs(draw, **options):
    return layer_inputs(draw, [(outputs, draw.width) for outputs in (INNER, 24, 24)], **options)


def mlp_inputs(draw, **options):
    return layer_inputs(draw, [(INNER, draw.width), (INNER, draw.width), (draw.width, INNER)], **options)


LORA = ("lora_forward", "lora_input_gradient", "lora_parameter_gradient")
linear_row = partial(row, kernels_in_16_bits=LORA, compiles=False, widest=4096)
# PEFT keeps its adapters in float32 beside 16-bit weights.
AS_IN_PEFT = {"ranks": (16, 16, 16), "adapter_dtype": torch.float32}

OPS = [
    linear_row("linear_group", our_group, plain_group, group_inputs, ()),
    linear_row(
        "linear_group-float32-adapters", our_group, plain_group, partial(group_inputs, **AS_IN_PEFT), (),
        main=False,
    ),
    linear_row("swiglu_mlp", our_mlp, plain_mlp, mlp_inputs, SWIGLU, has_reference=False),
]  # fmt: skip
