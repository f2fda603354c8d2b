"""Activations, norms, RoPE and the loss."""

from functools import partial

import torch
import torch.nn.functional as F

from kernelgraft import kernels
from kernelgraft.kernels.ops.forget_gate import forget_gate
from kernelgraft.kernels.ops.loss.api import token_scores
from kernelgraft.kernels.ops.loss.reference import Options
from kernelgraft.kernels.ops.norm.api import grouped_rms_norm
from kernelgraft.kernels.ops.swiglu import NO_UP, PAIRS, Activation, activate

from .row import row, wide


def plain_swiglu(gate, up=None, limit=None):
    if up is None:
        gate, up = gate.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def plain_in_pairs(gate):
    gate, up = gate[..., ::2].clamp(max=1.5), gate[..., 1::2].clamp(-1.5, 1.5)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def plain_rms_norm(x, weight=None, eps=1e-6, zero_centered=False):
    unit = wide(x) / (wide(x).square().mean(-1, keepdim=True) + eps).sqrt()
    return (unit if weight is None else unit * (wide(weight) + zero_centered)).to(x.dtype)


def plain_grouped_norm(x, gate, weight, groups=1, gate_first=False, activation="silu"):
    opened = getattr(F, activation)(wide(gate))
    shares = (wide(x) * opened if gate_first else wide(x)).tensor_split(groups, -1)
    y = torch.cat([plain_rms_norm(share) for share in shares], -1) * wide(weight)
    return (y if gate_first else y * opened).to(x.dtype)


def plain_norm_of_thirds(x, weight):
    return torch.cat([*map(plain_rms_norm, x.tensor_split(3, -1), weight.tensor_split(3))], -1)


def grouped_inputs(draw, groups=1):
    """`draw.width` is a group's."""
    width = groups * draw.width
    return {"x": draw.rows(width, shift=0.5), "gate": draw.rows(width, scale=2), "weight": draw.leaf(width)}


def plain_add_rms_norm(x, residual, weight):
    summed = x + residual
    return plain_rms_norm(summed, weight).to(x.dtype), summed


def plain_layer_norm(x, weight=None, bias=None, zero_centered=False):
    centred = wide(x) - wide(x).mean(-1, keepdim=True)
    y = plain_rms_norm(centred, weight, 1e-5, zero_centered)
    return (y if bias is None else y + bias).to(x.dtype)


def plain_forget_gate(x, bias, rate, lowest=None):
    z = wide(x) + wide(bias)
    return -wide(rate) * z.logaddexp(torch.zeros_like(z)) if lowest is None else lowest * (rate * z).sigmoid()


def forget_inputs(draw):
    rate = draw.constant(draw.width, scale=0.5).exp().requires_grad_()
    return {"x": draw.rows(scale=3), "bias": draw.leaf(draw.width, shift=-1), "rate": rate}


