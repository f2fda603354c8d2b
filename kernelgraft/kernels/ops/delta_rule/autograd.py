"""The delta rule's autograd function. Forward keeps T, P and the factors; backward remakes the states."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ...runtime.rows import empty_rows
from .layout import PLANE_COUNT, chunk_length, slot_count
from .passes import delta_rule_backward, delta_rule_forward


class DeltaRuleFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None,
        starts: Tensor | None, scale: float, normalize: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        chunk = chunk_length(k.device, k.shape[3], k.element_size())
        slots = slot_count(v, chunk)
        factors = k.new_empty((slots, PLANE_COUNT, chunk), dtype=torch.float32)
        matrices = k.new_empty((slots, 2, chunk, chunk))
        o, final = empty_rows(v), factors.new_empty((v.shape[0], v.shape[2], k.shape[3], v.shape[3]))
        delta_rule_forward(q, k, v, g, beta, initial, starts, factors, matrices, o, final, scale, normalize)
        ctx.save_for_backward(q, k, v, initial, starts, factors, matrices)
        ctx.normalize, ctx.gate_dtypes = normalize, (g.dtype, beta.dtype)
        return o, final

    @staticmethod
    def backward(ctx: Any, do: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("gated_delta_rule")
        q, k, v, initial, starts, factors, matrices = ctx.saved_tensors
        needed = ctx.needs_input_grad
        dq = dk = dg = dbeta = None
        if needed[0] or needed[1] or needed[3] or needed[4]:
            dq, dk = empty_rows(q), empty_rows(k)
            dg, dbeta = (v.new_empty(v.shape[:3], dtype=dtype) for dtype in ctx.gate_dtypes)
        dv = empty_rows(v) if needed[2] else None
        dinitial = empty_rows(initial) if needed[5] else None
        delta_rule_backward(
            q, k, v, initial, starts, factors, matrices, do, dfinal, dq, dk, dv, dg, dbeta, dinitial,
            ctx.normalize,
        )  # fmt: skip
        return dq, dk, dv, dg, dbeta, dinitial, None, None, None
