"""Let `DataParallel` gather its replicas' outputs with no read of their padding, and no whole logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.torch_private import wrap_gather
from ...tracking.tensor import Tracked
from .lazy_logits import lazy_logits, whole_logits


def _joined_logits(parts: Sequence[Any]) -> Tensor | None:
    """The first replica's head on the hidden states of all, if each part is just its head's result."""
    found = [x for x in map(whole_logits, parts) if x is not None and not x.head.is_observed()]
    if len(found) < len(parts) or len({(x.transform, x.dtype, x.rows.shape[1:]) for x in found}) > 1:
        return None
    first = found[0]
    hidden = torch.cat([x.head.hidden.to(first.head.hidden.device) for x in found])
    logits = first.transform.of(lazy_logits(first.head.on(hidden)))
    return logits.to(first.dtype).view(-1, *parts[0].shape[1:])


def _gather(gather: Callable[..., Tensor], device: Any, dim: int, *parts: Tensor) -> Tensor:
    if not any(isinstance(x, Tracked) for x in parts):
        return gather(device, dim, *parts)
    logits = _joined_logits(parts) if dim == 0 else None
    if logits is not None:
        return logits.to(device)
    return torch.cat([torch.atleast_1d(x).to(device) for x in parts], dim)


@functools.cache
def install() -> None:
    """For the whole process. Plain tensors are gathered as before."""
    wrap_gather(_gather)
