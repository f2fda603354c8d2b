"""The gradients of q, k, g and β, once the scans have left each chunk's states and updates.

The first kernel treats the pairs of tokens within a chunk. It hands two matrices on, through memory so that
they can be read transposed. The other two add the state's share for the queries and for the keys, sum over a
group of heads and undo the norm. On the way, `sums` collects each token's share of the gates' gradients.

Only the loop over values is pipelined. Where that has one round, the compiler would pipeline the next loop
out, and run out of shared memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from ...runtime.rows import as_token_rows
from .layout import (
    BETA,
    DOCUMENT,
    FROM_START,
    GAMMA,
    K_FACTOR,
    Q_FACTOR,
    TO_END,
    Sizes,
    add_product,
    block_at,
    chunk_decay,
    load_head,
    locate_chunk,
    matrix_at,
    pair_decay,
    plane_at,
    product,
    value_block,
)
from .prepare import inverse_norm

PAIRS = DotTuning(block=64, warps=4, stages=2)
QUERIES = DotTuning(block=64, warps=4, stages=2)
KEYS = DotTuning(block=32, warps=4, stages=2)

# The planes of `sums`.
DBETA, DG_OF_PAIRS, DGAMMA_OF_QUERIES = (tl.constexpr(plane) for plane in range(3))


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def delta_pair_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, factors_ptr: tl.tensor, pairs_ptr: tl.tensor, sums_ptr: tl.tensor,
    k_ptr: tl.tensor, k_stride: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, v_ptr: tl.tensor, v_stride: tl.tensor,
    updates_ptr: tl.tensor, drests_ptr: tl.tensor, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1):
        head = slot % HEADS
        rows, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        dattention, doverlap = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        dbeta = tl.zeros((CHUNK,), tl.float32)
        for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
            values = start + tl.arange(0, BLOCK)
            update = tl.load(block_at(updates_ptr, slot, values, VALUES, CHUNK))
            drest = tl.trans(tl.load(block_at(drests_ptr, slot, values, VALUES, CHUNK)))
            do = load_head(do_ptr, do_stride, rows, live, head, values, VALUE)
            v = load_head(v_ptr, v_stride, rows, live, head, values, VALUE)
            dattention = add_product(dattention, do, update, DEPTH)
            doverlap = add_product(doverlap, drest, update, DEPTH)
            dbeta += tl.sum(drest.to(tl.float32) * v.to(tl.float32), 1)

        gamma = tl.load(plane_at(factors_ptr, slot, GAMMA, CHUNK))
        k_factor = tl.load(plane_at(factors_ptr, slot, K_FACTOR, CHUNK))
        beta = tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))[:, None]
        decay = pair_decay(gamma, tl.load(plane_at(factors_ptr, slot, DOCUMENT, CHUNK))) * k_factor[None, :]
        below = index[:, None] > index[None, :]
        dattention *= decay * tl.load(plane_at(factors_ptr, slot, Q_FACTOR, CHUNK))[:, None]
        doverlap = tl.where(below, -doverlap * decay * k_factor[:, None], 0.0)
        tl.store(matrix_at(pairs_ptr, slot, 0, CHUNK), rounded(dattention, dtype))
        tl.store(matrix_at(pairs_ptr, slot, 1, CHUNK), rounded(doverlap * beta, dtype))

        q = load_head(q_ptr, q_stride, rows, live, head // GROUP, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, rows, live, head // GROUP, tl.arange(0, KEYS), KEY)
        doverlap *= product(k, tl.trans(k), DEPTH)
        tl.store(plane_at(sums_ptr, slot, DBETA, CHUNK), dbeta + tl.sum(doverlap, 1))
        # A gate is part of each pair's decay from a token before it to its own or a later one. Summing just
        # those pairs avoids the cancellation of going through γ.
        dexponent = dattention * product(q, tl.trans(k), DEPTH) + doverlap * beta
        dg = tl.sum(tl.where(below, tl.cumsum(dexponent, 0, reverse=True), 0.0), 1)
        tl.store(plane_at(sums_ptr, slot, DG_OF_PAIRS, CHUNK), dg)


@triton.jit
def _store_through_norm(
    pointer: tl.tensor, rows: tl.tensor, live: tl.tensor, head: tl.tensor, gradient: tl.tensor, x: tl.tensor,
    NORMALIZE: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr,
) -> None:  # fmt: skip
    """`gradient` already has the norm's factor. What is left to do is to remove its part along `x`."""
    if NORMALIZE:
        unit = x.to(tl.float32) * inverse_norm(x)[:, None]
        gradient -= unit * tl.sum(gradient * unit, 1, keep_dims=True)
    keys = tl.arange(0, x.shape[1])[None, :]
    store(pointer + (rows[:, None] * KEY_HEADS + head) * KEY + keys, gradient, live[:, None] & (keys < KEY))


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def delta_query_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, factors_ptr: tl.tensor, pairs_ptr: tl.tensor, sums_ptr: tl.tensor,
    k_ptr: tl.tensor, k_stride: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, states_ptr: tl.tensor, dq_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1):
        key_head = item % (HEADS // GROUP)
        rows, live = locate_chunk(item // (HEADS // GROUP), n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, rows, live, key_head, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, rows, live, key_head, tl.arange(0, KEYS), KEY)
        dq = tl.zeros((CHUNK, KEYS), tl.float32)
        for member in tl.range(0, GROUP, num_stages=1):
            slot, read = item * GROUP + member, tl.zeros((CHUNK, KEYS), tl.float32)
            for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                do = load_head(do_ptr, do_stride, rows, live, key_head * GROUP + member, values, VALUE)
                read = add_product(read, do, tl.load(block_at(states_ptr, slot, values, VALUES, KEYS)), DEPTH)
            from_start = tl.load(plane_at(factors_ptr, slot, FROM_START, CHUNK))
            read *= (from_start * tl.load(plane_at(factors_ptr, slot, Q_FACTOR, CHUNK)))[:, None]
            tl.store(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, CHUNK), tl.sum(read * q.to(tl.float32), 1))
            dq = add_product(dq + read, tl.load(matrix_at(pairs_ptr, slot, 0, CHUNK)), k, DEPTH)
        _store_through_norm(dq_ptr, rows, live, key_head, dq, q, NORMALIZE, HEADS // GROUP, KEY)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def delta_key_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, factors_ptr: tl.tensor, pairs_ptr: tl.tensor, sums_ptr: tl.tensor,
    k_ptr: tl.tensor, k_stride: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor,
    states_ptr: tl.tensor, dstates_ptr: tl.tensor, updates_ptr: tl.tensor, drests_ptr: tl.tensor,
    starts_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1):
        key_head = item % (HEADS // GROUP)
        rows, live = locate_chunk(item // (HEADS // GROUP), n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, rows, live, key_head, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, rows, live, key_head, tl.arange(0, KEYS), KEY)
        dk = tl.zeros((CHUNK, KEYS), tl.float32)
        for member in tl.range(0, GROUP, num_stages=1):
            slot, gates = item * GROUP + member, rows * HEADS + key_head * GROUP + member
            read, written = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
            carried = tl.zeros((BLOCK,), tl.float32)
            for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                state = tl.load(block_at(states_ptr, slot, values, VALUES, KEYS))
                dstate = tl.load(block_at(dstates_ptr, slot, values, VALUES, KEYS))
                drest = tl.load(block_at(drests_ptr, slot, values, VALUES, CHUNK))
                update = tl.load(block_at(updates_ptr, slot, values, VALUES, CHUNK))
                read = add_product(read, tl.trans(drest), state, DEPTH)
                written = add_product(written, tl.trans(update), dstate, DEPTH)
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            k_factor = tl.load(plane_at(factors_ptr, slot, K_FACTOR, CHUNK))
            beta = tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))
            read *= -(tl.load(plane_at(factors_ptr, slot, FROM_START, CHUNK)) * k_factor)[:, None]
            written *= (tl.load(plane_at(factors_ptr, slot, TO_END, CHUNK)) * k_factor)[:, None]
            dread, dwritten = tl.sum(read * k.to(tl.float32), 1), tl.sum(written * k.to(tl.float32), 1)

            dk += read * beta[:, None] + written
            doverlap = tl.load(matrix_at(pairs_ptr, slot, 1, CHUNK))
            dk = add_product(dk, tl.trans(tl.load(matrix_at(pairs_ptr, slot, 0, CHUNK))), q, DEPTH)
            dk = add_product(add_product(dk, doverlap, k, DEPTH), tl.trans(doverlap), k, DEPTH)

            store(dbeta_ptr + gates, tl.load(plane_at(sums_ptr, slot, DBETA, CHUNK)) + dread, live)
            dgamma = beta * dread + tl.load(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, CHUNK))
            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = tl.sum(tl.where(index[None, :] >= index[:, None], dgamma[None, :], dwritten[None, :]), 1)
            dg += tl.load(plane_at(sums_ptr, slot, DG_OF_PAIRS, CHUNK))
            dg += tl.sum(carried) * chunk_decay(factors_ptr, slot, CHUNK)
            if starts_ptr is not None:
                dg = tl.where(tl.load(starts_ptr + rows, mask=live, other=0) != 0, 0.0, dg)
            store(dg_ptr + gates, dg, live)
        _store_through_norm(dk_ptr, rows, live, key_head, dk, k, NORMALIZE, HEADS // GROUP, KEY)


class Scanned(NamedTuple):
    """What the scans in both directions leave for each slot, in the shapes that `layout` describes."""

    states: Tensor
    updates: Tensor
    dstates: Tensor
    drests: Tensor


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    factors: Tensor,
    do: Tensor,
    scanned: Scanned,
    *,
    dq: Tensor,
    dk: Tensor,
    dg: Tensor,
    dbeta: Tensor,
    normalize: bool,
    sizes: Sizes,
) -> None:
    device, slots = describe(k.device), len(factors)
    states, updates, dstates, drests = scanned
    pairs, sums = k.new_empty((slots, 2, sizes.chunk, sizes.chunk)), torch.empty_like(factors)
    shared = (*as_token_rows(q), factors, pairs, sums, *as_token_rows(k), k.shape[1])
    incoming = as_token_rows(do)

    def start(kernel: object, tuning: DotTuning, items: int, *arguments: object, **named: bool) -> None:
        stages = tuning.stages if device.shared_bytes > 128 * 1024 else 1
        launch(
            kernel, min(items, device.max_dot_programs), tuning.warps, *shared, items, *arguments,
            BLOCK=value_block(device, tuning, sizes), STAGES=stages, **named, **sizes.named(),
        )  # fmt: skip

    start(delta_pair_gradients_kernel, PAIRS, slots, *incoming, *as_token_rows(v), updates, drests)
    groups = slots // sizes.group
    start(delta_query_gradients_kernel, QUERIES, groups, *incoming, states, dq, NORMALIZE=normalize)
    start(
        delta_key_gradients_kernel, KEYS, groups, states, dstates, updates, drests, starts, dk, dg, dbeta,
        NORMALIZE=normalize,
    )  # fmt: skip
