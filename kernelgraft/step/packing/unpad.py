"""Decide whether a batch runs on its real tokens alone, and pack it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Watched
from ...graft.libraries import transformers
from ...graft.libraries.transformers import Implementation
from ...graft.records import parent_of
from ...kernels.runtime import device as hardware
from ...swaps.loss.fused import is_loss_only
from ...swaps.packed_batch import BATCH, CannotPack, PackedBatch
from ..call import Call
from ..state import SHARE, TRAINING, UNPAD, History, StepState
from . import prefixes
from .contents import Contents
from .masks import read_built
from .survey import Attention, Packable, survey
from .tokens import Tokens, given_masks

# Our kernel beats attention with a mask however little is dropped. Without it, this much must be.
MIN_DROPPED_SHARE = 1 / 8
# If the padding is read without a gradient, as for a logged mean, each step adds a padded forward pass.
MIN_DROPPED_SHARE_IF_READ = 1 / 2
# A call whose tensors are among these can be given more padding.
WIDENED = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def bucket(count: int, least_step: int = 64, sizes: int = 8) -> int:
    """`count` rounded up to one of so many `sizes` in each doubling."""
    step = max(least_step, (1 << count.bit_length()) // (2 * sizes))
    return -(-count // step) * step


@dataclass
class Packing:
    """How one call's batch reaches the layers."""

    tokens: Tokens
    layers: list[Packable]
    state: StepState
    # The intervals of the call's own masks, by their identity.
    masks: dict[int, numpy.ndarray] = field(default_factory=dict)
    # None while the layers get the padded batch, and we only watch whether the program reads the padding.
    batch: PackedBatch | None = None
    # Whether it is filled up, so that batches of about its size launch alike.
    is_bucket: bool = False
    # The smallest bucket that would hold it, where a larger one may be used.
    bucket: int = 0
    # The width of the rows that a model's own attention gets.
    width: int = 0
    # Whether attention must run on each document alone.
    by_document: bool = False
    # Where rows begin alike: the tree that they share, or why they cannot.
    tree: prefixes.Tree | None = None
    unshared: Unsupported | None = None
    # Whether a recurrence must leave a state for each row in the cache, and so gets its rows back.
    fills_cache: bool = False

    @property
    def packs(self) -> bool:
        return self.batch is not None

    @functools.cached_property
    def pads_attention(self) -> bool:
        return any(layer.attention is Attention.PADDED for layer in self.layers)

    @property
    def sizes(self) -> Hashable:
        """Equal for batches of one size that launch alike."""
        if self.is_bucket and self.pads_attention:
            return len(self.tokens.real), self.width
        if self.is_bucket:
            return self.tree is not None, self.batch is not None and self.batch.is_real is not None
        starts = self.tokens.starts
        return (
            self.tokens.kept.shape,
            self.tokens.kept.tobytes(),
            None if starts is None else starts.tobytes(),
        )

    @property
    def may_spread_nan(self) -> bool:
        """A recurrence separates documents by multiplying with zero, which a NaN survives."""
        return self.packs and any(layer.has_recurrence for layer in self.layers)

    def refuse(self, cause: CannotPack) -> None:
        """Remember that such a call cannot be packed."""
        if isinstance(cause, prefixes.CannotShare):
            self.state.disabled.setdefault(SHARE, quiet(cause.code, cause.reason))
        elif self.tokens.has_documents and not self.state.joins_documents and cause.code is Code.MASK:
            self.state.joins_documents = True
        else:
            self.state.disabled.setdefault(UNPAD, quiet(cause.code, cause.reason))


def check_padding_is_unread(history: History) -> None:
    if history.needs_padding:
        raise quiet(Code.PADDING_READ, "the program uses its outputs at padded positions")


