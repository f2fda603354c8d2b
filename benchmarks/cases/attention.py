"""Packed attention, and DeepSeek-V4's."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kernelgraft.kernels.ops.attention.api import packed_attention
from kernelgraft.kernels.ops.sink_attention.api import sink_attention

from ..case import OURS, OpCase, against_size, beside_eager, peer, random

BATCH, HEADS, SIZE, WINDOW, RATE = 4, 64, 512, 128, 4

upstream_attention = peer("transformers.models.deepseek_v4.modeling_deepseek_v4.eager_attention_forward")


def attention(tokens: int) -> OpCase:
    """A token sees a window, and one compressed key for each four tokens before it."""
    length = tokens // BATCH
    position = torch.arange(length)[:, None]
    distance = position - position.T
    seen = torch.cat(
        ((distance >= 0) & (distance < WINDOW), torch.arange(length // RATE) < (position + 1) // RATE), 1
    )

    def inputs() -> tuple[Tensor, ...]:
        q, kv = random(BATCH, length, HEADS, SIZE), random(BATCH, seen.shape[1], SIZE)
        return q, kv, random(HEADS), torch.where(seen, 0, -torch.inf).to(q).repeat(BATCH, 1, 1)

    def plain(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor) -> Tensor:
        scores = (q.flatten(1, 2) @ kv.mT).unflatten(1, (length, HEADS)) * SIZE**-0.5 + mask[:, :, None]
        weights = torch.cat((scores, sinks.expand(q.shape[:3])[..., None]), -1).softmax(-1)[..., :-1]
        return (weights.flatten(1, 2) @ kv).view_as(q)

    def eager(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor) -> Tensor:
        module = SimpleNamespace(sinks=sinks, num_key_value_groups=HEADS, training=True)
        return upstream_attention(
            module, q.transpose(1, 2), kv[:, None], kv[:, None], mask[:, None], SIZE**-0.5
        )[0]

    contenders = beside_eager(lambda *tensors: sink_attention(*tensors, SIZE**-0.5), plain, {}) | {
        "eager": eager
    }
    flops = 12 * BATCH * int(seen.sum()) * HEADS * SIZE
    return OpCase(
        f"sink_attention {BATCH}x{length}x{HEADS}x{SIZE}",
        inputs,
        contenders,
        10 * tokens * HEADS * SIZE,
        flops,
    )


DOCUMENTS = {
    "one chat": [300],
    "chats": [120, 610, 250, 480, 333, 190, 701, 180],
    "long": [1500, 3000, 5000, 7000],
    "one long": [32768],
}
# The widest heads that PyTorch's flash kernel takes.
FLASH_SIZE = 256


def packed(
    batch: str,
    size: int,
    heads: tuple[int, int] = (32, 8),
    *,
    value_size: int | None = None,
    window: int | None = None,
    causal: bool = True,
) -> OpCase:
    """Against PyTorch's varlen flash kernel, or where that takes no such heads, SDPA on each document."""
    lengths, v_size = DOCUMENTS[batch], value_size or size
    tokens, repeats = sum(lengths), torch.tensor(lengths)
    cu_seqlens = pad(repeats.cumsum(0), (1, 0)).int()
    starts, ends = cu_seqlens[:-1].repeat_interleave(repeats), cu_seqlens[1:].repeat_interleave(repeats)
    seen_by = torch.stack((torch.arange(tokens).int() if causal else starts, ends))

    def inputs() -> tuple[Tensor, ...]:
        shapes = (heads[0], size), (heads[1], size), (heads[1], v_size)
        return *(random(tokens, *shape) for shape in shapes), seen_by.cuda(), cu_seqlens.cuda()

    def ours(q: Tensor, k: Tensor, v: Tensor, seen_by: Tensor, _: Tensor) -> Tensor:
        return packed_attention(q, k, v, seen_by, window=window)

    def flash(q: Tensor, k: Tensor, v: Tensor, _: Tensor, cu_seqlens: Tensor) -> Tensor:
        sides = (
            {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
            if window
            else {}
        )
        v, longest = pad(v, (0, size - v_size)) if v_size < size else v, max(lengths)
        out = torch.ops.aten._flash_attention_forward(
            q, k, v, cu_seqlens, cu_seqlens, longest, longest, 0.0, causal, False, **sides
        )[0]
        return out[..., :v_size] if v_size < size else out

    def sdpa(*tensors: Tensor) -> Tensor:
        by_head = (x.repeat_interleave(heads[0] // x.shape[1], 1).transpose(0, 1)[None] for x in tensors[:3])
        documents = zip(*(x.split(lengths, 2) for x in by_head), strict=True)
        return torch.cat([scaled_dot_product_attention(*own, is_causal=causal) for own in documents], 2)

    keys, reach = torch.arange(tokens), window or tokens
    pairs = int((ends.minimum(keys + reach) - seen_by[0].maximum(keys - reach + 1)).sum())
    traits = [batch, *[f"values {v_size}"] * (v_size < size), *["two-way"] * (not causal)]
    traits += [f"window {window}"] if window else []
    return OpCase(
        f"packed_attention {tokens}x{heads[0]}/{heads[1]}x{size}, {', '.join(traits)}",
        inputs,
        {OURS: ours} | ({"flash": flash} if size <= FLASH_SIZE else {"SDPA": sdpa}),
        6 * tokens * sum(heads) * (size + v_size),
        6 * pairs * heads[0] * (size + v_size),
    )


CASES = [
    *against_size("sink_attention", attention, 1024, 2048, 4096),
    *(packed(batch, size) for batch in ("chats", "long") for size in (64, 96, 128, 256)),
    *(packed(batch, 128) for batch in ("one chat", "one long")),
    packed("chats", 192, (16, 16), value_size=128),
    packed("chats", 256, (4, 1), window=512),
    packed("long", 256, (8, 4), window=1024),
    packed("chats", 64, (12, 12), causal=False),
    packed("long", 64, (64, 8), window=128),
    *(packed(batch, 512, (8, 2)) for batch in ("chats", "long")),
]
