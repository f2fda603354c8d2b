"""Packed attention's autograd function, which saves its inputs, output, log-sum-exps and schedule."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.recompute import worth_keeping
from ...runtime.rows import empty_rows
from .layout import listed_tiles
from .passes import Inputs, Results, packed_attention_backward, packed_attention_forward
from .reference import Options, reference
from .schedule import padded, schedule_length


class PackedAttentionFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("packed attention", "unpad", rounded=("q", "k", "v"), reads_output=True)

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, seen_by: Tensor,
        positions: Tensor | None, seed: Tensor | None, options: Options,
    ) -> Tensor:  # fmt: skip
        (tokens, heads, size), (_, key_heads, value_size) = q.shape, v.shape
        length = schedule_length(padded(tokens), *listed_tiles(q.device, q.dtype, size, heads // key_heads))
        inputs = Inputs(q, k, v, sinks, positions, seed)

        def attend() -> Results:
            lse = q.new_empty((heads, padded(tokens)), dtype=torch.float32)
            results = Results(q.new_empty((tokens, heads, value_size)), lse, seen_by.new_empty(length))
            packed_attention_forward(inputs, seen_by, options, results)
            return results

        results = worth_keeping(attend)
        ctx.save_for_backward(*inputs, *results)
        ctx.options = options
        ctx.materialize_grads = False
        return results.out

    @staticmethod
    @checked_backward("packed_attention")
    def backward(ctx: Any, dout: Tensor) -> Gradients:
        *saved, out, lse, schedule = ctx.saved_tensors
        dq, dk, dv, dsinks = (
            empty_rows(x) if needed else None
            for x, needed in zip((*saved[:3], lse), ctx.needs_input_grad, strict=False)
        )
        packed_attention_backward(
            Inputs(*saved), ctx.options, Results(out, lse, schedule), dout, dq, dk, dv, dsinks
        )
        return dq, dk, dv, None if dsinks is None else dsinks.sum(1).to(saved[3].dtype)
