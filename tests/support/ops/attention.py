"""Attention over a packed batch."""

from functools import partial

import torch

from kernelgraft.kernels.ops.attention.api import packed_attention
from support import PACKED_ATTENTION

from .row import row


def documents(lengths, causal=True):
    lengths = torch.tensor(lengths)
    ends = lengths.cumsum(0)
    first = torch.arange(ends[-1]) if causal else (ends - lengths).repeat_interleave(lengths)
    return torch.stack((first, ends.repeat_interleave(lengths))).int()


def plain_attention(
    q, k, v, seen_by, scale=None, sinks=None, softcap=None, window=None, positions=None, kept=1
):
    """`kept` multiplies the weights, as dropout does."""
    tokens, heads, size = q.shape
    order = torch.arange(tokens, device=q.device)
    seen = (seen_by[0] <= order[:, None]) & (order[:, None] < seen_by[1])
    if window is not None:
        positions = order if positions is None else positions
        seen &= (positions[:, None] - positions).abs() < window
    q, k, v = (x.transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in (q, k, v))
    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~seen, torch.finfo(q.dtype).min)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(q.dtype)[:, None, None].expand(heads, tokens, 1)), -1)
    weights = scores.softmax(-1)[..., :tokens] * seen * kept
    return (weights.to(q.dtype) @ v).transpose(0, 1)


def attention_inputs(draw, heads=4, key_heads=2, largest=128, narrower=0):
    """Each row of the batch is a causal document."""
    tokens, size = draw.batch * draw.tokens, min(draw.width, largest)
    return {
        "q": draw.leaf(tokens, heads, size),
        "k": draw.leaf(tokens, key_heads, size),
        "v": draw.leaf(tokens, key_heads, size - size // 3 * narrower),
        "sinks": draw.leaf(heads),
        "seen_by": documents([draw.tokens] * draw.batch).to(draw.device),
    }


OPS = [
    row(
        "packed_attention",
        packed_attention,
        plain_attention,
        attention_inputs,
        PACKED_ATTENTION,
        slow_in_float32=True,
    ),
    row(
        "packed_attention-capped",
        packed_attention,
        plain_attention,
        partial(attention_inputs, heads=3, key_heads=1, largest=512, narrower=1),
        PACKED_ATTENTION,
        {"softcap": 2.0, "window": 4},
        main=False,
    ),
    row(
        "packed_attention-many-heads",
        packed_attention,
        plain_attention,
        partial(attention_inputs, heads=104, key_heads=1, largest=48),
        PACKED_ATTENTION,
        main=False,
        many_tokens=200,
    ),
]
