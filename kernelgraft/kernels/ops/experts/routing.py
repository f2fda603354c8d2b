"""Which row each choice of each token gets."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    # [tokens, k]: each choice's row, or its complement for a choice of no expert.
    slots: Tensor
    # [experts]: where each expert's rows end.
    ends: Tensor
    # [tokens · k]: each row's choice, as token · k + which.
    order: Tensor


def route(op: str, choices: Tensor, experts: int) -> Routing:
    if choices.ndim != 2 or choices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{op}: expected integers of shape [tokens, k], but got {choices.dtype} "
            f"of shape {tuple(choices.shape)}"
        )
    # A radix sort's passes grow with the width of its keys.
    dtype = torch.int16 if experts < 2**15 else torch.int32
    flat = choices.flatten()
    keys, order = torch.where(flat < 0, experts, flat.clamp(max=experts)).to(dtype).sort(stable=True)
    places = torch.arange(flat.shape[0], dtype=torch.int32, device=flat.device)
    slots = torch.empty_like(places).scatter_(0, order, torch.where(keys < experts, places, ~places))
    names = torch.arange(experts, dtype=dtype, device=flat.device)
    ends = torch.searchsorted(keys, names, right=True, out_int32=True)
    return Routing(slots.view(choices.shape), ends, order)
