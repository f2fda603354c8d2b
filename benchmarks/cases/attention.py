"""DeepSeek-V4's attention."""

from types import SimpleNamespace

import torch
from torch import Tensor

from kernelgraft.kernels.ops.sink_attention.api import sink_attention

from ..case import OpCase, against_size, beside_eager, peer, random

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


CASES = against_size("sink_attention", attention, 1024, 2048, 4096)