def _check_padding(call: Call, tokens: Tokens, layers: list[Packable], can_rerun: bool) -> None:
    history = call.history
    check_padding_is_unread(history)
    pays_if_read = tokens.padding >= MIN_DROPPED_SHARE_IF_READ * tokens.real.size
    if (history.reads_often and not pays_if_read) or (history.reads and not can_rerun):
        raise quiet(Code.PADDING_READ, "the program reads its outputs at padded positions")
    # One evaluation tells nothing of the next: `predict` reads what `evaluate` left alone.
    is_evaluation = not call.mode.training and call.state.history(TRAINING).calls
    if is_evaluation and not can_rerun and not is_loss_only(parent_of(call.decoder)):
        raise quiet(Code.SHARDED, "an evaluation may read the padding, which one rank cannot compute alone")
    only_masks = not any(layer.has_recurrence or layer.attention is Attention.PADDED for layer in layers)
    if not only_masks and tokens.has_gaps:
        raise quiet(Code.PADDING_SIDE, "a row has padding between its tokens")
    if (reason := max(layer.needs_left_padding for layer in layers)) and tokens.has_left_padding:
        raise quiet(Code.PADDING_SIDE, reason)
    hides_padding = getattr(call.given.get("attention_mask"), "ndim", 0) == 2
    if not only_masks and not hides_padding and tokens.has_left_padding:
        raise quiet(Code.PADDING_SIDE, "under this form of mask, its recurrence reads the padding")


