"""Attention with one shared head of keys and values, and sinks."""

from functools import partial

import torch

from kernelgraft.kernels.ops.sink_attention.api import sink_attention

from .row import row

WINDOW, SUMMARIES = 70, 5


def plain_attention(q, kv, sinks, mask, scale):
    scores = q.transpose(1, 2) @ kv[:, None].mT * scale + mask[:, None]
    sinks = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat((scores, sinks), -1).softmax(-1)[..., :-1]
    return (weights @ kv[:, None]).transpose(1, 2)


def attention_inputs(draw, heads=3, own_masks=True):
    """A sliding window, then a few keys that any later token may see. The last token sees nothing."""
    size, keys = min(draw.width, 512), draw.tokens + SUMMARIES
    distance = (torch.arange(draw.tokens)[:, None] - torch.arange(keys)).to(draw.device)
    bias = draw.constant(draw.batch if own_masks else 1, draw.tokens, keys)
    mask = bias.masked_fill((distance < 0) | (distance >= WINDOW), torch.finfo(draw.dtype).min)
    mask[..., draw.tokens :] = torch.where(bias[..., draw.tokens :] > 0, 0.0, -torch.inf)
    mask[:, -1:] = -torch.inf
    return {
        "q": draw.rows(heads, size),
        "kv": draw.leaf(draw.batch, keys, size),
        "sinks": draw.leaf(heads),
        "mask": mask,
        "scale": size**-0.5,
    }


KERNELS = ("attention_scores", "attention_softmax", "attention_over_keys", "attention_over_queries")

OPS = [
    row("sink_attention", sink_attention, plain_attention, attention_inputs, KERNELS, slow_in_float32=True),
    row(
        "sink_attention-many-heads",
        sink_attention,
        plain_attention,
        partial(attention_inputs, heads=130, own_masks=False),
        KERNELS,
        main=False,
        many_tokens=200,
    ),
]
