"""Find the rows of a batch that begin alike, and lay them out as a tree in which each prefix stands once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import transformers
from ...swaps.children import SHARDING
from ...swaps.packed_batch import CannotPack
from ..call import IMAGE_POSITIONS, Call
from ..modules import check_known, modules_in, name_of
from .survey import BY_TOKEN, Attention, Packable, embeddings_of
from .tokens import Tokens

# A tree's attention launches otherwise, and so needs graphs of its own.
MIN_SHARED_SHARE = 1 / 10
# Beside the tokens, these must agree.
_BY_TOKEN = ("position_ids", "token_type_ids", "per_layer_inputs")
_OTHER_MASK = "its mask is more than causal with a window"


class CannotShare(CannotPack):
    """A pass has met something that a tree cannot hold, and must start again with its rows apart."""


def drops_out() -> CannotShare:
    return CannotShare(Code.DROPOUT, "it has dropout or other noise, which must differ from row to row")


@dataclass
class Tree:
    """The packed tokens in depth-first order, so that a token's descendants follow it."""

    # For each, its index in the flattened padded batch, and the first token that does not descend from it.
    indices: numpy.ndarray
    ends: numpy.ndarray
    # How many tokens, from it on, come before the next fork. More than the batch's width if none does.
    to_fork: numpy.ndarray
    # For each position of the padded batch, the token that stands for it. That of the padding means nothing.
    sources: numpy.ndarray


def tree_of(tokens: Tokens) -> Tree | None:
    """None if too little is shared."""
    if tokens.ids is None or tokens.has_documents or tokens.has_gaps:
        return None
    ids, (rows, width) = numpy.where(tokens.kept, tokens.ids * 2 + tokens.real, -(2**40)), tokens.real.shape
    # In any sorted order, a row has the most in common with a neighbour.
    order = sorted(range(rows), key=lambda row: ids[row].tobytes())
    same = ids[order[1:]] == ids[order[:-1]]
    common = numpy.append(0, numpy.where(same.all(1), width, same.argmin(1)))
    columns = numpy.arange(width)
    own = tokens.kept[order] & (columns >= common[:, None])
    if own.sum() > (1 - MIN_SHARED_SHARE) * tokens.kept.sum():
        return None
    sources = numpy.where(own, own.cumsum().reshape(own.shape) - 1, 0)
    ends, forks = numpy.tile(own.sum(1).cumsum()[:, None], width), numpy.full(own.shape, 2 * width)
    for row in range(1, rows):
        sources[row, : common[row]] = sources[row - 1, : common[row]]
    for row in reversed(range(1, rows)):
        shared = slice(common[row])
        ends[row - 1, shared] = ends[row, shared]
        forks[row - 1, shared] = numpy.minimum(forks[row, shared], common[row])
    places = numpy.array(order)[:, None] * width + columns
    return Tree(places[own], ends[own], (forks - columns)[own], sources[numpy.argsort(order)].ravel())


def _check_all_else_agrees(call: Call, tree: Tree, tokens: Tokens) -> None:
    """Compare each shared position with the one that stands for it, in everything but the token's id."""
    others = [call.given[name] for name in _BY_TOKEN if call.given.get(name) is not None]
    others += [call.inputs] * (call.inputs.ndim == 3)
    if not others:
        return
    kept = numpy.flatnonzero(tokens.kept)
    pairs = torch.from_numpy(numpy.stack((kept, tree.indices[tree.sources[kept]]))).to(call.inputs.device)
    for x in others:
        # M-RoPE's positions have their axes first.
        x = x.movedim(0, 2) if x.ndim == 3 and not x.is_floating_point() else x
        if len(x) > 1 and not torch.equal(*x.to(pairs.device).flatten(0, 1)[pairs]):
            raise quiet(
                Code.ARGUMENT, "its rows begin with the same tokens, but differ in positions or types"
            )


def check_model(layers: list[Packable]) -> None:
    if any(layer.has_recurrence for layer in layers):
        raise quiet(Code.MODULE, "its recurrence cannot go on from a shared state")
    if any(layer.attention is Attention.PADDED for layer in layers):
        raise quiet(Code.MODULE, "its attention needs whole rows")
    if not all(layer.is_causal for layer in layers):
        raise quiet(Code.MASK, "its tokens see later ones")


def check_embeddings(decoder: nn.Module, reader: Reader) -> None:
    """Raise unless the embeddings treat each token alone, so that rows may be joined or widened."""
    for embedding in embeddings_of(decoder):
        for module in modules_in(embedding, reader):
            check_known(module, reader, BY_TOKEN)
            if reader.is_hooked(module, besides=(*transformers.HARMLESS_HOOKS, *SHARDING)):
                raise quiet(Code.HOOK, f"its {name_of(module)} has a hook, which may tell the rows apart")


def check_call(call: Call, tree: Tree, tokens: Tokens, masks: Iterable[numpy.ndarray]) -> None:
    """Raise unless the rows that `tree` joins would give the same results, and need only one gradient."""
    chunk = getattr(call.decoder.config, "attention_chunk_size", None) or call.shape[1]
    if call.setting("is_causal") is False or chunk < call.shape[1]:
        raise quiet(Code.MASK, _OTHER_MASK)
    for intervals in masks:
        has_window(intervals, tokens, window_of(call.decoder.config))
    if call.mode.has_gradients and any(x.requires_grad for x in call.tensors):
        raise quiet(Code.ARGUMENT, "it is given embeddings, of which each row needs its own gradient")
    if call.given.get(IMAGE_POSITIONS) is not None:
        raise quiet(Code.ARGUMENT, "it adds image features between its layers")
    _check_all_else_agrees(call, tree, tokens)


def window_of(config: Any) -> int | None:
    return getattr(config, "sliding_window", None) or None


def has_window(intervals: numpy.ndarray, tokens: Tokens, window: int | None) -> bool:
    """Whether a causal mask has `window`, or else none. Raises `CannotShare` for any other mask."""
    columns = numpy.arange(tokens.real.shape[1])
    ends = numpy.where(tokens.real, columns + 1, 0).max(1)[:, None]
    first, last = intervals[0], numpy.minimum(intervals[1], ends)
    if ((first == columns) | ~tokens.real).all():
        for size in (None, window):
            expected = ends if size is None else numpy.minimum(columns + size, ends)
            if ((last == expected) | ~tokens.real).all():
                return size is not None
    raise CannotShare(Code.MASK, _OTHER_MASK)


def intervals_in(tree: Tree, tokens: Tokens, window: int | None, size: int) -> numpy.ndarray:
    """As `packed_attention` takes them. Beyond a fork, a window is the op's own test on the columns."""
    seen_by, count = numpy.tile(numpy.arange(size, dtype=numpy.int32), (2, 1)), len(tree.indices)
    own, last = seen_by[0, :count], tree.ends
    if window is not None:
        last = numpy.where(window <= tree.to_fork, numpy.minimum(own + window, last), last)
    seen_by[1, :count] = numpy.where(tokens.real.ravel()[tree.indices], last, own)
    return seen_by
