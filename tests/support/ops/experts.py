"""A mixture of experts, and its glue alone."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

from kernelgraft import kernels
from kernelgraft.kernels.ops.experts.api import gated_experts, ungated_experts
from kernelgraft.kernels.ops.linear.four_bit import CodedScales, FourBit
from kernelgraft.kernels.ops.linear.parts import GatedMLP, Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense
from kernelgraft.kernels.ops.swiglu import PAIRS, Activation

from .row import row, wide

EXPERTS, CHOICES = 5, 3


def choices_for(draw):
    """Some are −1 or `EXPERTS`, which stand for no expert."""
    return draw.integers(EXPERTS + 2, draw.batch * draw.tokens, CHOICES) - 1


def plain_order(choices):
    real = (choices >= 0) & (choices < EXPERTS)
    return torch.where(real, choices, EXPERTS).flatten().argsort(stable=True), real


def plain_gather(x, choices):
    order, real = plain_order(choices)
    return (wide(x)[order // CHOICES] * real.flatten()[order, None]).to(x.dtype)


def plain_sum(rows, choices, weights):
    order, real = plain_order(choices)
    by_token = wide(rows)[order.argsort()].unflatten(0, choices.shape)
    return (by_token * (weights * real)[..., None]).sum(1).to(rows.dtype)


def our_gather(x, choices):
    return kernels.gather_by_expert(x, kernels.sort_by_expert(choices, EXPERTS)[0])


def our_sum(rows, choices, weights):
    return kernels.sum_from_experts(rows, kernels.sort_by_expert(choices, EXPERTS)[0], weights)


def gather_inputs(draw):
    choices = choices_for(draw)
    choices[:1] = torch.arange(CHOICES)
    return {"x": draw.leaf(len(choices), draw.width), "choices": choices}


def sum_inputs(draw):
    choices = choices_for(draw)
    return {
        "rows": draw.leaf(choices.numel(), draw.width),
        "choices": choices,
        "weights": draw.leaf(*choices.shape),
    }


SCALES = {"up": 0.7, "down": 1.5}


def layer_of(named, name):
    a, b = named.get(f"{name}_a"), named.get(f"{name}_b")
    weight = named[name] if isinstance(named[name], FourBit) else Dense(named[name])
    return Linear(weight, named.get(f"{name}_bias"), None if a is None else LoRA(a, b, SCALES[name]))


def our_experts(x, choices, weights, how=Activation(), **named):  # noqa: B008
    return gated_experts(
        x, choices, weights, GatedMLP(layer_of(named, "up"), None, layer_of(named, "down"), how)
    )


def our_ungated_experts(x, choices, weights, **named):
    up, down = layer_of(named, "up"), layer_of(named, "down")
    return ungated_experts(x, choices, weights, up, kernels.relu_squared, down)


def plain_swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def in_pairs(limit=None):
    """Our experts and the plain ones, with gpt-oss's activation."""

    def activation(both):
        gate, up = both[:, ::2], both[:, 1::2]
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(1.7 * gate) * (up + 1)

    how = Activation(limit=limit, slope=1.7, shift=1.0, packing=PAIRS)
    return partial(our_experts, how=how), partial(plain_experts, activation=activation)


