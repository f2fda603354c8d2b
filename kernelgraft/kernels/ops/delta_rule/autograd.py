"""The stages in order. Forward keeps T, P and the factors, and backward makes the states again."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.device import allows_tf32
from ...runtime.launch import opaque, refuse_double_backward
from ...runtime.rows import empty_rows
from .gradients import gradients
from .layout import PLANE_COUNT, Sizes, chunk_length, sizes_of, slot_count
from .prepare import prepare
from .scan import scan


def _sizes(k: Tensor, v: Tensor, factors: Tensor) -> Sizes:
    depth = 1 if k.dtype != torch.float32 else 2 if allows_tf32(k) else 3
    return sizes_of(k, v, factors.shape[2], depth)


@opaque("factors", "matrices", "o", "final")
def delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, starts: Tensor | None,
    factors: Tensor, matrices: Tensor, o: Tensor, final: Tensor, scale: float, normalize: bool,
) -> None:  # fmt: skip
    sizes = _sizes(k, v, factors)
    prepare(q, k, g, beta, starts, factors, matrices, scale, normalize, sizes)
    scan(q, k, v, factors, matrices, initial, final, o, None, None, sizes, backward=False)


@opaque("dq", "dk", "dv", "dg", "dbeta", "dinitial")
def delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, initial: Tensor | None, starts: Tensor | None, factors: Tensor,
    matrices: Tensor, do: Tensor, dfinal: Tensor, dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    dg: Tensor | None, dbeta: Tensor | None, dinitial: Tensor | None, normalize: bool,
) -> None:  # fmt: skip
    """dq, dk, dg and dbeta share most of their work, and come all together or not at all."""
    sizes = _sizes(k, v, factors)
    if dq is None or dk is None or dg is None or dbeta is None:
        return scan(q, k, do, factors, matrices, dfinal, dinitial, dv, None, None, sizes, backward=True)
    states, updates = (
        k.new_empty((len(factors), sizes.values, width)) for width in (sizes.keys, sizes.chunk)
    )
    dstates, drests = torch.empty_like(states), torch.empty_like(updates)
    scan(q, k, v, factors, matrices, initial, None, None, states, updates, sizes, backward=False)
    scan(q, k, do, factors, matrices, dfinal, dinitial, dv, dstates, drests, sizes, backward=True)
    scanned = states, updates, dstates, drests
    gradients(q, k, v, starts, factors, do, scanned, (dq, dk, dg, dbeta), normalize, sizes)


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
