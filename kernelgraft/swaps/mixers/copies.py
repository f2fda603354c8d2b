"""Avoid the copies that a mixer makes when it splits off zero tokens.

For speculative decoding, upstream splits a call's last tokens off each input, and joins their outputs on
again. Every other call has no such tokens, and still copies the output, and the gradient of each input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...graft.proxy import Proxy
from ...graft.rebind import helpers_in
from ...graft.swap import Forward


def _tensor_split(x: Tensor, places: Any, dim: int = 0) -> tuple[Tensor, ...]:
    if type(places) is list and places == [x.shape[dim]]:
        return x, x.narrow(dim, 0, 0)
    return torch.tensor_split(x, places, dim)


def _cat(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if len(tensors) == 1 and "out" not in kwargs:
        return tensors[0].contiguous()
    return torch.cat(list(tensors), *args, **kwargs)


def without_needless_copies(forward: Forward) -> dict[str, Any]:
    """The names to rebind in `forward`, so that it makes no such copies."""
    uses_torch = helpers_in(forward, "torch".__eq__).get("torch") is torch
    return {"torch": Proxy(torch, tensor_split=_tensor_split, cat=_cat)} if uses_torch else {}