def plain_matrices(weight):
    scales = weight.scales
    if weight.coded:
        levels, outer, offset, block = weight.coded
        scales = levels[scales.long()] * outer.repeat_interleave(block)[: len(scales)] + offset
    codes = torch.cat((weight.stored // 16, weight.stored % 16), 1).view(len(scales), -1)
    values = (weight.levels[codes.long()] * scales[:, None]).to(weight.dtype)
    return values.view(weight.mT.shape).mT if weight.transposed else values.view(weight.shape)


def plain_experts(x, choices, weights, activation=plain_swiglu, **named):
    """Each expert in turn, on the tokens that chose it."""
    named = {name: plain_matrices(x) if isinstance(x, FourBit) else x for name, x in named.items()}

    def project(rows, name, expert):
        own = {key: value[expert].to(rows.dtype) for key, value in named.items() if key.startswith(name)}
        y = F.linear(rows, own[name], own.get(f"{name}_bias"))
        if f"{name}_a" in own:
            y = y + F.linear(F.linear(rows, own[f"{name}_a"]), own[f"{name}_b"]) * SCALES[name]
        return y

    y = wide(x.new_zeros(len(x), named["down"].shape[1]))
    for expert in range(len(named["up"])):
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        rows = project(activation(project(x[tokens], "up", expert)), "down", expert)
        y = y.index_add(0, tokens, (rows * weights[tokens, places, None]).to(y.dtype))
    return y.to(x.dtype)


def experts_inputs(
    draw, experts=3, inner=72, halves=2, ranks=(0, 0), bias=False, transposed=False, adapter_dtype=None
):
    """Nobody chooses the second expert, and some choose none."""
    choices = draw.integers(experts + 2, draw.batch * draw.tokens, CHOICES) - 1
    choices[choices == 1] = 2
    choices[:1] = torch.tensor([0, 2, 2])
    inputs = {
        "x": draw.leaf(len(choices), draw.width),
        "choices": choices,
        "weights": draw.leaf(*choices.shape),
    }

    def matrices(outputs, width, **options):
        shape = (width, outputs) if transposed else (outputs, width)
        stored = draw.constant(experts, *shape, scale=width**-0.5, **options)
        return (stored.mT if transposed else stored).requires_grad_()

    shapes = {"up": (halves * inner, draw.width), "down": (draw.width, inner)}
    for (name, (outputs, width)), rank in zip(shapes.items(), ranks, strict=True):
        inputs[name] = matrices(outputs, width)
        if bias:
            inputs[f"{name}_bias"] = draw.leaf(experts, outputs)
        if rank:
            inputs[f"{name}_a"] = matrices(rank, width, dtype=adapter_dtype)
            inputs[f"{name}_b"] = matrices(outputs, rank, dtype=adapter_dtype)
    return inputs


def four_bit_inputs(draw, inner=64, transposed=False, block=64, **options):
    """The width is rounded up to whole blocks. The first layer's scales are coded, across its experts."""
    draw = copy.copy(draw)
    draw.width += -draw.width % block
    inputs, wide = (
        experts_inputs(draw, inner=inner, transposed=transposed, **options),
        {"dtype": torch.float32},
    )
    for name in SCALES:
        shape = (inputs[name].mT if transposed else inputs[name]).shape
        blocks, coded = shape.numel() // block, None
        scales = draw.constant(blocks, scale=inputs[name].shape[2] ** -0.5, **wide)
        if name == "up":
            coded = CodedScales(draw.constant(256, **wide), scales[: blocks // 7 + 1], scales[-1].clone(), 7)
            scales = draw.integers(256, blocks).byte()
        codes, levels = draw.integers(256, shape.numel() // 2, 1).byte(), draw.constant(16, **wide).tanh()
        weight = FourBit(codes, shape, levels, scales, block, coded, draw.dtype)
        inputs[name] = weight.mT if transposed else weight
    return inputs


GROUPED = ("experts_matmul", "experts_collect", "experts_activation_backward", "experts_gradient")
experts_row = partial(row, launched=GROUPED, widest=4096, slow_in_float32=True)
GLUE = ("experts_spread", "experts_collect")

OTHER_FORMS = [
    experts_row(
        "experts-float32-adapters", our_experts, plain_experts,
        partial(experts_inputs, ranks=(16, 3), adapter_dtype=torch.float32), main=False,
    ),
    experts_row(
        "experts-biased-pairs", *in_pairs(),
        partial(experts_inputs, ranks=(0, 4), bias=True, transposed=True), main=False,
    ),
    experts_row(
        "experts-ungated", our_ungated_experts,
        partial(plain_experts, activation=lambda x: x.relu().square()),
        partial(experts_inputs, halves=1), main=False,
    ),
    experts_row(
        "experts-4-bit", our_experts, plain_experts, partial(four_bit_inputs, ranks=(4, 0)),
        launched=(*GROUPED, "dequantise"), main=False,
    ),
]  # fmt: skip
OPS = [
    row("gather_by_expert", our_gather, plain_gather, gather_inputs, GLUE, widths=(20000,)),
    row("sum_from_experts", our_sum, plain_sum, sum_inputs, GLUE, widths=(20000,)),
    experts_row("experts", our_experts, plain_experts, partial(experts_inputs, ranks=(8, 0))),
    *OTHER_FORMS,
]
