"""Packed attention in plain PyTorch, a block of queries at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.function import REFERENCE_BLOCK, checkpointed
from ...runtime.rows import upcast

# Odd multipliers of the hash from which dropout draws.
MIX_A, MIX_B = 0x2C1B3C6D, 0x297A2D39


class Options(NamedTuple):
    scale: float
    softcap: float | None
    dropout: float
    window: int | None


def dropout_terms(dropout: float) -> tuple[int, float]:
    """The least int32 draw that keeps a weight, and the factor of a weight that is kept."""
    return (int(dropout * 2**32) - 2**31, 1 / (1 - dropout)) if dropout < 1 else (0, 0.0)


def _hashed(x: Tensor) -> Tensor:
    for multiplier in (MIX_A, MIX_B, MIX_A):
        x = (x ^ (x >> 15 & 0x1FFFF)) * multiplier
    return x


def _draws(seed: Tensor, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """The kernels' draws for dropout, [heads, queries, keys]."""
    of_heads = _hashed(seed[0] + torch.arange(heads, dtype=torch.int32, device=seed.device))
    x = (_hashed(of_heads[:, None] + queries)[..., None] ^ _hashed(seed[1] + keys)) * MIX_B
    return (x ^ (x >> 15 & 0x1FFFF)) * MIX_A


def reference(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, seen_by: Tensor, positions: Tensor | None,
    seed: Tensor | None, options: Options, *, rounded: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """With `rounded`, the gradients err as FlashAttention's do, which are taken from the rounded output."""
    (n_tokens, heads, _), (scale, softcap, dropout, window) = q.shape, options
    tokens = torch.arange(n_tokens, dtype=torch.int32, device=q.device)
    places = tokens if positions is None else positions

    def attend(q: Tensor, k: Tensor, v: Tensor, queries: Tensor) -> Tensor:
        seen = (seen_by[0] <= queries[:, None]) & (queries[:, None] < seen_by[1])
        if window is not None:
            seen &= (places[queries, None] - places).abs() < window
        scores = torch.einsum("igrd,jgd->grij", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        # Without sinks, this one takes the weight of a query that sees no key.
        sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
        sink = sink.clamp(min=torch.finfo(sink.dtype).min)[:, None, None].expand(-1, len(q), 1)
        logits = torch.cat((scores.where(seen, -torch.inf), sink), -1)
        weights = logits.softmax(-1)[..., :-1]
        if seed is not None:
            threshold, boost = dropout_terms(dropout)
            weights = weights * (_draws(seed, heads, queries, tokens) >= threshold) * boost
        # A weight of zero would not hide a value that is not finite.
        finite = v.isfinite()
        out = torch.einsum("grij,jgd->igrd", weights.unflatten(0, (k.shape[1], -1)), v.where(finite, 0))
        if rounded is not None:
            # An error in a query's `dout · out` acts as a gradient of its log-sum-exp would.
            lse = logits.logsumexp(-1).T.reshape(*out.shape[:-1], 1)
            out = out + (lse - lse.detach()) * (out - rounded(out)).detach()
        sees_nan = seen.to(v.dtype) @ (~finite.all(-1)).to(v.dtype) > 0
        return (out + torch.where(sees_nan, torch.nan, 0)[..., None, None]).flatten(1, 2)

    with without_autocast(q):
        k, v = upcast(k), upcast(v)
        if n_tokens <= REFERENCE_BLOCK:
            return attend(upcast(q), k, v, tokens).to(q.dtype).contiguous()
        blocks = zip(upcast(q).split(REFERENCE_BLOCK), tokens.split(REFERENCE_BLOCK), strict=True)
        return torch.cat([checkpointed(attend, rows, k, v, own) for rows, own in blocks]).to(q.dtype)
