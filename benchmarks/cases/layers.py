"""Activations, norms and RoPE. Eager is the formula in the form that Transformers' models give it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft import kernels
from kernelgraft.kernels.ops.forget_gate import forget_gate
from kernelgraft.kernels.ops.swiglu import NO_UP, PAIRS, Activation, activate

from ..case import OpCase, against_size, beside_eager, host_time, liger, peer, random

EPS = 1e-6


def relu_squared(rows: int, width: int) -> OpCase:
    contenders = beside_eager(
        kernels.relu_squared, lambda x: x.relu().square(), {"Liger": liger("relu_squared")}
    )
    return OpCase(
        f"relu_squared {rows}x{width}", lambda: (random(rows, width),), contenders, 10 * rows * width
    )


def swiglu(rows: int, width: int) -> OpCase:
    return OpCase(
        f"swiglu {rows}x{width}",
        lambda: (random(rows, width), random(rows, width)),
        beside_eager(kernels.swiglu, lambda gate, up: F.silu(gate) * up, {"Liger": liger("swiglu")}),
        16 * rows * width,
    )


def geglu(rows: int, width: int, tanh: bool) -> OpCase:
    ours = partial(activate, how=Activation("gelu_tanh" if tanh else "gelu"))
    gelu = partial(F.gelu, approximate="tanh" if tanh else "none")
    return OpCase(
        f"geglu, {'tanh' if tanh else 'exact'} {rows}x{width}",
        lambda: (random(rows, width), random(rows, width)),
        beside_eager(ours, lambda gate, up: gelu(gate) * up, {"Liger": liger("geglu")} if tanh else {}),
        16 * rows * width,
    )


def plain_gelu(rows: int, width: int) -> OpCase:
    contenders = beside_eager(partial(activate, how=Activation("gelu", packing=NO_UP)), F.gelu, {})
    return OpCase(f"gelu {rows}x{width}", lambda: (random(rows, width),), contenders, 10 * rows * width)


def interleaved_swiglu(rows: int, width: int) -> OpCase:
    """gpt-oss's activation."""
    limit, slope = 7.0, 1.702

    def eager(both: Tensor) -> Tensor:
        gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        return gate * (slope * gate).sigmoid() * (up + 1)

    return OpCase(
        f"swiglu, interleaved {rows}x{width}",
        lambda: (random(rows, 2 * width),),
        beside_eager(partial(activate, how=Activation("silu", limit, slope, 1.0, PAIRS)), eager, {}),
        16 * rows * width,
    )


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)


def rms_norm(rows: int, width: int) -> OpCase:
    peers = {
        "Liger": partial(liger("rms_norm"), eps=EPS),
        "FLA": partial(peer("fla.modules.norm.layernorm.rms_norm"), bias=None, eps=EPS),
        "F.rms_norm": lambda x, weight: F.rms_norm(x, (width,), weight, EPS),
    }
    return OpCase(
        f"rms_norm {rows}x{width}",
        lambda: (random(rows, width), random(width)),
        beside_eager(partial(kernels.rms_norm, eps=EPS), eager_rms_norm, peers),
        10 * rows * width,
    )


def add_rms_norm(rows: int, width: int) -> OpCase:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return eager_rms_norm(summed, weight), summed

    fla = peer("fla.modules.norm.layernorm.rms_norm")
    peers = {
        "Liger": partial(liger("fused_add_rms_norm"), eps=EPS),
        "FLA": lambda x, residual, weight: fla(x, weight, None, residual=residual, eps=EPS, prenorm=True),
    }
    return OpCase(
        f"add_rms_norm {rows}x{width}",
        lambda: (random(rows, width), random(rows, width), random(width)),
        beside_eager(partial(kernels.add_rms_norm, eps=EPS), eager, peers),
        16 * rows * width,
    )


def mamba2_norm(rows: int, width: int, groups: int) -> OpCase:
    def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        gated = (x.float() * F.silu(gate.float())).unflatten(1, (groups, -1))
        return weight * (gated * (gated.pow(2).mean(-1, keepdim=True) + EPS).rsqrt()).flatten(1).to(x.dtype)

    ours = partial(kernels.gated_rms_norm, eps=EPS, gate_first=True, groups=groups)
    return OpCase(
        f"gated_rms_norm, gate first, {groups} groups {rows}x{width}",
        lambda: (random(rows, width), random(rows, width), random(width)),
        beside_eager(ours, eager, {}),
        16 * rows * width,
    )


