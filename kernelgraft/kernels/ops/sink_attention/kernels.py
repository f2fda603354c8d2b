"""Attention's kernels. Each works on a chunk of `n_tiles` tiles of queries, from tile `first`.

A scratch buffer is [tiles of the chunk, key blocks, rows, keys], and only its open blocks are touched.
`mask_step` is 0 where the whole batch has one mask, and 1 otherwise.
"""

import triton
import triton.language as tl

from ...runtime.dot import dot
from ...runtime.jit import load, load_rows, store
from .layout import locate_list, locate_rows

COUNTS = ["first", "n_tiles", "n_tokens", "n_keys", "mask_step", "n_shares", "n_batches"]


@triton.jit
def _in_scratch(
    tile: tl.tensor,
    block: tl.tensor,
    within: tl.tensor,
    n_keys: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    start = (tl.cast(tile, tl.int64) * tl.cdiv(n_keys, KEYS) + block) * (ROWS * KEYS)
    return start + (within[:, None] * KEYS + tl.arange(0, KEYS)[None, :])


@triton.jit
def _open_keys(
    lists_ptr: tl.tensor, batch: tl.tensor, token_tile: tl.tensor, n_tokens: tl.tensor, n_keys: tl.tensor,
    TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """How many key blocks a tile sees, and where their numbers start."""
    _, numbers_ptr = locate_list(
        lists_ptr, batch, token_tile, tl.cdiv(n_tokens, TOKENS), tl.cdiv(n_keys, KEYS)
    )
    return tl.load(numbers_ptr - 1), numbers_ptr


@triton.jit(do_not_specialize=COUNTS)
def attention_scores_kernel(
    lists_ptr: tl.tensor, first: tl.tensor, n_tiles: tl.tensor, n_tokens: tl.tensor, n_keys: tl.tensor,
    mask_step: tl.tensor, q_ptr: tl.tensor, dout_ptr: tl.tensor, kv_ptr: tl.tensor, mask_ptr: tl.tensor,
    scores_ptr: tl.tensor, dp_ptr: tl.tensor, scale: tl.tensor, n_shares: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    TERMS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    within = tl.arange(0, ROWS)
    for item in range(tl.program_id(0), n_tiles * n_shares, tl.num_programs(0)):
        tile = item // n_shares
        batch, token_tile, _, rows, valid = locate_rows(first + tile, within, n_tokens, HEADS, ROWS, TOKENS)
        count, blocks_ptr = _open_keys(
            lists_ptr, batch * mask_step, token_tile, n_tokens, n_keys, TOKENS, KEYS
        )
        mask_rows = batch * mask_step * n_tokens + token_tile * TOKENS + within // (ROWS // TOKENS)
        for step in range(item % n_shares, count, n_shares):
            block = tl.load(blocks_ptr + step)
            keys = block * KEYS + tl.arange(0, KEYS)
            scores, dp = tl.zeros((ROWS, KEYS), tl.float32), tl.zeros((ROWS, KEYS), tl.float32)
            for start in tl.range(0, SIZE, BLOCK, num_stages=STAGES):
                columns = start + tl.arange(0, BLOCK)
                kv = tl.trans(load_rows(kv_ptr, batch * n_keys + keys, keys < n_keys, columns, SIZE))
                scores = dot(load_rows(q_ptr, rows, valid, columns, SIZE), kv, scores, TERMS)
                if dout_ptr is not None:
                    dp = dot(load_rows(dout_ptr, rows, valid, columns, SIZE), kv, dp, TERMS)
            inside = valid[:, None] & (keys < n_keys)[None, :]
            mask = load(mask_ptr + mask_rows[:, None] * n_keys + keys[None, :], inside)
            offsets = _in_scratch(tile, block, within, n_keys, ROWS, KEYS)
            tl.store(scores_ptr + offsets, tl.where(inside, scores * scale + mask, float("-inf")))
            if dout_ptr is not None:
                tl.store(dp_ptr + offsets, dp)


@triton.jit(do_not_specialize=COUNTS)
def attention_softmax_kernel(
    lists_ptr: tl.tensor, first: tl.tensor, n_tiles: tl.tensor, n_tokens: tl.tensor, n_keys: tl.tensor,
    mask_step: tl.tensor, scores_ptr: tl.tensor, dp_ptr: tl.tensor, sinks_ptr: tl.tensor,
    p_ptr: tl.tensor, ds_ptr: tl.tensor, dsinks_ptr: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    SLICE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # Rows are independent here, so a program takes only a slice of a tile's rows.
    slices: tl.constexpr = ROWS // SLICE_ROWS
    for item in range(tl.program_id(0), n_tiles * slices, tl.num_programs(0)):
        tile, within = item // slices, item % slices * SLICE_ROWS + tl.arange(0, SLICE_ROWS)
        batch, token_tile, heads, rows, valid = locate_rows(
            first + tile, within, n_tokens, HEADS, ROWS, TOKENS
        )
        count, blocks_ptr = _open_keys(
            lists_ptr, batch * mask_step, token_tile, n_tokens, n_keys, TOKENS, KEYS
        )
        sinks = load(sinks_ptr + heads, valid)
        # A sink of −inf must not give −inf − −inf.
        maximum = tl.maximum(sinks, -1e30)
        sum_exp, delta = tl.exp(sinks - maximum), tl.zeros((SLICE_ROWS,), tl.float32)
        for step in range(count):
            offsets = _in_scratch(tile, tl.load(blocks_ptr + step), within, n_keys, ROWS, KEYS)
            scores = tl.load(scores_ptr + offsets)
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
            maximum, sum_exp = new_maximum, sum_exp * rescale + tl.sum(weights, 1)
            if dp_ptr is not None:
                delta = delta * rescale + tl.sum(weights * tl.load(dp_ptr + offsets), 1)
        delta /= sum_exp
        if dsinks_ptr is not None:
            tl.store(dsinks_ptr + rows, -tl.exp(sinks - maximum) / sum_exp * delta, valid)
        for step in range(count):
            offsets = _in_scratch(tile, tl.load(blocks_ptr + step), within, n_keys, ROWS, KEYS)
            p = tl.exp(tl.load(scores_ptr + offsets) - maximum[:, None]) / sum_exp[:, None]
            store(p_ptr + offsets, p, None)
            if dp_ptr is not None:
                store(ds_ptr + offsets, p * (tl.load(dp_ptr + offsets) - delta[:, None]), None)


@triton.jit(do_not_specialize=COUNTS)
def attention_over_keys_kernel(
    lists_ptr: tl.tensor, first: tl.tensor, n_tiles: tl.tensor, n_tokens: tl.tensor, n_keys: tl.tensor,
    mask_step: tl.tensor, weights_ptr: tl.tensor, kv_ptr: tl.tensor, out_ptr: tl.tensor, factor: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    TERMS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    spans: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    within = tl.arange(0, ROWS)
    for item in range(tl.program_id(0), n_tiles * spans, tl.num_programs(0)):
        tile, columns = item // spans, item % spans * BLOCK + tl.arange(0, BLOCK)
        batch, token_tile, _, rows, valid = locate_rows(first + tile, within, n_tokens, HEADS, ROWS, TOKENS)
        count, blocks_ptr = _open_keys(
            lists_ptr, batch * mask_step, token_tile, n_tokens, n_keys, TOKENS, KEYS
        )
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for step in tl.range(0, count, num_stages=STAGES):
            block = tl.load(blocks_ptr + step)
            keys = block * KEYS + tl.arange(0, KEYS)
            weights = tl.load(weights_ptr + _in_scratch(tile, block, within, n_keys, ROWS, KEYS))
            total = dot(
                weights, load_rows(kv_ptr, batch * n_keys + keys, keys < n_keys, columns, SIZE), total, TERMS
            )
        written = valid[:, None] & (columns < SIZE)[None, :]
        store(out_ptr + rows[:, None] * SIZE + columns[None, :], total * factor, written)


@triton.jit(do_not_specialize=COUNTS)
def attention_over_queries_kernel(
    lists_ptr: tl.tensor, first: tl.tensor, n_tiles: tl.tensor, n_tokens: tl.tensor, n_keys: tl.tensor,
    mask_step: tl.tensor, ds_ptr: tl.tensor, q_ptr: tl.tensor, p_ptr: tl.tensor, dout_ptr: tl.tensor,
    partials_ptr: tl.tensor, scale: tl.tensor, n_shares: tl.tensor, n_batches: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    TERMS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # Adds the chunk's part of dkv to partials of shape [batch, shares, keys, size].
    spans: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    head_tiles: tl.constexpr = (HEADS * TOKENS + ROWS - 1) // ROWS
    within, token_tiles, key_blocks = tl.arange(0, ROWS), tl.cdiv(n_tokens, TOKENS), tl.cdiv(n_keys, KEYS)
    for item in range(tl.program_id(0), key_blocks * n_batches * n_shares * spans, tl.num_programs(0)):
        columns, share = item % spans * BLOCK + tl.arange(0, BLOCK), item // spans % n_shares
        batch = first // head_tiles // token_tiles + item // (spans * n_shares) % n_batches
        # The last keys go first: compressed ones stand there, and have the most queries.
        block = key_blocks - 1 - item // (spans * n_shares * n_batches)
        counts_ptr, tiles_ptr = locate_list(lists_ptr, batch * mask_step, block, key_blocks, token_tiles)
        begin = first // head_tiles - batch * token_tiles
        start = tl.load(counts_ptr + tl.maximum(begin, 0)) * head_tiles + share
        stop = tl.load(counts_ptr + tl.minimum(begin + n_tiles // head_tiles, token_tiles)) * head_tiles
        if start < stop:
            total = tl.zeros((KEYS, BLOCK), tl.float32)
            for side in tl.static_range(2):
                for step in tl.range(start, stop, n_shares, num_stages=STAGES):
                    tile = (tl.load(tiles_ptr + step // head_tiles) - begin) * head_tiles + step % head_tiles
                    _, _, _, rows, valid = locate_rows(first + tile, within, n_tokens, HEADS, ROWS, TOKENS)
                    weights = tl.load(
                        (p_ptr if side else ds_ptr) + _in_scratch(tile, block, within, n_keys, ROWS, KEYS)
                    )
                    values = load_rows(dout_ptr if side else q_ptr, rows, valid, columns, SIZE)
                    total = dot(tl.trans(weights), values, total, TERMS)
                if side == 0:
                    total *= scale
            keys = block * KEYS + tl.arange(0, KEYS)
            own_rows = (tl.cast(batch, tl.int64) * n_shares + share) * n_keys + keys
            total += load_rows(partials_ptr, own_rows, keys < n_keys, columns, SIZE)
            written = (keys < n_keys)[:, None] & (columns < SIZE)[None, :]
            tl.store(partials_ptr + own_rows[:, None] * SIZE + columns[None, :], total, written)
