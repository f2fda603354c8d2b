"""The chunked formulas in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.rows import widened

CHUNK = 64


class Stepping(NamedTuple):
    """What is done to dt + dt_bias."""

    softplus: bool
    lowest: float
    highest: float


def reference(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    starts: Tensor | None,
    stepping: Stepping,
) -> tuple[Tensor, Tensor]:
    dtype, group = x.dtype, x.shape[2] // b.shape[2]
    x = widened(x).transpose(1, 2)
    b, c = (each.to(x.dtype).transpose(1, 2).repeat_interleave(group, 1) for each in (b, c))
    step = dt.to(x.dtype) if dt_bias is None else dt.to(x.dtype) + dt_bias.to(x.dtype)
    step = (F.softplus(step) if stepping.softplus else step).clamp(stepping.lowest, stepping.highest)
    g, step = ((each.transpose(1, 2)[..., None]) for each in (step * a.to(x.dtype), step))
    state = x.new_zeros(*x.shape[:2], x.shape[3], b.shape[3]) if state is None else state.to(x.dtype)
    starts = torch.zeros_like(g[:, :1], dtype=torch.bool) if starts is None else starts[:, None, :, None]
    g, written = g.masked_fill(starts, 0), step * x

    outputs = [x[:, :, :0]]
    with without_autocast(x):
        for start in range(0, x.shape[2], CHUNK):
            cs, bs, us, gs, news = (each[:, :, start : start + CHUNK] for each in (c, b, written, g, starts))
            gamma, document = gs.cumsum(2), news.cumsum(2)
            decay = (gamma - gamma.mT).masked_fill(~(document == document.mT).tril(), -torch.inf).exp()
            e, f = gamma.exp() * (document == 0), decay[:, :, -1:].mT
            outputs.append(e * (cs @ state.mT) + (cs @ bs.mT * decay) @ us)
            state = e[:, :, -1:] * state + (f * us).mT @ bs
    y = torch.cat(outputs, 2)
    y = y if skip is None else y + skip.to(x.dtype)[:, None, None] * x
    return y.transpose(1, 2).to(dtype), state
