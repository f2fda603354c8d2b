"""Decide whether a batch runs on its real tokens alone, and pack it."""

from dataclasses import dataclass

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.fallbacks import Code, quiet
from ...graft.guard import Watched
from ...kernels.runtime.device import has_flash_attention
from ...kernels.runtime.plan import power_of_two
from ...swaps.packed_batch import BATCH, PackedBatch
from ..call import Call
from ..state import UNPAD, History, StepState
from .contents import Contents
from .survey import Attention, Packable, survey
from .tokens import Tokens

# The flash kernel beats attention with a mask however little is dropped. Without it, this much must be.
MIN_DROPPED_SHARE = 1 / 8
# If the padding is read without a gradient, as for a logged mean, each step adds a padded forward pass.
MIN_DROPPED_SHARE_IF_READ = 1 / 2


def bucket(count: int, least_step: int = 64) -> int:
    """`count` rounded up to one of eight sizes in each doubling."""
    step = max(least_step, 1 << max(count.bit_length() - 4, 0))
    return -(-count // step) * step


@dataclass
class Packing:
    """How one call's batch reaches the layers."""

    tokens: Tokens
    layers: list[Packable]
    state: StepState
    # None while the layers get the padded batch, and we only watch whether the program reads the padding.
    batch: PackedBatch | None

    @property
    def packs(self) -> bool:
        return self.batch is not None

    @property
    def may_spread_nan(self) -> bool:
        """A recurrence separates documents by multiplying with zero, which a NaN survives."""
        return self.packs and any(layer.has_recurrence for layer in self.layers)

    def refuse(self, reason: str) -> None:
        """Remember that the call's mask cannot be packed."""
        if self.tokens.has_documents and not self.state.joins_documents:
            self.state.joins_documents = True
        else:
            self.state.disabled.setdefault(UNPAD, quiet(Code.MASK, reason))


def check_padding_is_unread(history: History) -> None:
    if history.needs_padding:
        raise quiet(Code.PADDING_READ, "the program uses its outputs at padded positions")


def _check_padding(call: Call, tokens: Tokens, layers: list[Packable], can_rerun: bool) -> None:
    history, after_padding = call.history, tokens.runs_after_padding()
    check_padding_is_unread(history)
    pays_if_read = tokens.padding >= MIN_DROPPED_SHARE_IF_READ * tokens.real.size
    if (history.reads_often and not pays_if_read) or (history.reads and not can_rerun):
        raise quiet(Code.PADDING_READ, "the program reads its outputs at padded positions")
    if (after_padding + tokens.real[:, 0] > 1).any():
        raise quiet(Code.PADDING_SIDE, "a row has padding between its tokens")
    if after_padding.any() and (reason := max(layer.needs_left_padding for layer in layers)):
        raise quiet(Code.PADDING_SIDE, reason)


def _with_cu_seqlens(batch: PackedBatch, lengths: list[int], bucketed: bool) -> PackedBatch:
    """The tokens that fill a bucket are one more document."""
    size, slots, longest = batch.size, len(lengths), max(lengths)
    if bucketed:
        # Every batch of a bucket should launch alike. Programs beyond a document's end are cheap.
        slots = power_of_two(slots)
        longest = min(size, power_of_two(max(longest, 4 * size // slots, size - batch.real)))
    bounds = numpy.full(slots + 2, size, numpy.int32)
    bounds[: len(lengths) + 1] = numpy.cumsum([0, *lengths])
    assert batch.indices is not None
    cu_seqlens = torch.from_numpy(bounds).to(batch.indices.device, non_blocking=True)
    return batch._replace(cu_seqlens=cu_seqlens, max_seqlen=longest)


def _starts(batch: PackedBatch, indices: Tensor, padded: PackedBatch | None) -> Tensor:
    """True at each row's first token, and where a recurrence would have started anew in the padded batch."""
    firsts = F.pad((indices[None] // batch.width).diff() != 0, (1, 0))
    return firsts if padded is None or padded.starts is None else firsts | batch.pack(padded.starts)


def pack(call: Call, tokens: Tokens, layers: list[Packable], flash: bool, bucketed: bool) -> PackedBatch:
    lengths = tokens.lengths()
    real = sum(lengths)
    on_host = numpy.pad(numpy.flatnonzero(tokens.real), (0, bucket(real) - real if bucketed else 0), "edge")
    indices = torch.from_numpy(on_host).to(call.inputs.device, non_blocking=True)
    batch = PackedBatch(indices, real, *call.shape)
    if any(layer.has_recurrence for layer in layers):
        batch = batch._replace(starts=_starts(batch, indices, call.given.get(BATCH)))
    if flash:
        return _with_cu_seqlens(batch, lengths, bucketed)
    is_by_document = all(layer.attention is not Attention.PADDED for layer in layers)
    return batch._replace(lengths=tuple(filter(None, lengths))) if is_by_document else batch


class Unpad:
    def __init__(self, contents: Watched[Contents]) -> None:
        self.layers, self.contents = Watched(survey), contents

    def plan(self, call: Call, tokens: Tokens | None, most_replayed: int) -> Packing | None:
        """None if there is nothing to gain. A batch that may be replayed is filled up to a bucket."""
        call.check_is_ordinary()
        if tokens is None:
            raise quiet(Code.MASK, "its attention mask or its positions have not one value for each token")
        if call.setting("is_causal") is False:
            raise quiet(Code.MASK, "its attention is not causal")
        real, width = tokens.real.size - tokens.padding, call.shape[1]
        may_be_replayed = bucket(real) <= most_replayed
        needs_bucket = may_be_replayed and width != bucket(width)
        if not real or not (tokens.padding or tokens.has_documents or needs_bucket):
            return None
        if tokens.has_documents and call.state.joins_documents:
            return None

        layers = self.layers.current(call.decoder)
        is_packed = all(layer.attention is not Attention.PADDED for layer in layers)
        sizes, dtype = set().union(*(layer.head_sizes for layer in layers)), call.matmul_dtype
        flash = is_packed and all(
            n is not None and has_flash_attention(call.inputs.device, dtype, n) for n in sizes
        )
        pays = tokens.padding >= MIN_DROPPED_SHARE * tokens.real.size
        if not (flash or pays or (is_packed and tokens.has_documents)):
            return None
        if tokens.padding:
            can_rerun = self.contents.last(call.decoder).can_rerun()
            _check_padding(call, tokens, layers, can_rerun)
            # Where a read could not be made good, the padding stays until the program has once left it alone.
            if not can_rerun and not call.history.ignored_padding:
                return Packing(tokens, layers, call.state, None)
        return Packing(
            tokens, layers, call.state, pack(call, tokens, layers, flash, flash and may_be_replayed)
        )
