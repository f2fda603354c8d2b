"""The reference for a packed batch: upstream's PyTorch code lets documents leak, so it gets one at a time."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...graft.rebind import helper_of, plain_function, rebind
from ...graft.swap import Forward, Part, Recognition, Swap
from .documents import BOUNDARIES, by_name, document_starts


def each_document_alone(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    x, named = by_name(args, kwargs)
    starts, mask = document_starts(x, named), named.get("attention_mask")
    if starts is None or not starts[:, 1:].any():
        return inner(module, *args, **{k: v for k, v in kwargs.items() if k not in BOUNDARIES})
    rows = []
    for row, flags in enumerate(starts):
        edges = [0, *(flags[1:].nonzero()[:, 0] + 1).tolist(), len(flags)]
        spans = [(slice(row, row + 1), slice(*pair)) for pair in itertools.pairwise(edges)]
        pieces = [inner(module, x[s], attention_mask=None if mask is None else mask[s]) for s in spans]
        # Older Falcon-H1 layers drop the axis of a single token.
        rows.append(torch.cat([piece.reshape(1, -1, piece.shape[-1]) for piece in pieces], 1))
    return torch.cat(rows)


@dataclass(frozen=True)
class SeparateDocumentsSwap(Swap):
    switch = "linear_attention"
    kernel = "none"

    # The helpers that could send their calls to another package.
    helpers: tuple[str, ...] = ()

    def rebound(self, forward: Forward) -> Forward:
        return rebind(forward, {name: plain_function(helper_of(forward, name)) for name in self.helpers})

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return each_document_alone
