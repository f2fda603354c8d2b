"""Which tiles of keys each tile of queries must visit, found on the device once for both passes.

A schedule is int32. It starts with a pair for each key: its first query and its count of queries. Then comes
a list for each tile of queries.
"""

import triton
import triton.language as tl

from ...runtime.plan import ceil_div

# No tile is longer. What the kernels keep for each token is padded to a multiple, and loads without a mask.
LONGEST_TILE = 128
# The keys that a program of the schedule reads at a time, in registers and in an NPU's buffer.
CHUNK_KEYS, BUFFERED_CHUNK_KEYS = 4096, 1024


def padded(n_tokens: int) -> int:
    return ceil_div(n_tokens, LONGEST_TILE) * LONGEST_TILE


def schedule_length(n_padded: int, tokens: int, keys: int) -> int:
    return 2 * n_padded + n_padded // tokens * (2 * (n_padded // keys) + 2)


@triton.jit
def locate_list(
    schedule_ptr: tl.tensor, tile: tl.tensor, n_padded: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The middle of a query tile's list, and the two counts that end it.

    The key tiles that need no mask stand before the middle, and the others from it on.
    """
    key_tiles = n_padded // KEYS
    middle_ptr = schedule_ptr + 2 * n_padded + tl.cast(tile, tl.int64) * (2 * key_tiles + 2) + key_tiles
    return middle_ptr, middle_ptr + key_tiles


@triton.jit
def _load_intervals(
    seen_by_ptr: tl.tensor, keys: tl.tensor, n_tokens: tl.tensor, reach: tl.tensor
) -> tl.tuple:
    """The queries that see `keys` from fewer than `reach` tokens away. If none does, (n_tokens, 0)."""
    first = tl.maximum(tl.load(seen_by_ptr + keys, keys < n_tokens, 0), tl.maximum(keys - reach + 1, 0))
    last = tl.load(seen_by_ptr + n_tokens + keys, keys < n_tokens, 0)
    last = tl.minimum(last, tl.minimum(keys + reach, n_tokens))
    return tl.where(first < last, first, n_tokens), tl.where(first < last, last, 0)


@triton.jit(do_not_specialize=["n_tokens", "reach"])
def attention_lists_kernel(
    seen_by_ptr: tl.tensor, schedule_ptr: tl.tensor, n_tokens: tl.tensor, n_padded: tl.tensor,
    reach: tl.tensor, TOKENS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    for span in range(tl.program_id(0) * SPAN, n_padded, tl.num_programs(0) * SPAN):
        own_keys = span + tl.arange(0, SPAN)
        own_first, own_last = _load_intervals(seen_by_ptr, own_keys, n_tokens, reach)
        tl.store(schedule_ptr + 2 * own_keys, own_first)
        tl.store(schedule_ptr + 2 * own_keys + 1, tl.maximum(own_last - own_first, 0))
        starts = span + tl.arange(0, SPAN // TOKENS) * TOKENS
        middle_ptr, counts_ptr = locate_list(schedule_ptr, starts // TOKENS, n_padded, KEYS)
        n_whole, n_masked = tl.zeros_like(starts), tl.zeros_like(starts)
        for chunk in range(0, n_padded // KEYS, CHUNK):
            tiles, start, end = chunk + tl.arange(0, CHUNK), starts[:, None], starts[:, None] + TOKENS
            keys = tiles[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
            first, last = _load_intervals(seen_by_ptr, keys, n_tokens, reach)
            # Most chunks of a long batch hold only other documents.
            if tl.max(((first < span + SPAN) & (last > span)).to(tl.int32)) > 0:
                whole = (tl.max(first, 1)[None, :] <= start) & (tl.min(last, 1)[None, :] >= end)
                masked = (tl.min(first, 1)[None, :] < end) & (tl.max(last, 1)[None, :] > start) & ~whole
                wholes = n_whole[:, None] + tl.cumsum(whole.to(tl.int32), 1)
                maskeds = n_masked[:, None] + tl.cumsum(masked.to(tl.int32), 1)
                tl.store(
                    middle_ptr[:, None] + tl.where(whole, -wholes, maskeds - 1),
                    tiles[None, :],
                    whole | masked,
                )
                n_whole, n_masked = tl.max(wholes, 1), tl.max(maskeds, 1)
        tl.store(counts_ptr, n_whole)
        tl.store(counts_ptr + 1, n_masked)
