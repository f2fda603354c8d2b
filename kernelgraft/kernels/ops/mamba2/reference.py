"""From Mamba-2's terms to those of `recurrence`. The steps are few, so PyTorch makes them."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import upcast
from ..recurrence import reference as chunked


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
    softplus: bool,
    limits: tuple[float, float],
    recurrence: Callable[..., tuple[Tensor, Tensor]] = chunked.reference,
) -> tuple[Tensor, Tensor]:
    """The scan in plain PyTorch, unless `recurrence` is the autograd function's."""
    step = upcast(dt) if dt_bias is None else dt + upcast(dt_bias)
    step = (F.softplus(step) if softplus else step).clamp(float(limits[0]), float(limits[1]))
    state = None if state is None else state.mT
    y, state = recurrence(c, b, x, step * a, step, skip, state, starts, 1.0, False, False)
    return y, state.mT.contiguous()
