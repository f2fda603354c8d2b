"""Packed attention's two kernels.

Head strides come in units of `ALIGN` elements, which tells the compiler how wide a load may be. Logarithms
are to base 2. Unless `LOOPS`, there is a program for each item, and the compiler drops the outer loop.
"""

import triton
import triton.language as tl

from ...runtime.jit import LOG2_E, tanh
from . import reference
from .heads import accumulate, all_dots, load_heads, locate_rows, row_dots, store_heads, zero_heads
from .schedule import locate_list

MIX_A, MIX_B, INF = tl.constexpr(reference.MIX_A), tl.constexpr(reference.MIX_B), tl.constexpr(float("inf"))
COUNTS = ["q_head", "k_head", "v_head", "dout_head", "n_tokens", "window", "threshold", "n_shares"]


@triton.jit
def _load_pairs(pointer: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    # As one tensor they reach shared memory in one load. Apart, each thread would fetch all of its columns.
    return tl.split(
        tl.load(pointer + 2 * start + (2 * tl.arange(0, COUNT)[:, None] + tl.arange(0, 2)[None, :]))
    )


@triton.jit
def _masked(
    scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, first: tl.tensor, count: tl.tensor,
    positions_ptr: tl.tensor, window: tl.tensor, n_tokens: tl.tensor,
) -> tl.tensor:  # fmt: skip
    seen = (queries - first).to(tl.uint32) < count.to(tl.uint32)
    if positions_ptr is not None:
        own = tl.load(positions_ptr + queries, queries < n_tokens, 0)
        seen &= tl.abs(own - tl.load(positions_ptr + keys, keys < n_tokens, 0)) < window
    return tl.where(seen, scores, -INF)


@triton.jit
def _mixed(x: tl.tensor, multiplier: tl.constexpr) -> tl.tensor:
    return (x ^ (x >> 15 & 0x1FFFF)) * multiplier


@triton.jit
def _hashed(x: tl.tensor) -> tl.tensor:
    return _mixed(_mixed(_mixed(x, MIX_A), MIX_B), MIX_A)


@triton.jit
def _draws(seed_ptr: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A uniform int32 for each score. Philox would cost more than the rest of the softmax."""
    of_queries = _hashed(_hashed(tl.load(seed_ptr) + heads) + queries)
    return _mixed((of_queries ^ _hashed(tl.load(seed_ptr + 1) + keys)) * MIX_B, MIX_A)


@triton.jit(do_not_specialize=COUNTS)
def attention_by_query_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, dout_ptr: tl.tensor,
    q_head: tl.tensor, k_head: tl.tensor, v_head: tl.tensor, dout_head: tl.tensor,
    schedule_ptr: tl.tensor, positions_ptr: tl.tensor, seed_ptr: tl.tensor, lse_delta_ptr: tl.tensor,
    n_tokens: tl.tensor, n_padded: tl.tensor, window: tl.tensor, threshold: tl.tensor,
    scale: tl.tensor, to_tanh: tl.tensor, to_log2: tl.tensor, boost: tl.tensor,
    sinks_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor, dq_ptr: tl.tensor, dsinks_ptr: tl.tensor,
    Q_TOKEN: tl.constexpr, K_TOKEN: tl.constexpr, V_TOKEN: tl.constexpr, DOUT_TOKEN: tl.constexpr,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    BLOCK: tl.constexpr, TERMS: tl.constexpr, LOOPS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SWEEP: tl.constexpr, TOKENS: tl.constexpr, RETRY_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # Makes out and lse; or given dout, δ, dsinks and dq. A tile's rows are `TOKENS` queries of a few heads.
    forward: tl.constexpr = dout_ptr is None
    runs: tl.constexpr = HEADS * TOKENS // ROWS
    n_tiles, program = n_padded // TOKENS, tl.program_id(0)
    for item in range(program, n_tiles * runs if LOOPS else program + 1, tl.num_programs(0) if LOOPS else 1):
        # Late queries see the most keys, so they start first.
        tile, head = n_tiles - 1 - item // runs, item % runs * (ROWS // TOKENS)
        queries, heads = tile * TOKENS + tl.arange(0, ROWS) % TOKENS, head + tl.arange(0, ROWS) // TOKENS
        valid, wide_queries, wide_heads = queries < n_tokens, queries.to(tl.int64), heads.to(tl.int64)
        rows, by_head = wide_queries * HEADS + heads, wide_heads * n_padded + queries
        key_head = tl.cast(head // GROUP, tl.int64) * ALIGN
        list_ptr, counts_ptr = locate_list(schedule_ptr, tile, n_padded, KEYS)
        n_whole, n_masked = tl.load(counts_ptr), tl.load(counts_ptr + 1)
        q = load_heads(q_ptr + wide_queries * Q_TOKEN + wide_heads * ALIGN * q_head, valid, SIZE, BLOCK)
        sinks = tl.full((ROWS,), -INF, tl.float32)
        if sinks_ptr is not None:
            sinks = tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E
        if not forward:
            dout_rows = dout_ptr + wide_queries * DOUT_TOKEN + wide_heads * ALIGN * dout_head
            dout, lse = load_heads(dout_rows, valid, V_SIZE, BLOCK), tl.load(lse_ptr + by_head)
            delta = row_dots(dout, load_heads(out_ptr + rows * V_SIZE, valid, V_SIZE, BLOCK))
            tl.store(lse_delta_ptr + 2 * by_head, lse)
            tl.store(lse_delta_ptr + 2 * by_head + 1, delta)
            if dsinks_ptr is not None:
                tl.store(dsinks_ptr + by_head, -tl.exp2(sinks - lse) * delta)
        # In a matmul, a weight of zero does not hide a NaN in another document's v. So an output that is not
        # finite is made again, with such values moved into the scores, where the mask can remove them.
        unfinished = tl.full((), True, tl.int1)
        for retry in tl.static_range(2 if forward else 0 if dq_ptr is None else 1):
            if unfinished:
                totals = zero_heads(ROWS, V_SIZE if forward else SIZE, BLOCK)
                # A finite start avoids −inf − −inf.
                maximum = tl.maximum(sinks, -1e30)
                sum_exp, upcoming = tl.exp2(sinks - maximum), tl.load(list_ptr - n_whole)
                within = tl.arange(0, RETRY_KEYS if retry else KEYS)
                n_steps = (n_whole + n_masked) * (KEYS // within.shape[0])
                for step in tl.range(n_steps, num_stages=1 if retry else None):
                    if retry:
                        done = step * RETRY_KEYS
                        start = tl.load(list_ptr - n_whole + done // KEYS) * KEYS + done % KEYS
                    else:
                        # Read a step ahead, or the pipeline would spend half its stages on the list.
                        start, upcoming = upcoming * KEYS, tl.load(list_ptr - n_whole + step + 1)
                    keys, inside = (start + within)[None, :], within < n_tokens - start
                    k_rows = locate_rows(k_ptr + key_head * k_head, start, within.shape[0], K_TOKEN, SWEEP)
                    v_rows = locate_rows(v_ptr + key_head * v_head, start, within.shape[0], V_TOKEN, SWEEP)
                    k, v = load_heads(k_rows, inside, SIZE, BLOCK), load_heads(v_rows, inside, V_SIZE, BLOCK)
                    s = all_dots(q, k, TERMS)
                    if not forward:
                        dp = all_dots(dout, v, TERMS)
                    if to_tanh is not None:
                        s = tanh(s * to_tanh)
                        slope = 1.0 - s * s
                    if retry:
                        s += row_dots(v, zero_heads(RETRY_KEYS, V_SIZE, BLOCK))[None, :]
                    if True if retry else step >= (n_whole if positions_ptr is None else 0):
                        first, count = _load_pairs(schedule_ptr, start, within.shape[0])
                        first, count = first[None, :], count[None, :]
                        s = _masked(s, queries[:, None], keys, first, count, positions_ptr, window, n_tokens)
                    if seed_ptr is not None:
                        kept = _draws(seed_ptr, heads[:, None], queries[:, None], keys) >= threshold
                    if forward:
                        higher = tl.maximum(maximum, tl.max(s, 1) * to_log2)
                        p, rescale = tl.exp2(s * to_log2 - higher[:, None]), tl.exp2(maximum - higher)
                        maximum, sum_exp = higher, sum_exp * rescale + tl.sum(p, 1)
                        if seed_ptr is not None:
                            p = tl.where(kept, p, 0.0)
                        totals = accumulate(totals, rescale[:, None], p, v, TERMS, retry)
                    else:
                        if seed_ptr is not None:
                            dp = tl.where(kept, dp * boost, 0.0)
                        ds = tl.exp2(s * to_log2 - lse[:, None]) * (dp - delta[:, None])
                        totals = accumulate(totals, None, ds if to_tanh is None else ds * slope, k, TERMS)
                if forward:
                    sum_exp = tl.where(sum_exp == 0.0, 1.0, sum_exp)
                    tl.store(lse_ptr + by_head, maximum + tl.log2(sum_exp))
                    store_heads(out_ptr, rows, valid, totals, (boost / sum_exp)[:, None], V_SIZE)
                    unfinished = tl.sum(row_dots(totals, zero_heads(ROWS, V_SIZE, BLOCK))) != 0.0
                else:
                    store_heads(dq_ptr, rows, valid, totals, scale, SIZE)


@triton.jit(do_not_specialize=COUNTS)
def attention_by_key_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, dout_ptr: tl.tensor,
    q_head: tl.tensor, k_head: tl.tensor, v_head: tl.tensor, dout_head: tl.tensor,
    schedule_ptr: tl.tensor, positions_ptr: tl.tensor, seed_ptr: tl.tensor, lse_delta_ptr: tl.tensor,
    n_tokens: tl.tensor, n_padded: tl.tensor, window: tl.tensor, threshold: tl.tensor,
    scale: tl.tensor, to_tanh: tl.tensor, to_log2: tl.tensor, boost: tl.tensor,
    dk_ptr: tl.tensor, dv_ptr: tl.tensor, n_shares: tl.tensor,
    Q_TOKEN: tl.constexpr, K_TOKEN: tl.constexpr, V_TOKEN: tl.constexpr, DOUT_TOKEN: tl.constexpr,
    ALIGN: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    BLOCK: tl.constexpr, TERMS: tl.constexpr, LOOPS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    # The heads are cut into `n_shares` runs, each within a group, and dk and dv are [tokens, shares, size].
    n_items, n_heads, program = tl.cdiv(n_tokens, KEYS) * n_shares, HEADS // n_shares, tl.program_id(0)
    for item in range(program, n_items if LOOPS else program + 1, tl.num_programs(0) if LOOPS else 1):
        keys, share = item // n_shares * KEYS + tl.arange(0, KEYS), item % n_shares
        valid, wide_keys, first_head = keys < n_tokens, keys.to(tl.int64), share * n_heads
        key_head = tl.cast(first_head // GROUP, tl.int64) * ALIGN
        first, count = tl.load(schedule_ptr + 2 * keys), tl.load(schedule_ptr + 2 * keys + 1)
        last = tl.where(count > 0, first + count, 0)
        k = load_heads(k_ptr + key_head * k_head + wide_keys * K_TOKEN, valid, SIZE, BLOCK)
        v = load_heads(v_ptr + key_head * v_head + wide_keys * V_TOKEN, valid, V_SIZE, BLOCK)
        dk, dv = zero_heads(KEYS, SIZE, BLOCK), zero_heads(KEYS, V_SIZE, BLOCK)
        # Some key is seen from `start` to `end`, and all are from `whole_start` to `whole_end`.
        start, end = tl.min(first) // ROWS * ROWS, tl.max(last)
        whole_start, whole_end, head = tl.max(first), tl.min(last), first_head
        first, count = first[:, None], count[:, None]
        # One loop over tiles and heads, so that the pipeline fills only once.
        for _ in range(tl.cdiv(tl.maximum(end - start, 0), ROWS) * n_heads):
            queries, inside = (start + tl.arange(0, ROWS))[None, :], tl.arange(0, ROWS) < n_tokens - start
            wide_head = tl.cast(head, tl.int64)
            q_rows = locate_rows(q_ptr + wide_head * ALIGN * q_head, start, ROWS, Q_TOKEN, SWEEP)
            dout_rows = locate_rows(dout_ptr + wide_head * ALIGN * dout_head, start, ROWS, DOUT_TOKEN, SWEEP)
            q, dout = load_heads(q_rows, inside, SIZE, BLOCK), load_heads(dout_rows, inside, V_SIZE, BLOCK)
            lse, delta = _load_pairs(lse_delta_ptr, wide_head * n_padded + start, ROWS)
            s, dp = all_dots(k, q, TERMS), all_dots(v, dout, TERMS)
            if to_tanh is not None:
                s = tanh(s * to_tanh)
                slope = 1.0 - s * s
            if (start < whole_start) | (start + ROWS > (whole_end if positions_ptr is None else 0)):
                s = _masked(s, queries, keys[:, None], first, count, positions_ptr, window, n_tokens)
            p = tl.exp2(s * to_log2 - lse[None, :])
            if seed_ptr is not None:
                kept = _draws(seed_ptr, head, queries, keys[:, None]) >= threshold
                dp = tl.where(kept, dp * boost, 0.0)
            ds = p * (dp - delta[None, :])
            if dv_ptr is not None:
                dv = accumulate(dv, None, p if seed_ptr is None else tl.where(kept, p, 0.0), dout, TERMS)
            if dk_ptr is not None:
                dk = accumulate(dk, None, ds if to_tanh is None else ds * slope, q, TERMS)
            wraps = head + 1 == first_head + n_heads
            start, head = tl.where(wraps, start + ROWS, start), tl.where(wraps, first_head, head + 1)
        if dv_ptr is not None:
            store_heads(dv_ptr, wide_keys * n_shares + share, valid, dv, boost, V_SIZE)
        if dk_ptr is not None:
            store_heads(dk_ptr, wide_keys * n_shares + share, valid, dk, scale, SIZE)