def plain_rope(q, k, cos, sin, interleaved=False, start=0):
    size = cos.shape[-1]
    own = torch.arange(size, device=q.device)
    first_of_pair = own % 2 == 0 if interleaved else own < size // 2
    partner = own ^ 1 if interleaved else (own + size // 2) % size

    def rotate(x):
        part = x[..., start : start + size]
        turned = torch.where(first_of_pair, -part[..., partner], part[..., partner])
        part = (part * cos[:, None] + turned * sin[:, None]).to(x.dtype)
        return x.slice_scatter(part, -1, start, start + size)

    return rotate(q), None if k is None else rotate(k)


def rope_inputs(draw, rotary_share=1.0, keys=True, table_batch=None):
    size = 2 * min(max(draw.width // 2, 2), 128)
    table = (table_batch or draw.batch, draw.tokens, max(int(size * rotary_share) // 2, 1) * 2)

    def heads(count):
        return draw.rows(count, size).detach().transpose(1, 2).requires_grad_()

    k = heads(2) if keys else None
    return {"q": heads(5), "k": k, "cos": draw.constant(*table), "sin": draw.constant(*table)}


def plain_loss(
    x, weight, target, bias=None, logit_scale=1.0, softcap=None, z_loss=0.0, reduction="mean", **options
):
    logits = wide(F.linear(x, weight, bias)) * logit_scale
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    counted = target != options.get("ignore_index", -100)
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none", **options)
    losses = losses.view(target.shape) + z_loss * logits.logsumexp(-1) ** 2 * counted
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


def our_scores(x, weight, target, bias=None, speculation=None, **options):
    wanted = ("entropy", "mean_logit", "is_top")
    return tuple(token_scores(x, weight, target, bias, Options(chunk_size=8, **options), wanted, speculation))


def plain_scores(x, weight, target, bias=None, logit_scale=1.0, softcap=None):
    logits, counted = wide(F.linear(x, weight, bias)) * logit_scale, target != -100
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    others = entropy, logits.detach().mean(-1), (logits.argmax(-1) == target).to(logits.dtype)
    loss = plain_loss(x, weight, target, bias, logit_scale, softcap, reduction="none")
    return loss, *(y * counted for y in others)


def loss_inputs(draw, bias=False, ignore_index=-100):
    """The width is the vocabulary, since that is what the kernel walks."""
    vocabulary, hidden = draw.width + 1, 24
    target = draw.integers(vocabulary, draw.batch, draw.tokens)
    target[:, 1::4] = ignore_index
    inputs = {"x": draw.rows(hidden), "weight": draw.leaf(vocabulary, hidden, scale=0.3), "target": target}
    return inputs | ({"bias": draw.leaf(vocabulary)} if bias else {})


def norm_inputs(*names):
    def inputs(draw):
        shaped = {"x": partial(draw.rows, shift=0.5), "residual": draw.rows}
        return {name: shaped.get(name, partial(draw.leaf, draw.width))() for name in names}

    return inputs


SWIGLU = ("swiglu_forward", "swiglu_backward")
NORM = ("norm_forward", "norm_backward")
WEIGHTED_NORM = (*NORM, "sum_partials")
FORGET_GATE = ("forget_gate_forward", "forget_gate_backward", "sum_partials")
WIDER_THAN_A_BLOCK = (20000,)
LOSS_OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01, "ignore_index": 3}

OPS = [
    row(
        "relu_squared", kernels.relu_squared, lambda x: x.relu().square(), lambda d: {"x": d.rows()},
        ("relu_squared_forward", "relu_squared_backward"), widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "swiglu", kernels.swiglu, plain_swiglu, lambda d: {"gate": d.rows(scale=2), "up": d.rows()}, SWIGLU,
        widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "swiglu-halves-clamped", kernels.swiglu, plain_swiglu, lambda d: {"gate": d.rows(2 * d.width)},
        SWIGLU, {"limit": 1.5},
    ),
    row(
        "geglu-tanh", partial(activate, how=Activation("gelu_tanh")),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        lambda d: {"gate": d.rows(scale=2), "up": d.rows()}, SWIGLU,
    ),
    row(
        "gelu", partial(activate, how=Activation("gelu", packing=NO_UP)), lambda gate: F.gelu(gate),
        lambda d: {"gate": d.rows(scale=2)}, SWIGLU,
    ),
    row(
        "gelu-sigmoid", partial(activate, how=Activation("gelu_sigmoid", packing=NO_UP)),
        lambda gate: gate * (1.702 * gate).sigmoid(), lambda d: {"gate": d.rows(scale=2)}, SWIGLU, main=False,
    ),
    row(
        "swiglu-pairs-shifted", partial(activate, how=Activation("silu", 1.5, 1.702, 1.0, PAIRS)),
        plain_in_pairs, lambda d: {"gate": d.rows(2 * d.width)}, SWIGLU, widths=(2500,),
    ),
    row(
        "rms_norm", kernels.rms_norm, plain_rms_norm, norm_inputs("x", "weight"), WEIGHTED_NORM,
        {"eps": 1e-6}, widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "rms_norm-zero-centered", kernels.rms_norm, plain_rms_norm, norm_inputs("x", "weight"), WEIGHTED_NORM,
        {"eps": 0.1, "zero_centered": True}, main=False,
    ),
    row("rms_norm-bare", kernels.rms_norm, plain_rms_norm, norm_inputs("x"), NORM, {"eps": 1e-6}, main=False),
    row(
        "rms_norm-grouped", partial(grouped_rms_norm, groups=3, eps=1e-6), plain_norm_of_thirds,
        lambda d: {"x": d.rows(3 * d.width, shift=0.5), "weight": d.leaf(3 * d.width)}, WEIGHTED_NORM,
        main=False,
    ),
    row(
        "add_rms_norm", partial(kernels.add_rms_norm, eps=1e-6), plain_add_rms_norm,
        norm_inputs("x", "residual", "weight"), WEIGHTED_NORM, widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "gated_rms_norm-mamba2", partial(kernels.gated_rms_norm, eps=1e-6), plain_grouped_norm,
        partial(grouped_inputs, groups=3), WEIGHTED_NORM, {"groups": 3, "gate_first": True},
        widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "gated_rms_norm-sigmoid", partial(kernels.gated_rms_norm, eps=1e-6), plain_grouped_norm,
        partial(grouped_inputs, groups=2), WEIGHTED_NORM, {"groups": 2, "activation": "sigmoid"},
        widths=WIDER_THAN_A_BLOCK, main=False,
    ),
    row(
        "layer_norm", kernels.layer_norm, plain_layer_norm, norm_inputs("x", "weight", "bias"), WEIGHTED_NORM,
        {"zero_centered": True}, widths=WIDER_THAN_A_BLOCK,
    ),
    row("layer_norm-bare", kernels.layer_norm, plain_layer_norm, norm_inputs("x"), NORM, main=False),
    row("forget_gate", forget_gate, plain_forget_gate, forget_inputs, FORGET_GATE, widths=WIDER_THAN_A_BLOCK),
    row(
        "forget_gate-bounded", forget_gate, plain_forget_gate, forget_inputs, FORGET_GATE, {"lowest": -5.0},
    ),
    row("rope", kernels.rope, plain_rope, rope_inputs, ("rope",)),
    row(
        "rope-partial", kernels.rope, plain_rope, partial(rope_inputs, rotary_share=0.5, table_batch=1),
        ("rope",), main=False,
    ),
    row(
        "rope-interleaved", kernels.rope, plain_rope, partial(rope_inputs, rotary_share=0.5, keys=False),
        ("rope",), {"interleaved": True, "start": 2},
    ),
    row(
        "loss", partial(kernels.linear_cross_entropy, chunk_size=8), plain_loss, loss_inputs,
        ("cross_entropy", "scale"), widths=WIDER_THAN_A_BLOCK,
    ),
    row(
        "loss-sum-all-options", kernels.linear_cross_entropy, plain_loss,
        partial(loss_inputs, bias=True, ignore_index=3), ("cross_entropy",),
        {"reduction": "sum", **LOSS_OPTIONS}, widths=WIDER_THAN_A_BLOCK, main=False,
    ),
    row(
        "loss-per-token", partial(kernels.linear_cross_entropy, chunk_size=8), plain_loss,
        partial(loss_inputs, bias=True), ("cross_entropy",), {"reduction": "none"},
    ),
    row(
        "loss-and-entropy", lambda **given: our_scores(**given)[:2],
        lambda **given: plain_scores(**given)[:2], partial(loss_inputs, bias=True), ("cross_entropy",),
        {"logit_scale": 0.7, "softcap": 3.0}, widths=WIDER_THAN_A_BLOCK,
    ),
]  # fmt: skip
