"""The delta rule's autograd function. Forward keeps T, P and the factors; backward remakes the states."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ...runtime.rows import empty_rows
from .layout import PLANE_COUNT, chunk_length, slot_count
from .passes import delta_rule_backward, delta_rule_forward


def _state_shape(k: Tensor, v: Tensor) -> tuple[int, ...]:
    return v.shape[0], v.shape[2], k.shape[3], v.shape[3]


class DeltaRuleFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial: Tensor | None,
        starts: Tensor | None,
        scale: float,
        normalize: bool,
    ) -> tuple[Tensor, Tensor]:
        chunk = chunk_length(k.device, k.shape[3], k.element_size())
        slots = slot_count(v, chunk)
        factors = k.new_empty((slots, PLANE_COUNT, chunk), dtype=torch.float32)
        matrices = k.new_empty((slots, 2, chunk, chunk))
        o, final = empty_rows(v), factors.new_empty(_state_shape(k, v))
        delta_rule_forward(q, k, v, g, beta, initial, starts, factors, matrices, o, final, scale, normalize)
        ctx.save_for_backward(q, k, v, initial, starts, factors, matrices)
        ctx.normalize, ctx.gate_dtypes = normalize, (g.dtype, beta.dtype)
        ctx.materialize_grads = False
        return o, final

    @staticmethod
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("gated_delta_rule")
        if do is None and dfinal is None:
            return (None,) * 9
        q, k, v, initial, starts, factors, matrices = ctx.saved_tensors
        needs_dq, needs_dk, needs_dv, needs_dg, needs_dbeta, needs_dinitial = ctx.needs_input_grad[:6]
        if do is None:
            # The final state depends on every input but the queries.
            do, needs_dq = v.new_zeros(v.shape), False
        if dfinal is None:
            dfinal = factors.new_zeros(_state_shape(k, v))
        dq = dk = dg = dbeta = None
        if needs_dq or needs_dk or needs_dg or needs_dbeta:
            dq, dk = empty_rows(q), empty_rows(k)
            dg, dbeta = (v.new_empty(v.shape[:3], dtype=dtype) for dtype in ctx.gate_dtypes)
        dv = empty_rows(v) if needs_dv else None
        dinitial = empty_rows(initial) if needs_dinitial else None
        delta_rule_backward(
            q,
            k,
            v,
            initial,
            starts,
            factors,
            matrices,
            do=do,
            dfinal=dfinal,
            dq=dq,
            dk=dk,
            dv=dv,
            dg=dg,
            dbeta=dbeta,
            dinitial=dinitial,
            normalize=ctx.normalize,
        )
        return dq if needs_dq else None, dk, dv, dg, dbeta, dinitial, None, None, None
