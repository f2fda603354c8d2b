"""Packed attention's autograd function, which saves its inputs, its output and each query's log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .passes import Inputs, packed_attention_backward, packed_attention_forward
from .reference import Options, reference
from .schedule import padded


class PackedAttentionFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("packed attention", "unpad", rounded=("q", "k", "v"))

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, seen_by: Tensor,
        positions: Tensor | None, seed: Tensor | None, options: Options,
    ) -> Tensor:  # fmt: skip
        inputs, (tokens, heads, _) = Inputs(q, k, v, sinks, seen_by, positions, seed), q.shape
        out, lse = (
            q.new_empty((tokens, heads, v.shape[2])),
            q.new_empty((heads, padded(tokens)), dtype=torch.float32),
        )
        packed_attention_forward(inputs, options, out, lse)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.options = options
        ctx.materialize_grads = False
        return out

    @staticmethod
    @checked_backward("packed_attention")
    def backward(ctx: Any, dout: Tensor) -> Gradients:
        *saved, out, lse = ctx.saved_tensors
        dq, dk, dv, dsinks = (
            empty_rows(x) if needed else None
            for x, needed in zip((*saved[:3], lse), ctx.needs_input_grad, strict=False)
        )
        packed_attention_backward(Inputs(*saved), ctx.options, out, lse, dout, dq, dk, dv, dsinks)
        return dq, dk, dv, None if dsinks is None else dsinks.sum(1).to(saved[3].dtype)
