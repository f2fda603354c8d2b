"""Attention with sinks as a function."""

import torch
from torch import Tensor

from ...runtime.device import uses_kernels
from ...runtime.rows import check_shape
from .autograd import SinkAttentionFunction
from .reference import reference

OP = "sink_attention"


def sink_attention(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attend from `q`, [batch, tokens, heads, size], to `kv`, [batch, keys, size], with `sinks`, [heads].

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
    run = SinkAttentionFunction.apply if uses_kernels(OP, q, kv, sinks, mask) else reference
    return run(q, kv, sinks, mask, float(scale))
