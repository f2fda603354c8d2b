"""The gradients of q, k, g, β and the skip, once the scans have left each chunk's states and updates.

The first kernel treats the pairs of tokens within a chunk. It hands its matrices on, through memory so that
they can be read transposed. The other two add the state's share for the queries and for the keys, sum over a
group of heads and undo the norm. On the way, `sums` collects each token's share of the gates' gradients.

Only the loop over values is pipelined. Where that has one round, the compiler would pipeline the next loop
out, and run out of shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from .channel_gradients import channel_pair_gradients_kernel, channel_state_gradients_kernel
from .channels import Gates
from .layout import (
    BETA,
    DBETA,
    DG_OF_PAIRS,
    DGAMMA_OF_QUERIES,
    DOCUMENT,
    FROM_START,
    GAMMA,
    K_FACTOR,
    K_READS,
    K_WRITES,
    Q_FACTOR,
    Q_READS,
    Prepared,
    Scanned,
    Sizes,
    add_product,
    as_heads,
    block_at,
    block_of,
    gates_at,
    last_at,
    load_head,
    locate_chunk,
    matrix_at,
    pair_decay,
    plane_at,
    product,
    stages_of,
    store_head,
    through_norm,
    within_documents,
)

PAIRS = DotTuning(block=64, warps=4, stages=2)
QUERIES = DotTuning(block=64, warps=4, stages=2)
KEYS = DotTuning(block=32, warps=4, stages=2)
CHANNEL_PAIRS = DotTuning(block=64, warps=4, stages=1)
CHANNEL_STATES = DotTuning(block=64, warps=4, stages=1)


@triton.jit
def _hand_on(pointer: tl.tensor, slot: tl.tensor, lower: tl.tensor, MIRRORED: tl.constexpr) -> None:
    """`channel_gradients` reads a pair from both sides of the diagonal."""
    index, matrix = tl.arange(0, lower.shape[0]), rounded(lower, pointer.dtype.element_ty)
    if MIRRORED:
        matrix = tl.where(index[:, None] >= index[None, :], matrix, tl.trans(matrix))
    tl.store(matrix_at(pointer, slot, lower.shape[0]), matrix)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_pair_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, v_ptr: tl.tensor, v_stride: tl.tensor,
    updates_ptr: tl.tensor, drests_ptr: tl.tensor, overlap_ptr: tl.tensor, dskips_ptr: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % HEADS
        row, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        dattention, doverlap = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        dbeta, dskip = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
            values = start + tl.arange(0, BLOCK)
            update = tl.load(block_at(updates_ptr, slot, values, VALUES, CHUNK))
            drest = tl.trans(tl.load(block_at(drests_ptr, slot, values, VALUES, CHUNK)))
            do = load_head(do_ptr, do_stride, row, live, head, values, VALUE)
            v = load_head(v_ptr, v_stride, row, live, head, values, VALUE)
            dattention = add_product(dattention, do, update, DEPTH)
            if doverlap_ptr is not None:
                doverlap = add_product(doverlap, drest, update, DEPTH)
            if dskips_ptr is not None:
                dskip += tl.sum(do.to(tl.float32) * v.to(tl.float32), 1)
            dbeta += tl.sum(drest.to(tl.float32) * v.to(tl.float32), 1)
        if dskips_ptr is not None:
            tl.store(dskips_ptr + slot, tl.sum(dskip))

        gamma = tl.load(plane_at(factors_ptr, slot, GAMMA, CHUNK))
        k_factor = tl.load(plane_at(factors_ptr, slot, K_FACTOR, CHUNK))
        beta = tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))[:, None]
        decay = pair_decay(gamma, tl.load(plane_at(factors_ptr, slot, DOCUMENT, CHUNK))) * k_factor[None, :]
        below = index[:, None] > index[None, :]
        dattention *= decay * tl.load(plane_at(factors_ptr, slot, Q_FACTOR, CHUNK))[:, None]
        _hand_on(dattention_ptr, slot, dattention, overlap_ptr is not None)
        if doverlap_ptr is not None:
            doverlap = tl.where(below, -doverlap * decay * k_factor[:, None], 0.0)
            _hand_on(doverlap_ptr, slot, doverlap * beta, overlap_ptr is not None)

        if overlap_ptr is not None:
            dbeta += tl.sum(doverlap * tl.load(matrix_at(overlap_ptr, slot, CHUNK)).to(tl.float32), 1)
        else:
            q = load_head(q_ptr, q_stride, row, live, head // GROUP, tl.arange(0, KEYS), KEY)
            k = load_head(k_ptr, k_stride, row, live, head // GROUP, tl.arange(0, KEYS), KEY)
            dexponent = dattention * product(q, tl.trans(k), DEPTH)
            if doverlap_ptr is not None:
                doverlap *= product(k, tl.trans(k), DEPTH)
                dbeta += tl.sum(doverlap, 1)
                dexponent += doverlap * beta
            # A gate is part of each pair's decay from a token before it to its own or a later one. Summing
            # just those pairs avoids the cancellation of going through γ.
            dg = tl.sum(tl.where(below, tl.cumsum(dexponent, 0, reverse=True), 0.0), 1)
            tl.store(plane_at(sums_ptr, slot, DG_OF_PAIRS, CHUNK), dg)
        tl.store(plane_at(sums_ptr, slot, DBETA, CHUNK), dbeta)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_query_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, states_ptr: tl.tensor, dq_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        key_head = item % (HEADS // GROUP)
        row, live = locate_chunk(item // (HEADS // GROUP), n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, row, live, key_head, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, row, live, key_head, tl.arange(0, KEYS), KEY)
        dq = tl.zeros((CHUNK, KEYS), tl.float32)
        for member in tl.range(0, GROUP, num_stages=1):
            slot, read = item * GROUP + member, tl.zeros((CHUNK, KEYS), tl.float32)
            for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                do = load_head(do_ptr, do_stride, row, live, key_head * GROUP + member, values, VALUE)
                read = add_product(read, do, tl.load(block_at(states_ptr, slot, values, VALUES, KEYS)), DEPTH)
            read *= tl.load(plane_at(factors_ptr, slot, Q_READS, CHUNK))[:, None]
            tl.store(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, CHUNK), tl.sum(read * q.to(tl.float32), 1))
            dq = add_product(dq + read, tl.load(matrix_at(dattention_ptr, slot, CHUNK)), k, DEPTH)
        dq = through_norm(dq, q) if NORMALIZE else dq
        store_head(dq_ptr, row, live, key_head, tl.arange(0, KEYS), dq, HEADS // GROUP, KEY)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_key_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    starts_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        key_head = item % (HEADS // GROUP)
        row, live = locate_chunk(item // (HEADS // GROUP), n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, row, live, key_head, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, row, live, key_head, tl.arange(0, KEYS), KEY)
        dk = tl.zeros((CHUNK, KEYS), tl.float32)
        for member in tl.range(0, GROUP, num_stages=1):
            slot, head = item * GROUP + member, key_head * GROUP + member
            read, written = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
            carried = tl.zeros((BLOCK,), tl.float32)
            for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                state = tl.load(block_at(states_ptr, slot, values, VALUES, KEYS))
                dstate = tl.load(block_at(dstates_ptr, slot, values, VALUES, KEYS))
                update = tl.load(block_at(updates_ptr, slot, values, VALUES, CHUNK))
                if doverlap_ptr is not None:
                    drest = tl.load(block_at(drests_ptr, slot, values, VALUES, CHUNK))
                    read = add_product(read, tl.trans(drest), state, DEPTH)
                written = add_product(written, tl.trans(update), dstate, DEPTH)
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            written *= tl.load(plane_at(factors_ptr, slot, K_WRITES, CHUNK))[:, None]
            dwritten = tl.sum(written * k.to(tl.float32), 1)
            dbeta = tl.load(plane_at(sums_ptr, slot, DBETA, CHUNK))
            dgamma = tl.load(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, CHUNK))
            dk += written
            if doverlap_ptr is not None:
                beta = tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))
                read *= -tl.load(plane_at(factors_ptr, slot, K_READS, CHUNK))[:, None]
                dread = tl.sum(read * k.to(tl.float32), 1)
                dbeta, dgamma = dbeta + dread, dgamma + beta * dread
                doverlap = tl.load(matrix_at(doverlap_ptr, slot, CHUNK))
                dk = add_product(dk + read * beta[:, None], doverlap, k, DEPTH)
                dk = add_product(dk, tl.trans(doverlap), k, DEPTH)
            dk = add_product(dk, tl.trans(tl.load(matrix_at(dattention_ptr, slot, CHUNK))), q, DEPTH)

            store(gates_at(dbeta_ptr, row, head, HEADS, CHUNK), dbeta, live)
            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = tl.sum(tl.where(index[None, :] >= index[:, None], dgamma[None, :], dwritten[None, :]), 1)
            dg += tl.load(plane_at(sums_ptr, slot, DG_OF_PAIRS, CHUNK))
            dg += tl.sum(carried) * tl.load(last_at(factors_ptr, slot, FROM_START, CHUNK))
            dg = tl.where(within_documents(starts_ptr, row, live), dg, 0.0)
            store(gates_at(dg_ptr, row, head, HEADS, CHUNK), dg, live)
        dk = through_norm(dk, k) if NORMALIZE else dk
        store_head(dk_ptr, row, live, key_head, tl.arange(0, KEYS), dk, HEADS // GROUP, KEY)


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates | None,
    starts: Tensor | None,
    prepared: Prepared,
    do: Tensor,
    scanned: Scanned,
    *,
    dq: Tensor,
    dk: Tensor,
    dg: Tensor,
    dbeta: Tensor,
    dskips: Tensor | None,
    normalize: bool,
    sizes: Sizes,
) -> None:
    """`gates` are given where each channel has its own. `dskips` gets each slot's share."""
    device, slots = describe(k.device), len(prepared.factors)
    states, updates, _, drests = scanned
    dattention, sums = torch.empty_like(prepared.attention), torch.empty_like(prepared.factors)
    doverlap = None if prepared.inverse is None else torch.empty_like(dattention)
    shared = *as_heads(q), *as_heads(k), prepared.factors, dattention, doverlap, sums, k.shape[1]
    incoming, groups = as_heads(do), slots // sizes.group

    def start(kernel: object, tuning: DotTuning, items: int, *arguments: object, **named: int) -> None:
        launch(
            kernel, min(items, device.max_dot_programs), tuning.warps, *shared, items, *arguments,
            BLOCK=block_of(device, tuning, sizes, sizes.values), STAGES=stages_of(device, tuning),
            **named, **sizes.named(),
        )  # fmt: skip

    start(
        recurrence_pair_gradients_kernel, PAIRS, slots, *incoming, *as_heads(v), updates, drests,
        prepared.overlap, dskips,
    )  # fmt: skip
    if gates is None:
        start(recurrence_query_gradients_kernel, QUERIES, groups, *incoming, states, dq, NORMALIZE=normalize)
        start(
            recurrence_key_gradients_kernel,
            KEYS,
            groups,
            *scanned,
            starts,
            dk,
            dg,
            dbeta,
            NORMALIZE=normalize,
        )
    else:
        block = block_of(device, CHANNEL_PAIRS, sizes, sizes.keys)
        tensors, items = (*gates, starts, dq, dk, dg), slots * sizes.keys // block
        start(channel_pair_gradients_kernel, CHANNEL_PAIRS, items, *tensors, KEY_BLOCK=block)
        start(
            channel_state_gradients_kernel, CHANNEL_STATES, slots, *tensors, dbeta, *incoming, *scanned,
            NORMALIZE=normalize, KEY_BLOCK=block,
        )  # fmt: skip
