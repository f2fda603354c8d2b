"""The gated delta rule as a function and a module."""

import torch
from torch import Tensor, nn

from ...runtime.device import autocast_dtype, uses_kernels
from ...runtime.rows import check_document_starts, check_shape, dense
from ..recurrence.autograd import RecurrenceFunction
from ..recurrence.layout import MAX_KEY_SIZE
from ..recurrence.reference import reference

OP = "gated_delta_rule"


def _check(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> None:
    if k.ndim != 4 or v.ndim != 4 or k.shape[:2] != v.shape[:2] or 0 in (*k.shape[2:], *v.shape[2:]):
        raise ValueError(
            f"{OP}: expected k and v of shape [batch, tokens, heads, size], "
            f"but got {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if v.shape[2] % k.shape[2]:
        raise ValueError(f"{OP}: {v.shape[2]} value heads cannot share {k.shape[2]} key heads evenly")
    if k.shape[3] > MAX_KEY_SIZE:
        raise ValueError(f"{OP}: keys may have at most {MAX_KEY_SIZE} elements, but have {k.shape[3]}")
    check_shape(OP, "q", q, k.shape)
    check_shape(OP, "g", g, (*v.shape[:3], k.shape[3]) if g.ndim == 4 else v.shape[:3])
    check_shape(OP, "beta", beta, v.shape[:3])
    check_shape(OP, "initial_state", state, (v.shape[0], v.shape[2], k.shape[3], v.shape[3]))


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize: bool = True,
    document_starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like `v`, and the final state, [batch, heads, key size, value size] in float32.

    `v` is [batch, tokens, heads, value size]. `q` and `k` are [batch, tokens, key heads, key size], and
    neighbouring heads share a key head. `g`, the log of the decay, and `beta` are [batch, tokens, heads].
    For a decay of its own in each channel of the keys, as in KDA, `g` is [batch, tokens, heads, key size].
    `normalize` gives queries and keys unit length. `scale` then multiplies the queries, by default with
    1 / √(key size). Where `document_starts`, [batch, tokens], is True, the state starts again from zero.
    """
    _check(q, k, v, g, beta, initial_state)
    check_document_starts(OP, document_starts, v)
    launches = uses_kernels(OP, q, k, v, g, beta, initial_state)
    dtype = autocast_dtype(v) or torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    scale = k.shape[3] ** -0.5 if scale is None else float(scale)
    if g.ndim == 4 and k.shape[2] != v.shape[2]:
        # Once decayed, each head's keys are its own.
        q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    run = RecurrenceFunction.apply if launches else reference
    q, k, v, starts = q.to(dtype), k.to(dtype), v.to(dtype), dense(document_starts)
    return run(q, k, v, g, beta, None, initial_state, starts, scale, normalize, True)


class GatedDeltaRule(nn.Module):
    """`gated_delta_rule` as a module."""

    def __init__(self, *, scale: float | None = None, normalize: bool = True) -> None:
        super().__init__()
        self.scale = scale
        self.normalize = normalize

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        *,
        document_starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tensors = q, k, v, g, beta, initial_state
        return gated_delta_rule(
            *tensors, scale=self.scale, normalize=self.normalize, document_starts=document_starts
        )

    def extra_repr(self) -> str:
        return f"scale={self.scale}, normalize={self.normalize}"
