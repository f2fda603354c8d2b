"""From Mamba-2's terms to those of `recurrence`. The steps are few, so PyTorch makes them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import widened
from ..recurrence import reference as chunked


class Stepping(NamedTuple):
    """What is done to dt + dt_bias."""

    softplus: bool
    lowest: float
    highest: float


def scan_by(
    recurrence: Callable[..., tuple[Tensor, Tensor]],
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
    step = widened(dt) if dt_bias is None else dt + widened(dt_bias)
    step = (F.softplus(step) if stepping.softplus else step).clamp(stepping.lowest, stepping.highest)
    state = None if state is None else state.mT
    y, state = recurrence(c, b, x, step * a, step, skip, state, starts, 1.0, False, False)
    return y, state.mT.contiguous()


reference = functools.partial(scan_by, chunked.reference)
