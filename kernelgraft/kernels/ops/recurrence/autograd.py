"""The autograd function. Forward keeps the chunks' matrices and factors; backward remakes the states."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.plan import ceil_div
from ...runtime.rows import empty_rows
from .layout import PLANE_COUNT, InputGradients, Inputs, Prepared, chunk_length, spec_of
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
        slots = v.shape[0] * ceil_div(v.shape[1], chunk) * v.shape[2]
        matrices = slots, chunk, chunk
        # Before their norms, the keys' products may exceed float16.
        overlaps = torch.float32 if k.dtype == torch.float16 else k.dtype
        prepared = Prepared(
            k.new_empty((slots, PLANE_COUNT, chunk), dtype=torch.float32),
            k.new_empty(matrices),
            k.new_empty(matrices) if solves else None,
            k.new_empty(matrices, dtype=overlaps) if by_channel else None,
        )
        inputs = Inputs(q, k, v, skip, initial, starts)
        edges, o = empty_edges(k, spec_of(inputs, prepared)), empty_rows(v)
        final = v.new_empty((v.shape[0], v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32)
        recurrence_forward(inputs, g, beta, prepared, edges, o, final, scale, normalize)
        ctx.save_for_backward(g if by_channel else None, edges, *inputs, *prepared)
        ctx.normalize, ctx.gate_dtypes = normalize, (g.dtype, beta.dtype)
        ctx.materialize_grads = False
        return o, final

    @staticmethod
    @checked_backward("gated_delta_rule or mamba2_scan")
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> Gradients:
        g, edges, q, k, v, skip, initial, starts, *prepared = ctx.saved_tensors
        out = InputGradients(
            dq=empty_rows(q),
            dk=empty_rows(k),
            dv=empty_rows(v),
            dg=v.new_empty(v.shape[:3], dtype=ctx.gate_dtypes[0]) if g is None else empty_rows(g),
            dbeta=v.new_empty(v.shape[:3], dtype=ctx.gate_dtypes[1]),
            dskips=None if skip is None else v.new_empty(len(prepared[0]), dtype=torch.float32),
            dinitial=empty_rows(initial, torch.float32) if ctx.needs_input_grad[6] else None,
        )
        inputs, dense_do = Inputs(q, k, v, skip, initial, starts), v.new_zeros(v.shape) if do is None else do
        recurrence_backward(inputs, g, Prepared(*prepared), edges, dense_do, dfinal, out, ctx.normalize)
        # The final state depends on every input but the queries and the skip.
        dskip = None if out.dskips is None or do is None else out.dskips.view(-1, len(skip)).sum(0)
        return None if do is None else out.dq, out.dk, out.dv, out.dg, out.dbeta, dskip, out.dinitial
