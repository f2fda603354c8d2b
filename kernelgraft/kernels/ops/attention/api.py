"""Attention with sinks as a function, with its reference and autograd."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.device import uses_kernels, without_autocast
from ...runtime.launch import refuse_double_backward
from ...runtime.rows import check_shape, empty_rows, widened
from .passes import attention_backward, attention_forward

OP = "sink_attention"


def reference(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    with without_autocast(q):
        scores = torch.einsum("bthd,bsd->bths", widened(q), widened(kv)) * scale + mask[:, :, None]
        logits = torch.cat((scores, sinks.to(scores.dtype).expand(q.shape[:3])[..., None]), -1)
        return torch.einsum("bths,bsd->bthd", logits.softmax(-1)[..., :-1], widened(kv)).to(q.dtype)


class SinkAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
        out = empty_rows(q)
        attention_forward(q, kv, mask, sinks, out, scale)
        ctx.save_for_backward(q, kv, sinks, mask)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(OP)
        q, kv, sinks, mask = ctx.saved_tensors
        dq = empty_rows(q) if ctx.needs_input_grad[0] else None
        dkv = empty_rows(kv) if ctx.needs_input_grad[1] else None
        dsinks = q.new_empty(q.shape[:3], dtype=torch.float32) if ctx.needs_input_grad[2] else None
        attention_backward(q, kv, mask, sinks, dout, dq, dkv, dsinks, ctx.scale)
        return dq, dkv, None if dsinks is None else dsinks.sum((0, 1)).to(sinks.dtype), None, None


def sink_attention(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`q` and the result are [batch, tokens, heads, size], `kv` is [batch, keys, size] and `sinks` [heads].

    `mask`, of shape [batch or 1, tokens, keys], is added to the scores. A value below half of its dtype's
    lowest counts as −inf.
    """
    if q.ndim != 4 or kv.ndim != 3:
        raise ValueError(
            f"{OP}: expected q with four dimensions and kv with three, but got {q.ndim} and {kv.ndim}"
        )
    batch, tokens, heads, size = q.shape
    check_shape(OP, "kv", kv, (batch, kv.shape[1], size))
    check_shape(OP, "sinks", sinks, (heads,))
    check_shape(OP, "mask", mask, (1 if mask.shape[:1] == (1,) else batch, tokens, kv.shape[1]))
    if kv.dtype != q.dtype:
        raise TypeError(f"{OP}: q and kv must share a dtype, but got {q.dtype} and {kv.dtype}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{OP}: the mask gets no gradient; detach it")
    if not uses_kernels(OP, q, kv, sinks, mask):
        return reference(q, kv, sinks, mask, scale)
    return SinkAttentionFunction.apply(q, kv, sinks, mask, float(scale))
