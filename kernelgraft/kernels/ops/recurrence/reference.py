"""The chunked formulas in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.function import REFERENCE_BLOCK, checkpointed
from ...runtime.rows import upcast

NORM_EPS = 1e-6
# With a decay for each channel, every pair of a chunk's tokens has a key's worth of decays.
CHUNK, CHUNK_FOR_CHANNELS = 64, 16


def _pairs(left: Tensor, right: Tensor, decay: Tensor) -> Tensor:
    """The products of all pairs of rows, under a `decay` of shape [..., rows, rows, 1 or channels]."""
    if decay.shape[-1] == 1:
        return left @ right.mT * decay[..., 0]
    return (left[..., None, :] * right[..., None, :, :] * decay).sum(-1)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    state: Tensor | None,
    starts: Tensor | None,
    scale: float,
    normalize: bool,
    solves: bool,
) -> tuple[Tensor, Tensor]:
    dtype, group = v.dtype, v.shape[2] // k.shape[2]
    v = upcast(v).transpose(1, 2)
    g, chunk = (g[..., None], CHUNK) if g.ndim == 3 else (g, CHUNK_FOR_CHANNELS)
    q, k, g, beta = (x.to(v.dtype).transpose(1, 2) for x in (q, k, g, beta[..., None]))
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS) for x in (q, k))
    q, k = (x.repeat_interleave(group, 1) for x in (q * scale, k))
    state = v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3]) if state is None else state.to(v.dtype)
    starts = torch.zeros_like(beta[:, :1], dtype=torch.bool) if starts is None else starts[:, None, :, None]
    g = g.masked_fill(starts, 0)

    outputs = [v[:, :, :0]]
    with without_autocast(v):
        for start in range(0, v.shape[2], chunk):
            qs, ks, vs, gs, betas, news = (x[:, :, start : start + chunk] for x in (q, k, v, g, beta, starts))
            gamma, document = gs.cumsum(2), news.cumsum(2)
            linked = (document == document.mT).tril()[..., None]
            decay = (gamma[:, :, :, None] - gamma[:, :, None]).masked_fill(~linked, -torch.inf).exp()
            e, f = gamma.exp() * (document == 0), decay[:, :, -1]
            u = betas * vs
            if solves:
                system, rest = betas * _pairs(ks, ks, decay).tril(-1), betas * (vs - (e * ks) @ state)
                u = torch.linalg.solve_triangular(system, rest, upper=False, unitriangular=True)
            outputs.append((e * qs) @ state + _pairs(qs, ks, decay) @ u)
            state = e[:, :, -1:].mT * state + (f * ks).mT @ u
    o = torch.cat(outputs, 2)
    o = o if skip is None else o + skip.to(v.dtype)[:, None, None] * v
    return o.transpose(1, 2).to(dtype), state


def reference_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Any, state: Any, starts: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    outputs = []
    for first in range(0, max(1, q.shape[1]), REFERENCE_BLOCK):
        tokens = slice(first, first + REFERENCE_BLOCK)
        *own, own_starts = (x if x is None else x[:, tokens] for x in (q, k, v, g, beta, starts))
        output, state = checkpointed(reference, *own, skip, state, own_starts, *rest)
        outputs.append(output)
    return torch.cat(outputs, 1), state
