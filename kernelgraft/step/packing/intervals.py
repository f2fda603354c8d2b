"""Read an attention mask as intervals: for each key, the first query that sees it and the one after the last.

They are on the host, as [2, rows, width], and count from the row's start. Those of padded keys mean nothing.
"""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.code import is_stock
from ...graft.fallbacks import Code
from ...swaps.packed_batch import CannotPack
from .tokens import Tokens

MASKING = "transformers.masking_utils"
# A dense mask is read in slices of about so many elements.
_SLICE = 2**26


def of_runs(ids: numpy.ndarray) -> numpy.ndarray:
    """Neighbours with the same id see each other."""
    columns, width = numpy.arange(ids.shape[1]), ids.shape[1]
    starts = numpy.diff(ids, prepend=ids[:, :1] - 1) != 0
    first = numpy.maximum.accumulate(starts * columns, 1)
    ends = numpy.where(numpy.roll(starts, -1, 1), columns + 1, width)
    return numpy.stack((first, numpy.minimum.accumulate(ends[:, ::-1], 1)[:, ::-1]))


def _conditions(function: Any, positions: numpy.ndarray) -> Iterator[Any]:
    """The intervals of each condition that a key must meet to be seen. None for one that we do not know."""
    if not is_stock(function, MASKING):
        yield None
        return
    name, width = function.__qualname__.partition(".")[0], positions.shape[1]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    settings, keys = {variable: cell.cell_contents for variable, cell in cells}, numpy.arange(width)
    if name == "and_masks":
        for part in settings["mask_functions"]:
            yield from _conditions(part, positions)
    elif name == "remap_positions_for_packed_sequence":
        # Inside a document, positions differ as indices do.
        yield from _conditions(settings["mask_function"], settings["position_ids"].cpu().numpy())
    elif name == "causal_mask_function":
        yield keys, width
    elif name == "sliding_window_overlay":
        yield 0, keys + settings["sliding_window"]
    elif name == "sliding_window_bidirectional_overlay":
        yield keys - settings["sliding_window"], keys + settings["sliding_window"] + 1
    elif name == "chunked_overlay":
        yield of_runs((positions - settings["left_padding"].cpu().numpy()[:, None]) // settings["chunk_size"])
    elif name == "packed_sequence_mask_function":
        yield of_runs(settings["packed_sequence_mask"].cpu().numpy())
    elif name != "bidirectional_mask_function":
        yield None


def common(tokens: Tokens, *conditions: Any) -> numpy.ndarray:
    """The intervals in which all of the conditions hold. Each is a first and a last, or arrays of them."""
    intervals = numpy.zeros((2, *tokens.real.shape), numpy.int64)
    intervals[1] = tokens.real.shape[1]
    for first, last in conditions:
        numpy.maximum(intervals[0], first, out=intervals[0])
        numpy.minimum(intervals[1], last, out=intervals[1])
    return intervals


def of_function(function: Any, tokens: Tokens) -> numpy.ndarray | None:
    """From the parts of Transformers' mask function, without building the mask. None if one is unknown."""
    conditions = list(_conditions(function, numpy.arange(tokens.real.shape[1])[None]))
    return None if any(condition is None for condition in conditions) else common(tokens, *conditions)


def of_dense(mask: Tensor, tokens: Tokens) -> numpy.ndarray:
    """From a mask that is true, or zero, where a query sees a key. It costs a host sync."""
    rows, width = tokens.real.shape
    if mask.shape not in ((rows, 1, width, width), (1, 1, width, width)) or mask.requires_grad:
        raise CannotPack(Code.MASK, "its attention mask is not one constant for all heads")
    kept = torch.from_numpy(tokens.kept).to(mask.device)[..., None]
    queries, found = torch.arange(width, device=mask.device)[:, None], []
    for part in mask[:, 0].split(max(_SLICE // (rows * width), 1), 2):
        seen = (part == 0 if part.is_floating_point() else part) & kept
        first, last = seen.view(torch.uint8).argmax(1), width - seen.flip(1).view(torch.uint8).argmax(1)
        last *= seen.any(1)
        other = seen != ((first[:, None] <= queries) & (queries < last[:, None]) & kept)
        if part.is_floating_point():
            other |= ~(seen | (part <= torch.finfo(part.dtype).min / 2)) & kept
        found.append(torch.stack((first, last, other.any(1))))
    first, last, other = intervals = torch.cat(found, 2).cpu().numpy()
    columns = numpy.arange(width)
    if other.any() or (tokens.real & ((first > columns) | (last <= columns))).any():
        raise CannotPack(Code.MASK, "its attention mask does not show each key to one run of queries")
    if last[~tokens.real].any():
        raise CannotPack(Code.MASK, "its attention mask does not hide the padding")
    return intervals[:2]


def packed(intervals: numpy.ndarray, tokens: Tokens, size: int) -> numpy.ndarray:
    """As `packed_attention` takes them. The tokens that fill the batch up to `size` meet no other."""
    width = tokens.real.shape[1]
    before = numpy.cumsum(numpy.append(0, tokens.kept), dtype=numpy.int32)
    seen_by = numpy.tile(numpy.arange(size, dtype=numpy.int32), (2, 1))
    keys = numpy.flatnonzero(tokens.real)
    seen_by[:, before[keys]] = before[intervals.reshape(2, -1)[:, keys] + keys // width * width]
    return seen_by


def documents_in(seen_by: numpy.ndarray) -> tuple[tuple[int, ...], bool]:
    """The lengths of the runs of tokens that see only each other, and whether each is plainly causal."""
    tokens = numpy.arange(seen_by.shape[1])
    reach = numpy.maximum.accumulate(numpy.maximum(seen_by[1], tokens + 1))
    earliest = numpy.minimum.accumulate(seen_by[0, ::-1])[::-1]
    ends = numpy.append(tokens[1:][(reach[:-1] == tokens[1:]) & (earliest[1:] == tokens[1:])], len(tokens))
    lengths = numpy.diff(ends, prepend=0)
    return tuple(lengths.tolist()), numpy.array_equal(seen_by, (tokens, ends.repeat(lengths)))
