"""The keys and values of one generation, in pages of one token.

Rows that begin alike share pages. Whenever the free pages run out, those that some row can still see move to
new tensors. So memory follows the tokens that were made, less those of ended rows and those behind a window.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.libraries import generation
from ...kernels.ops.attention.paged import Pages

# Each row gets free pages for this many tokens, or for this share of those that it has made.
FEWEST_FREE, FREE_SHARE = 64, 1 / 4


class Table:
    """The page of each row and column, or −1, for the layers that keep the same tokens."""

    def __init__(self, pages: numpy.ndarray, window: int) -> None:
        self.pages, self.window = pages, window
        self.on_device = torch.empty(0)

    def first_kept(self, column: int) -> int:
        return max(column - self.window + 1, 0) if self.window else 0

    def renumber(self, running: numpy.ndarray, column: int, free: int) -> tuple[numpy.ndarray, int]:
        """Returns the old pages that stay, in their new order, and the new count of pages."""
        old, first = self.pages, self.first_kept(column)
        seen = old[running, first:column]
        # The last entry stands for −1.
        is_kept = numpy.zeros(old.max() + 2, bool)
        is_kept[seen] = True
        kept, numbers = numpy.flatnonzero(is_kept[:-1]), is_kept.cumsum() - 1
        numbers[-1], count = -1, len(kept) + len(seen) * free
        self.pages = numpy.full((len(old), column + free), -1, numpy.int32)
        self.pages[running, first:column] = numbers[seen]
        self.pages[running, column:] = numpy.arange(len(kept), count).reshape(len(seen), free)
        return kept, count


def _in_order(rows: int, tokens: int, column: int) -> numpy.ndarray:
    """The table of a layer of Transformers' cache, which has the last `tokens` of each row."""
    pages = numpy.arange(rows * tokens).reshape(rows, tokens)
    return numpy.pad(pages, ((0, 0), (column - tokens, 0)), constant_values=-1)


class PagedCache:
    """It takes the keys and values out of `cache`, which is Transformers', and has had `column` columns.

    After a packed prefill, `sources` has the token in that cache for each row and column, or −1.
    `make_room` is told how many bytes are about to be taken.
    """

    def __init__(
        self, cache: Any, pages: Mapping[int, Pages], column: int, sources: numpy.ndarray | None,
        make_room: Callable[[int], None],
    ) -> None:  # fmt: skip
        self.cache, self.pages, self.make_room = cache, pages, make_room
        self.prompt = self.limit = column
        self.tables: dict[int, Table] = {}
        self.tensors: dict[int, list[Tensor]] = {}
        by_window: dict[int, Table] = {}
        for index, own in pages.items():
            layer = cache.layers[index]
            window = generation.window_of(layer) if sources is None else own.window or own.chunk
            if window not in by_window:
                table = (
                    _in_order(len(layer.keys), layer.keys.shape[2], column)
                    if sources is None
                    else sources.copy()
                )
                by_window[window] = Table(table, window)
            self.tables[index] = by_window[window]
            self.tensors[index] = [layer.keys.transpose(1, 2), layer.values.transpose(1, 2)]
            layer.keys, layer.values = (x.new_empty(0) for x in self.tensors[index])

    def reserve(self, running: numpy.ndarray, column: int, remaining: int) -> None:
        """See to it that each row in `running` has a page for `column`."""
        if column < self.limit:
            return
        free = max(min(max(FEWEST_FREE, int(FREE_SHARE * (column - self.prompt))), remaining), 1)
        for table in dict.fromkeys(self.tables.values()):
            layers = [index for index, own in self.tables.items() if own is table]
            olds = [self.tensors[index] for index in layers]
            kept, count = table.renumber(running, column, free)
            dtype = self.pages[layers[0]].dtype or olds[0][0].dtype
            sizes = [count * x[0, 0].numel() * dtype.itemsize for old in olds for x in old]
            self.make_room(sum(sizes) + max(sizes) - sum(x.nbytes for old in olds for x in old))
            device = olds[0][0].device
            places = torch.from_numpy(numpy.stack(divmod(kept, olds[0][0].shape[1]))).to(device)
            table.on_device = torch.from_numpy(table.pages).to(device)
            for index, old in zip(layers, olds, strict=True):
                with torch.inference_mode(False):
                    new = [x.new_empty((count, *x.shape[2:]), dtype=self.pages[index].dtype) for x in old]
                for before, after in zip(old, new, strict=True):
                    after[: len(kept)] = before[places[0], places[1]]
                old[:] = (x[None] for x in new)
                self.pages[index].point_at(new[0], new[1], table.on_device)
        self.limit = column + free

    def reorder(self, rows: numpy.ndarray, column: int) -> None:
        """Each row goes on from the tokens of one of `rows`, and keeps its own free pages."""
        for table in dict.fromkeys(self.tables.values()):
            table.pages[:, :column] = table.pages[rows, :column]
            if self.limit > self.prompt:
                table.on_device.copy_(torch.from_numpy(table.pages))

    def give_back(self, column: int) -> None:
        """Fill Transformers' cache again, with the tokens before `column`. No row may have lost its pages."""
        for index, table in self.tables.items():
            layer, tensors = self.cache.layers[index], self.tensors.pop(index)
            pages = torch.from_numpy(table.pages[:, table.first_kept(column) : column]).to(tensors[0].device)
            keys, values = (
                x[pages // x.shape[1], pages % x.shape[1]].transpose(1, 2).to(like.dtype).contiguous()
                for x, like in zip(tensors, (layer.keys, layer.values), strict=True)
            )
            self.pages[index].tensors = ()
            generation.set_keys(layer, keys, values, column)
