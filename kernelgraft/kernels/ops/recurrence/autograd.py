"""The autograd function. Forward keeps the chunks' matrices and factors; backward remakes the states."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .layout import PLANE_COUNT, Prepared, chunk_length, sizes_of, slot_count
from .passes import recurrence_backward, recurrence_forward
from .reference import reference_in_blocks
from .segments import empty_edges


class RecurrenceFunction(OpFunction):
    reference = staticmethod(reference_in_blocks)
    info = OpInfo("the recurrence", "linear_attention", ("output", "final state"), rounded=("q", "k", "v"))

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        skip: Tensor | None,
        initial: Tensor | None,
        starts: Tensor | None,
        scale: float,
        normalize: bool,
        solves: bool,
    ) -> tuple[Tensor, Tensor]:
        chunk, by_channel = chunk_length(k.device, k.shape[3], k.element_size()), g.ndim == 4
        slots = slot_count(v, chunk)
        matrices = slots, chunk, chunk
        # Before their norms, the keys' products may exceed float16.
        overlaps = torch.float32 if k.dtype == torch.float16 else k.dtype
        prepared = Prepared(
            k.new_empty((slots, PLANE_COUNT, chunk), dtype=torch.float32),
            k.new_empty(matrices),
            k.new_empty(matrices) if solves else None,
            k.new_empty(matrices, dtype=overlaps) if by_channel else None,
        )
        edges, o = empty_edges(k, sizes_of(k, v, chunk), solves), empty_rows(v)
        final = v.new_empty((v.shape[0], v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32)
        recurrence_forward(
            q, k, v, g, beta, skip, initial, starts, *prepared, edges, o, final, scale, normalize
        )
        ctx.save_for_backward(q, k, v, g if by_channel else None, skip, initial, starts, *prepared, edges)
        ctx.normalize, ctx.gate_dtypes = normalize, (g.dtype, beta.dtype)
        ctx.materialize_grads = False
        return o, final

    @staticmethod
    @checked_backward("gated_delta_rule or mamba2_scan")
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> Gradients:
        q, k, v, g, skip, initial, starts, factors, attention, inverse, overlap, edges = ctx.saved_tensors
        dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
        dg = v.new_empty(v.shape[:3], dtype=ctx.gate_dtypes[0]) if g is None else empty_rows(g)
        dbeta = v.new_empty(v.shape[:3], dtype=ctx.gate_dtypes[1])
        dskips = None if skip is None else factors.new_empty(len(factors))
        dinitial = empty_rows(initial, torch.float32) if ctx.needs_input_grad[6] else None
        recurrence_backward(
            q, k, v, g, skip, initial, starts, factors, attention, inverse, overlap, edges,
            do=v.new_zeros(v.shape) if do is None else do, dfinal=dfinal, dq=dq, dk=dk, dv=dv, dg=dg,
            dbeta=dbeta, dskips=dskips, dinitial=dinitial, normalize=ctx.normalize,
        )  # fmt: skip
        dskip = None if dskips is None else dskips.view(-1, len(skip)).sum(0)
        # The final state depends on every input but the queries and the skip.
        if do is None:
            return None, dk, dv, dg, dbeta, None, dinitial
        return dq, dk, dv, dg, dbeta, dskip, dinitial
