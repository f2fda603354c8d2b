"""Groups of linear layers with LoRA adapters, and the MLP that is made of them."""

from functools import partial

import torch
import torch.nn.functional as F

from kernelgraft.kernels.ops.linear.api import gated_mlp, linear_group, relu_squared_mlp
from kernelgraft.kernels.ops.linear.four_bit import CodedScales, FourBit
from kernelgraft.kernels.ops.linear.parts import GatedMLP, Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.ops.swiglu import Activation

from .layers import SWIGLU, plain_swiglu
from .row import row

SCALES = (0.7, 1.0, 1.5)
# More than a block of the kernels, and enough elements to judge a bias by one draw.
INNER = 136


def layers_of(named, dropouts=(0, 0, 0), adapter_dtype=None):
    """An op's inputs are flat, so the layers' tensors are `weight0`, `bias0` and so on."""

    def layer(i):
        a, b = named.get(f"lora_a{i}"), named.get(f"lora_b{i}")
        adapter = None if a is None else LoRA(a, b, SCALES[i], dropouts[i], adapter_dtype)
        weight = named[f"weight{i}"]
        return Linear(
            weight if isinstance(weight, FourBit) else Dense(weight), named.get(f"bias{i}"), adapter
        )

    if any(dropouts):
        # Every version draws the same masks.
        torch.manual_seed(5)
    return [layer(i) for i in range(3) if f"weight{i}" in named]


def our_group(x, options=(), fp8=False, **named):
    return linear_group(x, layers_of(named, *options), fp8)


def our_mlp(x, options=(), fp8=False, **named):
    return gated_mlp(x, GatedMLP(*layers_of(named, *options), Activation()), fp8)


def our_packed_mlp(x, fp8=False, **named):
    both, down = layers_of(named)
    return gated_mlp(x, GatedMLP(both, None, down, Activation("gelu_tanh")), fp8)


def our_relu_squared_mlp(x, fp8=False, **named):
    return relu_squared_mlp(x, *layers_of(named), fp8)


def plain_matrix(weight):
    places = torch.arange(weight.shape.numel(), device=weight.stored.device)
    codes = weight.stored.view(-1).long()[places // 2] // torch.where(places % 2 == 0, 16, 1) % 16
    blocks, coded = places // weight.block, weight.coded
    scales = weight.scales[blocks]
    if coded is not None:
        scales = coded.levels[scales.long()] * coded.scales[blocks // coded.block] + coded.offset
    return (weight.levels[codes] * scales).view(weight.shape).to(weight.dtype)


def plain_layer(layer, x):
    # cuBLAS reads out of bounds at a row stride of 2³⁰.
    x = x.contiguous()
    weight = (
        plain_matrix(layer.weight).to(x.dtype) if isinstance(layer.weight, FourBit) else layer.weight.stored
    )
    y = F.linear(x, weight, layer.bias)
    if layer.adapter is None:
        return y
    a, b, scale, dropout, dtype = layer.adapter
    if dropout:
        kept = F.dropout(torch.ones(x.shape, device=x.device), dropout) != 0
        x = x * kept / (1 - dropout)
    dtype = torch.promote_types(x.dtype, dtype or x.dtype)
    return (y + F.linear(F.linear(x.to(dtype), a.to(dtype)), b.to(dtype)) * scale).to(y.dtype)


def plain_group(x, options=(), **named):
    return [plain_layer(layer, x) for layer in layers_of(named, *options)]


def plain_mlp(x, options=(), **named):
    gate, up, down = layers_of(named, *options)
    return plain_layer(down, plain_swiglu(plain_layer(gate, x), plain_layer(up, x)))


def plain_packed_mlp(x, **named):
    both, down = layers_of(named)
    gate, up = plain_layer(both, x).chunk(2, -1)
    return plain_layer(down, F.gelu(gate, approximate="tanh") * up)


def plain_relu_squared_mlp(x, **named):
    up, down = layers_of(named)
    return plain_layer(down, plain_layer(up, x).relu().square())


def in_four_bits(inputs, draw):
    """The same inputs with random 4-bit weights, of which the first has coded scales."""

    def weight(shape, coded):
        wide, blocks = {"dtype": torch.float32}, -(-shape.numel() // 64)
        codes = draw.integers(256, shape.numel() // 2, 1).byte()
        scales, coding = draw.constant(blocks, scale=shape[1] ** -0.5, **wide), None
        if coded:
            coding = CodedScales(draw.constant(256, **wide), scales[: -(-blocks // 4)], scales[-1].clone(), 4)
            scales = draw.integers(256, blocks).byte()
        return FourBit(codes, shape, draw.constant(16, **wide), scales, 64, coding, draw.dtype)

    return {name: weight(x.shape, name[-1] == "0") if "weight" in name else x for name, x in inputs.items()}


def layer_inputs(shapes, draw, ranks=(8, 0, 3), adapter_dtype=None):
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
    return layer_inputs([(outputs, draw.width) for outputs in (INNER, 24, 24)], draw, **options)


def mlp_inputs(draw, **options):
    return layer_inputs([(INNER, draw.width), (INNER, draw.width), (draw.width, INNER)], draw, **options)


def packed_mlp_inputs(draw):
    return layer_inputs([(2 * INNER, draw.width), (draw.width, INNER)], draw, ranks=(8, 3))


def relu_squared_mlp_inputs(draw):
    return layer_inputs([(INNER, draw.width), (draw.width, INNER)], draw, ranks=(8, 3))


LORA = tuple(f"lora_{name}" for name in ("down", "up", "up_gradient", "input_gradient", "down_gradient"))
linear_row = partial(row, kernels_in_16_bits=LORA, compiles=False, widest=4096)
# PEFT keeps its adapters in float32 beside 16-bit weights.
AS_IN_PEFT = {"ranks": (16, 16, 16), "adapter_dtype": torch.float32}

OPS = [
    linear_row("linear_group", our_group, plain_group, group_inputs, ()),
    linear_row(
        "linear_group-float32-adapters", our_group, plain_group, partial(group_inputs, **AS_IN_PEFT), (),
        main=False,
    ),
    linear_row(
        "linear_group-4-bit", our_group, plain_group, lambda draw: in_four_bits(group_inputs(draw), draw),
        ("dequantise",), main=False,
    ),
    linear_row("swiglu_mlp", our_mlp, plain_mlp, mlp_inputs, SWIGLU, has_reference=False),
    linear_row(
        "geglu_mlp-one-layer", our_packed_mlp, plain_packed_mlp, packed_mlp_inputs, SWIGLU,
        has_reference=False, main=False,
    ),
]  # fmt: skip