def _for_recurrence(batch: PackedBatch, tokens: Tokens, padded: PackedBatch | None) -> PackedBatch:
    """It starts at each row's first token, and where it would have started anew in the padded batch."""
    assert batch.indices is not None
    starts = (batch.indices[None] // batch.width).diff() != 0
    if tokens.padding > tokens.dropped:
        is_real = batch.pack(torch.from_numpy(tokens.real).to(starts.device, non_blocking=True))
        batch, starts = batch._replace(is_real=is_real), starts | ~is_real[:, :-1]
    starts = F.pad(starts, (1, 0))
    return batch._replace(
        starts=starts if padded is None or padded.starts is None else starts | batch.pack(padded.starts)
    )


def _pack(call: Call, packing: Packing, size: int) -> PackedBatch:
    tree, kept = packing.tree, numpy.flatnonzero(packing.tokens.kept)
    own = kept if tree is None else tree.indices
    indices = torch.from_numpy(numpy.pad(own, (0, size - len(own)), "edge"))
    batch = PackedBatch(indices.to(call.inputs.device, non_blocking=True), len(own), *call.shape)
    if tree is not None:
        places = kept[own[tree.sources[kept]] != kept]
        copies = torch.from_numpy(numpy.stack((places, tree.sources[places])))
        return batch._replace(copies=copies.to(call.inputs.device, non_blocking=True))
    if any(layer.has_recurrence for layer in packing.layers):
        return _for_recurrence(batch, packing.tokens, call.given.get(BATCH))
    return batch


def _spares_a_dense_mask(call: Call) -> bool:
    """Whether upstream would build one for full rows, or has. Its flash attentions are slower than ours."""
    local = (getattr(call.decoder.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        call.implementation is not Implementation.SDPA
        or any(isinstance(size, int) and 0 < size <= call.shape[1] for size in local)
        or any(len(mask.shape) == 4 for mask in given_masks(call))
    )


class Unpad:
    def __init__(self, contents: Watched[Contents]) -> None:
        self.layers, self.contents = Watched(survey), contents
        self.embeddings = Watched(prefixes.check_embeddings)

    def _can_widen(self, call: Call) -> bool:
        """NEFTune's noise, and some kinds of RoPE, depend on the rows' width."""
        try:
            self.embeddings.current(call.decoder)
        except Unsupported:
            return False
        tensors = {name for name, value in call.given.items() if isinstance(value, Tensor | dict)}
        return (
            tensors <= {*WIDENED, *transformers.FOR_THE_LOSS}
            and getattr(call.given.get("attention_mask"), "ndim", 0) == 2
            and not transformers.rescales_rope(call.decoder.config)
        )

    def _share(self, call: Call, packing: Packing, tree: prefixes.Tree) -> None:
        try:
            call.state.check_enabled(SHARE)
            prefixes.check_model(packing.layers)
            if packing.by_document:
                raise quiet(Code.HARDWARE, "packed attention has no fast kernels on this device")
            if self.contents.last(call.decoder).drops_out():
                raise prefixes.drops_out()
            self.embeddings.current(call.decoder)
            prefixes.check_call(call, tree, packing.tokens, packing.masks.values())
        except (Unsupported, CannotPack) as cause:
            packing.unshared = quiet(cause.code, cause.reason)
        else:
            packing.tree = tree

    def plan(
        self, call: Call, tokens: Tokens | None, most_replayed: int, size_for: Callable[[int], int] | None
    ) -> Packing | None:
        """None if there is nothing to gain. A batch that may be replayed is filled up to a bucket.

        `size_for` may choose a larger one.
        """
        call.check_is_ordinary()
        if tokens is None:
            raise quiet(Code.MASK, "its attention mask or its positions have not one value for each token")
        (rows, width), real = call.shape, tokens.real.size - tokens.padding
        has_kernels = not hardware.lacks_fast_dots(call.inputs.device, call.matmul_dtype)
        tree = prefixes.tree_of(tokens)
        may_be_replayed = bucket(real) <= most_replayed
        needs_bucket = may_be_replayed and width != bucket(width)
        gains_on_full_rows = needs_bucket or tree is not None or _spares_a_dense_mask(call)
        if not real or not (tokens.padding or tokens.has_documents or (has_kernels and gains_on_full_rows)):
            return None
        if tokens.has_documents and call.state.joins_documents:
            return None

        layers = self.layers.current(call.decoder)
        packing = Packing(tokens, layers, call.state, width=width, by_document=not has_kernels)
        pays = tokens.padding >= MIN_DROPPED_SHARE * tokens.real.size
        if packing.pads_attention:
            fixed = has_kernels or all(layer.attention is not Attention.PACKED for layer in layers)
            packing.is_bucket = may_be_replayed and fixed and tokens.padding > 0 and self._can_widen(call)
            pays |= packing.is_bucket
        else:
            packing.is_bucket = may_be_replayed and has_kernels
            pays |= has_kernels or tokens.has_documents
        if not pays:
            return None
        # Under eager attention, a query that sees neither a key nor a sink averages the whole padded row.
        averages = call.implementation is Implementation.EAGER and any(
            layer.attention is Attention.PACKED and not layer.has_sinks for layer in layers
        )
        if not averages and not packing.pads_attention:
            packing.tokens = tokens.with_last_left_padding()
        try:
            read = functools.partial(read_built, tokens=packing.tokens, kind=call.implementation)
            packing.masks = {id(mask): read(mask) for mask in given_masks(call) if len(mask.shape) == 4}
        except CannotPack as cause:
            raise quiet(cause.code, cause.reason) from None
        if tokens.padding:
            can_rerun = self.contents.last(call.decoder).can_rerun(call.mode)
            _check_padding(call, tokens, layers, can_rerun)
            # Where a read could not be made good, the padding stays until the program has once left it alone.
            if not can_rerun and not call.history.ignored_padding:
                return packing
        if tree is not None and packing.tokens.dropped < tokens.dropped:
            tree = prefixes.tree_of(packing.tokens)
        if tree is not None:
            self._share(call, packing, tree)
        size = tokens.real.size - packing.tokens.dropped
        if packing.tree is not None:
            size = len(packing.tree.indices)
            packing.is_bucket = bucket(size) <= most_replayed
        if packing.is_bucket and packing.pads_attention:
            # Graphs are needed for each pair of the two, so both are coarser.
            packing.width = hardware.safe_attention_width(bucket(width, sizes=4))
            size = min(bucket(size, sizes=4), rows * packing.width)
        elif packing.is_bucket and size_for is not None:
            packing.bucket = bucket(size)
            size = size_for(packing.bucket)
        packing.batch = _pack(call, packing, size)
        return packing
