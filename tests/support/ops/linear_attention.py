"""The parts of the layers that mix tokens through a state."""

from functools import partial

import torch
import torch.nn.functional as F

from kernelgraft import kernels

from .layers import NORM, WEIGHTED_NORM, WIDER_THAN_A_BLOCK, norm_inputs, plain_rms_norm
from .row import row, wide


def plain_l2_norm(x, eps=1e-6):
    return (wide(x) / (wide(x).square().sum(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


def plain_gated_rms_norm(x, gate, weight, eps):
    return (plain_rms_norm(wide(x), weight, eps) * F.silu(wide(gate))).to(x.dtype)


def plain_sigmoid_gate(x, gate):
    return x * gate.sigmoid()


def gated_inputs(draw):
    return {"x": draw.rows(), "gate": draw.rows(scale=2)}


def plain_conv(x, weight, bias=None, silu=True, document_starts=None):
    tokens, taps = x.shape[1], weight.shape[1]
    sources = torch.arange(tokens, device=x.device)[:, None] + torch.arange(1 - taps, 1, device=x.device)
    seen, sources = sources >= 0, sources.clamp(min=0)
    if document_starts is not None:
        document = document_starts.cumsum(1)
        seen = seen & (document[:, sources] == document[..., None])
    y = (torch.where(seen[..., None], wide(x)[:, sources], 0) * weight.T).sum(2)
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype)


def some_starts(draw, one_in=5):
    return draw.integers(one_in, draw.batch, draw.tokens) == 0


def conv_inputs(draw, taps=4, everything=True):
    inputs = {"x": draw.rows(), "weight": draw.leaf(draw.width, taps, scale=0.5)}
    return inputs | (
        {"bias": draw.leaf(draw.width), "document_starts": some_starts(draw)} if everything else {}
    )


def recurrence(q, k, v, g, beta, initial_state=None, scale=None, normalize=True, document_starts=None):
    """The rule as it is defined, a token at a time."""
    dtype, (batch, tokens, heads, size) = v.dtype, v.shape
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    if normalize:
        q, k = plain_l2_norm(q), plain_l2_norm(k)
    own = torch.arange(heads, device=v.device) * k.shape[2] // heads
    q, k = q[:, :, own] * (scale or q.shape[3] ** -0.5), k[:, :, own]
    decay = g.exp() if g.ndim == 4 else g.exp()[..., None]
    decay = decay if document_starts is None else decay * ~document_starts[..., None, None]
    state = v.new_zeros(batch, heads, k.shape[3], size) if initial_state is None else wide(initial_state)
    # Without tokens, this keeps every input in the graph.
    outputs = [(v * (q + k + decay).sum(-1, keepdim=True) * beta[..., None])[:, :0]]
    for t in range(tokens):
        state = state * decay[:, t, :, :, None]
        error = v[:, t] - (state * k[:, t, :, :, None]).sum(2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        outputs.append((state * q[:, t, :, :, None]).sum(2)[:, None])
    return torch.cat(outputs, 1).to(dtype), state


def mamba2_recurrence(
    x, dt, A, B, C, D=None, dt_bias=None, initial_state=None,
    dt_softplus=False, dt_limit=(0.0, torch.inf), document_starts=None,
):  # fmt: skip
    """The scan as it is defined, a token at a time."""
    dtype, (batch, tokens, heads, size) = x.dtype, x.shape
    x, dt, A, B, C = map(wide, (x, dt, A, B, C))
    own = torch.arange(heads, device=x.device) * B.shape[2] // heads
    B, C = B[:, :, own], C[:, :, own]
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    decay = (dt * A).exp() if document_starts is None else (dt * A).exp() * ~document_starts[..., None]
    state = x.new_zeros(batch, heads, size, B.shape[3]) if initial_state is None else wide(initial_state)
    outputs = [(x * (B + C).sum(-1, keepdim=True) * decay[..., None])[:, :0]]
    for t in range(tokens):
        written = (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t, :, None]
        state = state * decay[:, t, :, None, None] + written
        outputs.append((state * C[:, t, :, None]).sum(3)[:, None])
    y = torch.cat(outputs, 1)
    return (y if D is None else y + D[:, None] * x).to(dtype), state


def with_rounded_state(rule):
    """With 16-bit inputs the state is float32, but promised only to their precision."""

    def call(**inputs):
        output, state = rule(**inputs)
        return output, state.to(output.dtype)

    return call


def delta_inputs(draw, everything=True, key=None, value=None, group=2, decay=0.1, by_channel=False):
    key, value = key or min(draw.width // 2 + 1, 128), value or min(draw.width, 128)
    heads = max(group, 2) if everything else 2 * group
    gates = partial(draw.constant, draw.batch, draw.tokens, heads)
    inputs = {
        "q": draw.rows(heads // group, key),
        "k": draw.rows(heads // group, key, shift=0.3),
        "v": draw.rows(heads, value),
        "g": (-decay * gates(*[key] * by_channel).abs()).requires_grad_(),
        "beta": gates().sigmoid().requires_grad_(),
    }
    if everything:
        state = draw.leaf(draw.batch, heads, key, value, scale=0.5)
        inputs |= {"initial_state": state, "document_starts": some_starts(draw, 20)}
    return inputs


def kda_inputs(draw, everything=True, group=1, **sizes):
    return delta_inputs(draw, everything, group=group, by_channel=True, **sizes)


def mamba2_inputs(draw, everything=True, key=None, value=None, group=2, decay=0.1):
    """With the names and sizes of `delta_inputs`. Without a softplus, some steps meet their lower limit."""
    key, value = key or min(draw.width // 2 + 1, 128), value or min(draw.width, 64)
    # The gradient of a head's A is one long sum, which may cancel by chance. Several heads' do not.
    heads = 3 * group if draw.dtype.itemsize == 2 else group if everything else 2 * group
    inputs = {
        "x": draw.rows(heads, value),
        "dt": draw.rows(heads, shift=0.5),
        "A": (-decay * draw.constant(heads).abs()).requires_grad_(),
        "B": draw.rows(heads // group, key, scale=0.3),
        "C": draw.rows(heads // group, key, scale=0.3),
    }
    if everything:
        state = draw.leaf(draw.batch, heads, value, key, scale=0.5)
        inputs |= {"D": draw.leaf(heads), "dt_bias": draw.leaf(heads), "initial_state": state}
        inputs |= {"dt_softplus": True, "dt_limit": (0.3, 2.0), "document_starts": some_starts(draw, 20)}
    return inputs


CONV = ("conv_forward", "conv_backward")
RECURRENCE = (
    "recurrence_prepare", "recurrence_scan_forward", "recurrence_scan_backward",
    "recurrence_pair_gradients", "recurrence_query_gradients", "recurrence_key_gradients",
)  # fmt: skip
KDA = (*RECURRENCE[:4], "channel_masks", "channel_decay", "channel_pair_gradients", "channel_state_gradients")
# The recurrence rounds only its results. The kernels round each operand of a matmul, and a key's gradient
# passes through nine: S, R, T and U, then the gradients of S and U, T again, and the gradients of R and K Kᵀ.
RULE_ROUNDINGS = 9
# Mamba-2 has four on the way to a step's gradient: U, S, and the gradients of S and U.
MAMBA2_ROUNDINGS = 4
OUR_MAMBA2, PLAIN_MAMBA2 = with_rounded_state(kernels.mamba2_scan), with_rounded_state(mamba2_recurrence)
OUR_RULE, PLAIN_RULE = with_rounded_state(kernels.gated_delta_rule), with_rounded_state(recurrence)

OPS = [
    row(
        "l2_norm", kernels.l2_norm, plain_l2_norm, norm_inputs("x"), NORM, {"eps": 0.5},
        widths=(128, *WIDER_THAN_A_BLOCK),
    ),
    row(
        "gated_rms_norm", kernels.gated_rms_norm, plain_gated_rms_norm,
        lambda draw: gated_inputs(draw) | {"weight": draw.leaf(draw.width)}, WEIGHTED_NORM, {"eps": 1e-6},
        widths=WIDER_THAN_A_BLOCK,
    ),
    row("sigmoid_gate", kernels.sigmoid_gate, plain_sigmoid_gate, gated_inputs, ("sigmoid_gate",)),
    row("causal_conv1d", kernels.causal_conv1d, plain_conv, conv_inputs, CONV, widths=WIDER_THAN_A_BLOCK),
    row(
        "causal_conv1d-bare", kernels.causal_conv1d, plain_conv,
        partial(conv_inputs, taps=3, everything=False), CONV, {"silu": False}, main=False,
    ),
    row(
        "gated_delta_rule", OUR_RULE, PLAIN_RULE, delta_inputs, RECURRENCE,
        roundings=RULE_ROUNDINGS, many_tokens=300, slow_in_float32=True,
    ),
    row(
        "gated_delta_rule-by-channel", OUR_RULE, PLAIN_RULE, kda_inputs, KDA,
        roundings=RULE_ROUNDINGS, many_tokens=300, slow_in_float32=True,
    ),
    row(
        "mamba2_scan", OUR_MAMBA2, PLAIN_MAMBA2, mamba2_inputs, RECURRENCE,
        roundings=MAMBA2_ROUNDINGS, derived_gradients=1, many_tokens=300, slow_in_float32=True,
    ),
]  # fmt: skip
