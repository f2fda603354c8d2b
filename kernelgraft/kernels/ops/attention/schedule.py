"""Which tiles of keys each tile of queries must visit, found on the device."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.launch import launch
from ...runtime.plan import ceil_div

# No tile is longer. What the kernels keep for each token is padded to a multiple, and loads without a mask.
LONGEST_TILE = 128
# The keys that a program of the schedule reads at a time.
CHUNK_KEYS = 4096


def padded(n_tokens: int) -> int:
    return ceil_div(n_tokens, LONGEST_TILE) * LONGEST_TILE


@triton.jit
def load_intervals(
    seen_by_ptr: tl.tensor, keys: tl.tensor, n_tokens: tl.tensor, reach: tl.tensor
) -> tl.tuple:
    """The queries that see `keys` from fewer than `reach` tokens away. If none does, (n_tokens, 0)."""
    first = tl.maximum(tl.load(seen_by_ptr + keys, keys < n_tokens, 0), tl.maximum(keys - reach + 1, 0))
    last = tl.load(seen_by_ptr + n_tokens + keys, keys < n_tokens, 0)
    last = tl.minimum(last, tl.minimum(keys + reach, n_tokens))
    return tl.where(first < last, first, n_tokens), tl.where(first < last, last, 0)


@triton.jit
def locate_list(lists_ptr: tl.tensor, tile: tl.tensor, key_tiles: tl.tensor) -> tl.tensor:
    """The middle of a query tile's list.

    The key tiles that need no mask stand before it, and the others from it on. The two counts end the list.
    """
    return lists_ptr + tl.cast(tile, tl.int64) * (2 * key_tiles + 2) + key_tiles


@triton.jit(do_not_specialize=["n_tokens", "reach"])
def attention_lists_kernel(
    seen_by_ptr: tl.tensor, intervals_ptr: tl.tensor, lists_ptr: tl.tensor, n_tokens: tl.tensor,
    reach: tl.tensor, TOKENS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    key_tiles = tl.cdiv(n_tokens, KEYS)
    for span in range(tl.program_id(0), tl.cdiv(n_tokens, SPAN), tl.num_programs(0)):
        own_keys = span * SPAN + tl.arange(0, SPAN)
        own_first, own_last = load_intervals(seen_by_ptr, own_keys, n_tokens, reach)
        tl.store(intervals_ptr + 2 * own_keys, own_first)
        tl.store(intervals_ptr + 2 * own_keys + 1, tl.maximum(own_last - own_first, 0))
        start = span * SPAN + tl.arange(0, SPAN // TOKENS)[:, None] * TOKENS
        list_ptr, end = locate_list(lists_ptr, start // TOKENS, key_tiles), start + TOKENS
        n_whole, n_masked = tl.zeros_like(start), tl.zeros_like(start)
        for chunk in range(0, key_tiles, CHUNK):
            tiles = chunk + tl.arange(0, CHUNK)
            keys = tiles[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
            first, last = load_intervals(seen_by_ptr, keys, n_tokens, reach)
            whole = (tl.max(first, 1)[None, :] <= start) & (tl.min(last, 1)[None, :] >= end)
            masked = (tl.min(first, 1)[None, :] < end) & (tl.max(last, 1)[None, :] > start) & ~whole
            tl.store(list_ptr - n_whole - tl.cumsum(whole.to(tl.int32), 1), tiles[None, :], whole)
            tl.store(list_ptr + n_masked + tl.cumsum(masked.to(tl.int32), 1) - 1, tiles[None, :], masked)
            n_whole += tl.sum(whole.to(tl.int32), 1, keep_dims=True)
            n_masked += tl.sum(masked.to(tl.int32), 1, keep_dims=True)
        tl.store(list_ptr + key_tiles, n_whole)
        tl.store(list_ptr + key_tiles + 1, n_masked)


def schedule(seen_by: Tensor, reach: int, tokens: int, keys: int) -> tuple[Tensor, Tensor]:
    """Each key's first query and count of queries; and for each tile of `tokens`, its tiles of `keys`."""
    n_tokens, n_padded = seen_by.shape[1], padded(seen_by.shape[1])
    intervals = seen_by.new_empty((n_padded, 2))
    lists = seen_by.new_empty((n_padded // tokens, 2 * ceil_div(n_tokens, keys) + 2))
    launch(
        attention_lists_kernel, min(n_padded // LONGEST_TILE, describe(seen_by.device).max_programs), 8,
        seen_by, intervals, lists, n_tokens, reach,
        TOKENS=tokens, KEYS=keys, SPAN=LONGEST_TILE, CHUNK=CHUNK_KEYS // keys,
    )  # fmt: skip
    return intervals, lists
