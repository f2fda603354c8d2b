"""DeepSeek-V4's attention, and a linear layer with a LoRA adapter."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft.kernels.ops.attention.api import sink_attention
from kernelgraft.kernels.ops.linear.api import linear_group
from kernelgraft.kernels.ops.linear.parts import Linear, LoRA
from kernelgraft.kernels.ops.linear.weights import Dense

from ..case import OpCase, against_size, beside_eager, peer, random

BATCH, HEADS, SIZE, WINDOW, RATE = 4, 64, 512, 128, 4
RANK, SCALE = 16, 0.5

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


def lora(tokens: int, width: int, outputs: int) -> OpCase:
    """A frozen bf16 weight and a float32 adapter, as autocast runs them."""

    def inputs() -> tuple[Tensor, ...]:
        a, b = (random(*shape, scale=0.02, dtype=torch.float32) for shape in ((RANK, width), (outputs, RANK)))
        return random(tokens, width), random(outputs, width, scale=0.02, grad=False), a, b

    def ours(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return linear_group(x, [Linear(Dense(weight), None, LoRA(a, b, SCALE))])[0]

    def eager(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        with torch.autocast(x.device.type, x.dtype):
            return F.linear(x, weight) + F.linear(F.linear(x.float(), a), b) * SCALE

    name = f"lora {tokens}x{width}x{outputs}"
    return OpCase(name, inputs, beside_eager(ours, eager, {}), flops=4 * tokens * width * outputs)


CASES = [
    *against_size("sink_attention", attention, 1024, 2048, 4096),
    *against_size("LoRA layer", lambda tokens: lora(tokens, 2048, 8192), 512, 2048, 8192),
]
