"""The ops of a decoding step. They have no backward pass, so they are no rows of the table."""

import torch

from kernelgraft.kernels.ops.attention.paged import Cursor, Pages, paged_attention
from kernelgraft.kernels.ops.linear.api import gated_mlp, linear_group
from kernelgraft.kernels.ops.linear.parts import GatedMLP
from kernelgraft.kernels.ops.swiglu import Activation

from . import linear
from .attention import plain_attention


def layer_inputs(*args, **kwargs):
    return {name: x.detach() for name, x in linear.layer_inputs(*args, **kwargs).items()}


def in_four_bits(inputs, draw, coded):
    """A model's weights all have the same levels, and the same kind of scales."""
    name, levels = "weight0" if coded else "weight1", draw.constant(16, dtype=torch.float32).tanh()
    return {
        own: linear.in_four_bits({name: x}, draw)[name]._replace(levels=levels) if "weight" in own else x
        for own, x in inputs.items()
    }


def our_group(x, options=(), **named):
    return linear_group(x, linear.layers_of(named, *options), decodes=True)


def our_mlp(x, **named):
    return gated_mlp(x, GatedMLP(*linear.layers_of(named), Activation()), decodes=True)


def our_packed_mlp(x, **named):
    both, down = linear.layers_of(named)
    return gated_mlp(x, GatedMLP(both, None, down, Activation("gelu_tanh")), decodes=True)


def attention_inputs(draw, heads=4, key_heads=2, narrower=0):
    """Whole rows, of which the last token is new, and the i-th has 5 i padded positions."""
    shape = draw.batch, draw.tokens, key_heads
    return {
        "q": draw.constant(draw.batch, heads, draw.width),
        "k": draw.constant(*shape, draw.width),
        "v": draw.constant(*shape, draw.width - narrower),
        "sinks": draw.constant(heads),
        "firsts": (5 * torch.arange(draw.batch, device=draw.device)).clamp(max=draw.tokens - 1).int(),
    }


def paged(k, v, window=0, chunk=0):
    """A cache of all but the last column, in shuffled pages."""
    table = torch.randperm(k.shape[0] * k.shape[1], generator=torch.Generator().manual_seed(0)).to(k.device)
    keys, values = (x.flatten(0, 1)[table.argsort()] for x in (k, v))
    table = table.view(k.shape[:2])
    keys[table[:, -1]] = values[table[:, -1]] = torch.nan
    pages = Pages(table.new_zeros(4), window, chunk)
    pages.point_at(keys, values, table.int())
    return pages


def cursor_at(k, firsts):
    return Cursor(torch.arange(len(k), device=k.device).int(), firsts, firsts.new_full((), k.shape[1] - 1))


def our_attention(q, k, v, firsts, window=0, chunk=0, **options):
    return paged_attention(q, k[:, -1], v[:, -1], paged(k, v, window, chunk), cursor_at(k, firsts), **options)


def plain_last_attention(q, k, v, firsts, window=0, chunk=0, **options):
    outputs = []
    for row, first in enumerate(firsts.tolist()):
        order = torch.arange(k.shape[1] - first, device=q.device)
        ends = (order // chunk + 1) * chunk if chunk else order + (window or len(order))
        tensors = q[row].expand(len(order), -1, -1), k[row, first:], v[row, first:]
        outputs.append(plain_attention(*tensors, torch.stack((order, ends)), **options)[-1])
    return torch.stack(outputs)