def sigmoid_gated_norm(rows: int, width: int) -> OpCase:
    def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return (eager_rms_norm(x.float(), weight.float()) * gate.float().sigmoid()).to(x.dtype)

    return OpCase(
        f"gated_rms_norm, sigmoid {rows}x{width}",
        lambda: (random(rows, width), random(rows, width), random(width)),
        beside_eager(partial(kernels.gated_rms_norm, eps=EPS, activation="sigmoid"), eager, {}),
        16 * rows * width,
    )


def kda_forget_gate(rows: int, width: int) -> OpCase:
    lowest = -5.0

    def eager(x: Tensor, bias: Tensor, rate: Tensor) -> Tensor:
        return lowest * (rate.float() * (x.float() + bias.float())).sigmoid()

    return OpCase(
        f"forget_gate {rows}x{width}",
        lambda: (random(rows, width), random(width), random(width)),
        beside_eager(partial(forget_gate, lowest=lowest), eager, {}),
        14 * rows * width,
    )


def layer_norm(rows: int, width: int) -> OpCase:
    ligers, fla = liger("layer_norm"), peer("fla.modules.norm.layernorm.layer_norm")
    peers = {
        "Liger": lambda x, weight, bias: ligers(x, weight + 1, bias, EPS),
        "FLA": lambda x, weight, bias: fla(x, weight + 1, bias, eps=EPS),
    }
    return OpCase(
        f"layer_norm {rows}x{width}",
        lambda: (random(rows, width), random(width), random(width)),
        beside_eager(
            partial(kernels.layer_norm, eps=EPS, zero_centered=True),
            lambda x, weight, bias: F.layer_norm(x, (width,), weight + 1, bias, EPS),
            peers,
        ),
        10 * rows * width,
    )


def rope(batch: int, tokens: int, q_heads: int, k_heads: int, size: int) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        q, k = (random(batch, tokens, n, size, grad=False).transpose(1, 2) for n in (q_heads, k_heads))
        angles = random(1, tokens, size // 2, grad=False).repeat(1, 1, 2)
        return q.requires_grad_(), k.requires_grad_(), angles.cos(), angles.sin()

    from_upstream = peer("transformers.models.llama.modeling_llama.apply_rotary_pos_emb")

    def eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        def swapped(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat((-second, first), -1)

        return [x * cos[:, None] + swapped(x) * sin[:, None] for x in (q, k)]

    contenders = beside_eager(kernels.rope, eager, {"Liger": liger("rope")}) | {"eager": from_upstream}
    name = f"rope {batch}x{tokens}x({q_heads}+{k_heads})x{size}"
    return OpCase(name, inputs, contenders, 8 * batch * tokens * (q_heads + k_heads) * size)


CASES = [
    *against_size("relu_squared", lambda rows: relu_squared(rows, 4096), 1024, 4096, 16384),
    *against_size("swiglu", lambda rows: swiglu(rows, 14336), 512, 2048, 8192),
    geglu(8192, 6912, tanh=True),
    geglu(8192, 6912, tanh=False),
    plain_gelu(8192, 8192),
    interleaved_swiglu(16384, 2880),
    rms_norm(8192, 2048),
    *against_size("rms_norm", lambda rows: rms_norm(rows, 4096), 1024, 4096, 16384),
    *against_size("add_rms_norm", lambda rows: add_rms_norm(rows, 4096), 1024, 4096, 16384),
    mamba2_norm(8192, 4096, 8),
    sigmoid_gated_norm(262144, 128),
    kda_forget_gate(4096, 8192),
    *against_size("layer_norm", lambda rows: layer_norm(rows, 3072), 1024, 4096, 16384),
    *against_size("rope", lambda tokens: rope(4, tokens // 4, 32, 8, 128), 1024, 4096, 16384),
    *map(host_time, (relu_squared(8, 4096), swiglu(8, 14336), rms_norm(8, 4096), rope(4, 2, 32, 8, 128))),
]
