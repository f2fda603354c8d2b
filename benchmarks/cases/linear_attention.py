"""The parts of the layers that mix tokens through a state."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft import kernels
from kernelgraft.graft.rebind import plain_function

from ..case import OURS, OpCase, against_size, beside_eager, peer, random
from .layers import EPS, eager_rms_norm


def l2_norm(rows: int, width: int) -> OpCase:
    def eager(x: Tensor) -> Tensor:
        return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()

    contenders = beside_eager(kernels.l2_norm, eager, {"FLA": peer("fla.modules.norm.l2norm.l2norm")})
    return OpCase(f"l2_norm {rows}x{width}", lambda: (random(rows, width),), contenders, 10 * rows * width)


def gated_rms_norm(rows: int, width: int) -> OpCase:
    def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return (eager_rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype)

    fla = partial(peer("fla.modules.norm.fused_norm_gate.rms_norm_gated"), bias=None, eps=EPS)
    return OpCase(
        f"gated_rms_norm {rows}x{width}",
        lambda: (random(rows, width), random(rows, width), random(width)),
        beside_eager(partial(kernels.gated_rms_norm, eps=EPS), eager, {"FLA": fla}),
        16 * rows * width,
    )


def sigmoid_gate(rows: int, width: int) -> OpCase:
    return OpCase(
        f"sigmoid_gate {rows}x{width}",
        lambda: (random(rows, width), random(rows, width)),
        beside_eager(kernels.sigmoid_gate, lambda x, gate: x * gate.sigmoid(), {}),
        16 * rows * width,
    )


def conv(batch: int, tokens: int, channels: int) -> OpCase:
    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x.mT, weight[:, None], padding=3, groups=channels)[..., :tokens]).mT

    fla = partial(peer("fla.modules.causal_conv1d.causal_conv1d"), activation="silu")
    return OpCase(
        f"causal_conv1d {batch}x{tokens}x{channels}",
        lambda: (random(batch, tokens, channels), random(channels, 4)),
        beside_eager(kernels.causal_conv1d, eager, {"FLA": fla}),
        10 * batch * tokens * channels,
    )


def _despite_its_refusal(path: str) -> Callable[..., Any]:
    """FLA refuses this backward pass on Hopper with Triton 3.4 to 3.7.0, as wrong. We only time it."""

    def call(*tensors: Tensor, **options: Any) -> Tensor:
        vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
        return peer(path)(*tensors, **options)[0]

    return call


def delta_rule(batch: int, tokens: int, heads: int = 32, size: int = 128, kda: bool = False) -> OpCase:
    def inputs() -> tuple[Tensor, ...]:
        g = F.logsigmoid(random(batch, tokens, heads, *[size] * kda, dtype=torch.float32, grad=False) + 3)
        beta = random(batch, tokens, heads, grad=False).sigmoid()
        return *(random(batch, tokens, heads, size) for _ in "qkv"), g.requires_grad_(), beta.requires_grad_()

    def eager(*tensors: Tensor) -> Any:
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

        return plain_function(torch_chunk_gated_delta_rule)(*tensors, use_qk_l2norm_in_kernel=True)[0]

    contenders = {OURS: lambda *tensors: kernels.gated_delta_rule(*tensors)[0]}
    if kda:
        # Transformers' code would need over 100 GB.
        chunk_kda = partial(peer("fla.ops.kda.chunk_kda"), use_qk_l2norm_in_kernel=True)
        contenders["FLA"] = lambda *tensors: chunk_kda(*tensors)[0]
    else:
        contenders["eager"] = eager
        fla = _despite_its_refusal("fla.ops.gated_delta_rule.chunk_gated_delta_rule")
        contenders["FLA"] = partial(fla, use_qk_l2norm_in_kernel=True)
    name = f"{'KDA' if kda else 'gated_delta_rule'} {batch}x{tokens}x{heads}x{size}"
    return OpCase(name, inputs, contenders, (22 + 12 * kda) * batch * tokens * heads * size)


def mamba2(
    batch: int, tokens: int, heads: int = 64, size: int = 64, groups: int = 8, state: int = 128
) -> OpCase:
    """FLA has no groups, steps or skip term. It gets B and C for each head, and the decays ready made."""

    def inputs() -> tuple[Any, ...]:
        x, dt = random(batch, tokens, heads, size), random(batch, tokens, heads)
        b, c = (random(batch, tokens, groups, state, scale=0.1) for _ in "bc")
        a, skip, bias = (random(heads, dtype=torch.float32, grad=False) for _ in range(3))
        return x, dt, (-a.exp() / 8).requires_grad_(), b, c, skip.requires_grad_(), bias.requires_grad_()

    def for_fla() -> tuple[Any, ...]:
        g = F.logsigmoid(random(batch, tokens, heads, dtype=torch.float32, grad=False) + 3).requires_grad_()
        return *(random(batch, tokens, heads, width, scale=0.1) for width in (state, state, size)), g

    return OpCase(
        f"mamba2_scan {batch}x{tokens}x{heads}x{size}x{state}",
        inputs,
        {
            OURS: lambda *tensors: kernels.mamba2_scan(*tensors, dt_softplus=True)[0],
            "FLA": _despite_its_refusal("fla.ops.simple_gla.chunk_simple_gla"),
        },
        batch * tokens * (10 * heads * size + 12 * groups * state),
        inputs_of={"FLA": for_fla},
    )


def experts_glue(tokens: int, choices: int, width: int, experts: int = 128) -> OpCase:
    """Sort, gather and weighted sum, with an identity in place of the experts."""

    def inputs() -> tuple[Tensor, ...]:
        chosen = torch.rand(tokens, experts, device="cuda").topk(choices).indices
        return random(tokens, width), chosen, random(tokens, choices)

    def ours(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        slots, _ = kernels.sort_by_expert(chosen, experts)
        return kernels.sum_from_experts(kernels.gather_by_expert(x, slots), slots, weights)

    def eager(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort()
        rows = x[order // choices] * weights.flatten()[order, None]
        return rows[order.argsort()].view(tokens, choices, width).sum(1)

    name = f"experts_glue {tokens}x{choices}x{width}"
    return OpCase(name, inputs, beside_eager(ours, eager, {}), 2 * (5 * choices + 4) * tokens * width)


CASES = [
    *against_size("l2_norm", lambda rows: l2_norm(rows, 128), 16384, 262144, 4194304),
    *against_size("gated_rms_norm", lambda rows: gated_rms_norm(rows, 128), 16384, 65536, 262144),
    *against_size("sigmoid_gate", lambda rows: sigmoid_gate(rows, 4096), 512, 2048, 8192),
    *against_size("causal_conv1d", lambda tokens: conv(4, tokens // 4, 8192), 512, 2048, 8192),
    *against_size("gated_delta_rule", lambda tokens: delta_rule(4, tokens // 4), 512, 2048, 8192),
    delta_rule(1, 16384),
    *(delta_rule(batch, tokens, 64, kda=True) for batch, tokens in ((4, 2048), (1, 2048), (1, 8192))),
    *(mamba2(batch, tokens) for batch, tokens in ((4, 2048), (1, 2048), (1, 16384))),
    *against_size("experts' glue", lambda tokens: experts_glue(tokens, 10, 2048), 512, 2048, 8192),
]
