"""The one carrier of document boundaries, for attention, recurrences, convolutions and routers."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..graft.classes import swaps_of
from ..graft.fallbacks import Code
from ..graft.swap import Swap

# The keyword by which a decoder hands it to its layers. Our attention gets it in place of its mask.
BATCH = "_kernelgraft_batch"


class PackedBatch(NamedTuple):
    """A batch as one row of its real tokens, or, with `starts` alone, the documents in a batch's own rows.

    Each layer gets only the fields that it reads, since its CUDA graphs serve one value of every number.
    """

    # For each packed token, its index in the flattened padded batch. The first `real` are the batch's
    # tokens. The others fill the row up to a bucket, and repeat a token.
    indices: Tensor | None = None
    real: int = 0
    rows: int = 0
    width: int = 0
    # Where rows share prefixes: the padded batch's positions that have no token of their own, and below each
    # the token that stands for it.
    copies: Tensor | None = None
    # For our attention: the queries that see each key, as `packed_attention` takes them.
    seen_by: Tensor | None = None
    # What was assumed of the attention function's call: its `is_causal`, and a keyword that it is given.
    is_causal: bool = True
    documents_by: str = ""
    # Where SDPA may serve: the documents' lengths, and whether each is causal and no more.
    lengths: tuple[int, ...] = ()
    is_triangular: bool = False
    # Each token's place in its padded row, for attention that counts positions.
    columns: Tensor | None = None
    # Over a tree, a window is a test on `positions`: the columns, or zeros in a layer that has none.
    window: int | None = None
    positions: Tensor | None = None
    # For a recurrence and its convolution: true at each document's first token.
    starts: Tensor | None = None
    # False at padding that was kept, where its input must be zero.
    is_real: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self._indices)

    @property
    def _indices(self) -> Tensor:
        assert self.indices is not None, "this batch keeps its shape"
        return self.indices

    def pack(self, x: Tensor) -> Tensor:
        """[rows or 1, width, ...] to [1, tokens, ...]."""
        indices = self._indices.to(x.device)
        return x.flatten(0, 1).index_select(0, indices if len(x) == self.rows else indices % self.width)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] to [rows, width, ...]. The padding repeats the first token, to be as finite."""
        padded = x.detach()[0, :1].expand(self.rows * self.width, *x.shape[2:]).clone()
        padded.index_copy_(0, self._indices[: self.real].to(x.device), x.squeeze(0)[: self.real])
        if self.copies is not None:
            places, sources = self.copies.to(x.device)
            padded.index_copy_(0, places, x.squeeze(0)[sources])
        return padded.unflatten(0, (self.rows, self.width))

    def pack_gradient(self, x: Tensor) -> Tensor:
        """The gradient of what `unpack` took, from that of what it gave, without the padding's."""
        packed = self.pack(x)
        packed[:, self.real :] = 0
        if self.copies is None:
            return packed
        (places, sources), wide = self.copies.to(x.device), torch.promote_types(x.dtype, torch.float32)
        # Unlike `index_add`, this sums in a fixed order.
        total = packed[0].to(wide).index_put((sources,), x.flatten(0, 1)[places].to(wide), accumulate=True)
        return total.to(x.dtype)[None]


class CannotPack(Exception):
    """A pass has met something that a packed batch cannot hold, and must start again with the padded one."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code, self.reason = code, reason


class TokenMixerSwap(Swap):
    """The swap of a module that mixes tokens, by which that module takes a packed batch."""

    keeps_documents_apart: ClassVar[bool] = True
    # A recurrence has no attention function, and reads `starts`.
    is_recurrent: ClassVar[bool] = False


def separates_documents(swap: Swap) -> bool:
    return isinstance(swap, TokenMixerSwap) and swap.keeps_documents_apart


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a recurrence with one of our swaps."""
    return any(isinstance(swap, TokenMixerSwap) and swap.is_recurrent for swap in swaps_of(module))


def has_recurrence(model: nn.Module) -> bool:
    return any(map(is_recurrent, model.modules()))
