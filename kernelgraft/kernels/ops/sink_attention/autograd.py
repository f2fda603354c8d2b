"""Attention's autograd function, which saves only its inputs."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .passes import Inputs, attention_backward, attention_forward
from .reference import reference_in_blocks


class SinkAttentionFunction(OpFunction):
    reference = staticmethod(reference_in_blocks)
    info = OpInfo("attention", "attention", rounded=("kv",))

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
        out = empty_rows(q)
        attention_forward(Inputs(q, kv, sinks, mask), out, scale)
        ctx.save_for_backward(q, kv, sinks, mask)
        ctx.scale = scale
        ctx.materialize_grads = False
        return out

    @staticmethod
    @checked_backward("sink_attention")
    def backward(ctx: Any, dout: Tensor) -> Gradients:
        q, kv, sinks, mask = ctx.saved_tensors
        dq = empty_rows(q) if ctx.needs_input_grad[0] else None
        dkv = empty_rows(kv) if ctx.needs_input_grad[1] else None
        dsinks = q.new_empty(q.shape[:3], dtype=torch.float32) if ctx.needs_input_grad[2] else None
        attention_backward(Inputs(q, kv, sinks, mask), dout, dq, dkv, dsinks, ctx.scale)
        return dq, dkv, None if dsinks is None else dsinks.sum((0, 1)).to(sinks.dtype)
