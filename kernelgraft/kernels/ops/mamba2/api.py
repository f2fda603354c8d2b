"""Mamba-2's scan as a function and a module."""

import math

import torch
from torch import Tensor, nn

from ...runtime.device import autocast_dtype, uses_kernels
from ...runtime.rows import check_document_starts, check_shape, dense
from ..recurrence.autograd import RecurrenceFunction
from ..recurrence.layout import MAX_KEY_SIZE
from ..recurrence.reference import reference as chunked
from .reference import reference

OP = "mamba2_scan"
MAX_STATE_SIZE = MAX_KEY_SIZE


def _check(x: Tensor, b: Tensor, dt_limit: tuple[float, float]) -> None:
    if x.ndim != 4 or b.ndim != 4 or x.shape[:2] != b.shape[:2] or 0 in (*x.shape[2:], *b.shape[2:]):
        raise ValueError(
            f"{OP}: expected x of shape [batch, tokens, heads, size] and B of shape "
            f"[batch, tokens, groups, state size], but got {tuple(x.shape)} and {tuple(b.shape)}"
        )
    if x.shape[2] % b.shape[2]:
        raise ValueError(f"{OP}: {x.shape[2]} heads cannot share {b.shape[2]} groups evenly")
    if b.shape[3] > MAX_STATE_SIZE:
        raise ValueError(f"{OP}: the state size may be at most {MAX_STATE_SIZE}, but is {b.shape[3]}")
    if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"{OP}: dt_limit must be a lowest and a highest value, but is {dt_limit}")


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    document_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like `x`, and the final state, [batch, heads, size, state size] in float32.

    `x` is [batch, tokens, heads, size]. `B` and `C` are [batch, tokens, groups, state size], and neighbouring
    heads share a group. `dt` is [batch, tokens, heads]. It gets its bias, then the softplus, and then the
    limits. `A`, which is not positive, the skip term's factor `D` and `dt_bias` are [heads].
    Where `document_starts`, [batch, tokens], is True, the state starts again from zero.
    """
    _check(x, B, dt_limit)
    check_shape(OP, "C", C, B.shape)
    check_shape(OP, "dt", dt, x.shape[:3])
    for name, per_head in (("A", A), ("D", D), ("dt_bias", dt_bias)):
        check_shape(OP, name, per_head, x.shape[2:3])
    check_shape(OP, "initial_state", initial_state, (x.shape[0], *x.shape[2:], B.shape[3]))
    check_document_starts(OP, document_starts, x)
    launches = uses_kernels(OP, x, dt, A, B, C, D, dt_bias, initial_state)
    dtype = autocast_dtype(x) or torch.promote_types(torch.promote_types(B.dtype, C.dtype), x.dtype)
    run = RecurrenceFunction.apply if launches else chunked
    x, b, c, starts = x.to(dtype), B.to(dtype), C.to(dtype), dense(document_starts)
    return reference(x, dt, A, b, c, D, dt_bias, initial_state, starts, dt_softplus, dt_limit, run)


class Mamba2Scan(nn.Module):
    """`mamba2_scan` as a module."""

    def __init__(self, *, dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, math.inf)) -> None:
        super().__init__()
        self.dt_softplus = dt_softplus
        self.dt_limit = dt_limit

    def forward(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        initial_state: Tensor | None = None,
        *,
        document_starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tensors = x, dt, A, B, C, D, dt_bias, initial_state
        return mamba2_scan(
            *tensors, dt_softplus=self.dt_softplus, dt_limit=self.dt_limit, document_starts=document_starts
        )

    def extra_repr(self) -> str:
        return f"dt_softplus={self.dt_softplus}, dt_limit={self.dt_limit}"
