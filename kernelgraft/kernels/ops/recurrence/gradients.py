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
from ...runtime.dot import awaited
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
    InputGradients,
    Inputs,
    Prepared,
    Scanned,
    Spec,
    add_matmul,
    as_heads,
    block_of,
    gates_at,
    last_at,
    load_head,
    load_keys,
    locate_chunk,
    matmul,
    matrix_at,
    pair_decay,
    plane_at,
    stages_of,
    state_at,
    store_keys,
    through_norm,
    update_at,
    within_documents,
    zeros,
)

PAIRS = DotTuning(block=64, warps=4, stages=2)
QUERIES = DotTuning(block=64, warps=4, stages=2)
KEYS = DotTuning(block=32, warps=4, stages=2)
CHANNEL_PAIRS = DotTuning(block=64, warps=4, stages=1)
CHANNEL_STATES = DotTuning(block=64, warps=4, stages=1)


@triton.jit
def _hand_on(pointer: tl.tensor, slot: tl.tensor, lower: tl.tensor, SPEC: tl.constexpr) -> None:
    """Store a lower triangle, mirrored for `channel_gradients`, which reads a pair from both sides."""
    index, matrix = tl.arange(0, SPEC.chunk), rounded(lower, pointer.dtype.element_ty)
    if SPEC.by_channel:
        matrix = tl.where(index[:, None] >= index[None, :], matrix, tl.trans(matrix))
    tl.store(matrix_at(pointer, slot, SPEC), matrix)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_pair_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, v_ptr: tl.tensor, v_stride: tl.tensor,
    updates_ptr: tl.tensor, drests_ptr: tl.tensor, overlap_ptr: tl.tensor, dskips_ptr: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SPEC.chunk)
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % SPEC.heads
        row, live = locate_chunk(slot // SPEC.heads, n_tokens, SPEC)
        dattention, doverlap = zeros(SPEC.chunk, SPEC.chunk), zeros(SPEC.chunk, SPEC.chunk)
        dbeta, dskip = zeros(SPEC.chunk), zeros(SPEC.chunk)
        for start in tl.range(0, SPEC.padded_value, BLOCK, num_stages=STAGES):
            values = start + tl.arange(0, BLOCK)
            update = tl.load(update_at(updates_ptr, slot, values, SPEC))
            drest = tl.trans(tl.load(update_at(drests_ptr, slot, values, SPEC)))
            do = load_head(do_ptr, do_stride, row, live, head, values, SPEC.value_dim)
            v = load_head(v_ptr, v_stride, row, live, head, values, SPEC.value_dim)
            dattention = awaited(add_matmul(dattention, do, update, SPEC))
            if SPEC.solves:
                doverlap = awaited(add_matmul(doverlap, drest, update, SPEC))
            if dskips_ptr is not None:
                dskip += tl.sum(do.to(tl.float32) * v.to(tl.float32), 1)
            dbeta += tl.sum(drest.to(tl.float32) * v.to(tl.float32), 1)
        if dskips_ptr is not None:
            tl.store(dskips_ptr + slot, tl.sum(dskip))

        gamma = tl.load(plane_at(factors_ptr, slot, GAMMA, SPEC))
        k_factor = tl.load(plane_at(factors_ptr, slot, K_FACTOR, SPEC))
        beta = tl.load(plane_at(factors_ptr, slot, BETA, SPEC))[:, None]
        decay = pair_decay(gamma, tl.load(plane_at(factors_ptr, slot, DOCUMENT, SPEC))) * k_factor[None, :]
        below = index[:, None] > index[None, :]
        dattention *= decay * tl.load(plane_at(factors_ptr, slot, Q_FACTOR, SPEC))[:, None]
        _hand_on(dattention_ptr, slot, dattention, SPEC)
        if SPEC.solves:
            doverlap = tl.where(below, -doverlap * decay * k_factor[:, None], 0.0)
            _hand_on(doverlap_ptr, slot, doverlap * beta, SPEC)

        if SPEC.by_channel:
            dbeta += tl.sum(doverlap * tl.load(matrix_at(overlap_ptr, slot, SPEC)).to(tl.float32), 1)
        else:
            q = load_keys(q_ptr, q_stride, row, live, head // SPEC.group, SPEC)
            k = load_keys(k_ptr, k_stride, row, live, head // SPEC.group, SPEC)
            dexponent = dattention * matmul(q, tl.trans(k), SPEC)
            if SPEC.solves:
                doverlap *= matmul(k, tl.trans(k), SPEC)
                dbeta += tl.sum(doverlap, 1)
                dexponent += doverlap * beta
            # A gate is part of each pair's decay from a token before it to its own or a later one. Summing
            # just those pairs avoids the cancellation of going through γ.
            dg = tl.sum(tl.where(below, tl.cumsum(dexponent, 0, reverse=True), 0.0), 1)
            tl.store(plane_at(sums_ptr, slot, DG_OF_PAIRS, SPEC), dg)
        tl.store(plane_at(sums_ptr, slot, DBETA, SPEC), dbeta)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_query_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, states_ptr: tl.tensor, dq_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        key_head = item % (SPEC.heads // SPEC.group)
        row, live = locate_chunk(item // (SPEC.heads // SPEC.group), n_tokens, SPEC)
        q = load_keys(q_ptr, q_stride, row, live, key_head, SPEC)
        k = load_keys(k_ptr, k_stride, row, live, key_head, SPEC)
        dq = zeros(SPEC.chunk, SPEC.padded_key)
        for member in tl.range(0, SPEC.group, num_stages=1):
            slot, read = item * SPEC.group + member, tl.zeros_like(dq)
            for start in tl.range(0, SPEC.padded_value, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                do = load_head(
                    do_ptr, do_stride, row, live, key_head * SPEC.group + member, values, SPEC.value_dim
                )
                read = add_matmul(read, do, tl.load(state_at(states_ptr, slot, values, SPEC)), SPEC)
            read *= tl.load(plane_at(factors_ptr, slot, Q_READS, SPEC))[:, None]
            tl.store(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, SPEC), tl.sum(read * q.to(tl.float32), 1))
            dq = add_matmul(dq + read, tl.load(matrix_at(dattention_ptr, slot, SPEC)), k, SPEC)
        dq = through_norm(dq, q) if NORMALIZE else dq
        store_keys(dq_ptr, row, live, key_head, tl.arange(0, SPEC.padded_key), dq, SPEC)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def recurrence_key_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    starts_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SPEC.chunk)
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        key_head = item % (SPEC.heads // SPEC.group)
        row, live = locate_chunk(item // (SPEC.heads // SPEC.group), n_tokens, SPEC)
        q = load_keys(q_ptr, q_stride, row, live, key_head, SPEC)
        k = load_keys(k_ptr, k_stride, row, live, key_head, SPEC)
        dk = zeros(SPEC.chunk, SPEC.padded_key)
        for member in tl.range(0, SPEC.group, num_stages=1):
            slot, head = item * SPEC.group + member, key_head * SPEC.group + member
            read, written = tl.zeros_like(dk), tl.zeros_like(dk)
            carried = tl.zeros((BLOCK,), tl.float32)
            for start in tl.range(0, SPEC.padded_value, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                state = tl.load(state_at(states_ptr, slot, values, SPEC))
                dstate = tl.load(state_at(dstates_ptr, slot, values, SPEC))
                update = tl.load(update_at(updates_ptr, slot, values, SPEC))
                if SPEC.solves:
                    drest = tl.load(update_at(drests_ptr, slot, values, SPEC))
                    read = awaited(add_matmul(read, tl.trans(drest), state, SPEC))
                written = awaited(add_matmul(written, tl.trans(update), dstate, SPEC))
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            written *= tl.load(plane_at(factors_ptr, slot, K_WRITES, SPEC))[:, None]
            dwritten = tl.sum(written * k.to(tl.float32), 1)
            dbeta = tl.load(plane_at(sums_ptr, slot, DBETA, SPEC))
            dgamma = tl.load(plane_at(sums_ptr, slot, DGAMMA_OF_QUERIES, SPEC))
            dk += written
            if SPEC.solves:
                beta = tl.load(plane_at(factors_ptr, slot, BETA, SPEC))
                read *= -tl.load(plane_at(factors_ptr, slot, K_READS, SPEC))[:, None]
                dread = tl.sum(read * k.to(tl.float32), 1)
                dbeta, dgamma = dbeta + dread, dgamma + beta * dread
                doverlap = tl.load(matrix_at(doverlap_ptr, slot, SPEC))
                dk = add_matmul(dk + read * beta[:, None], doverlap, k, SPEC)
                dk = add_matmul(dk, tl.trans(doverlap), k, SPEC)
            dk = add_matmul(dk, tl.trans(tl.load(matrix_at(dattention_ptr, slot, SPEC))), q, SPEC)

            store(gates_at(dbeta_ptr, row, head, SPEC), dbeta, live)
            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = tl.sum(tl.where(index[None, :] >= index[:, None], dgamma[None, :], dwritten[None, :]), 1)
            dg += tl.load(plane_at(sums_ptr, slot, DG_OF_PAIRS, SPEC))
            dg += tl.sum(carried) * tl.load(last_at(factors_ptr, slot, FROM_START, SPEC))
            dg = tl.where(within_documents(starts_ptr, row, live), dg, 0.0)
            store(gates_at(dg_ptr, row, head, SPEC), dg, live)
        dk = through_norm(dk, k) if NORMALIZE else dk
        store_keys(dk_ptr, row, live, key_head, tl.arange(0, SPEC.padded_key), dk, SPEC)


def gradients(
    inputs: Inputs, gates: Gates | None, prepared: Prepared, do: Tensor, scanned: Scanned,
    out: InputGradients, normalize: bool, spec: Spec,
) -> None:  # fmt: skip
    """Fill `out`, but for what the scan has made. `gates` are given where each channel has its own."""
    (q, k, v, _, _, starts), (states, updates, _, drests) = inputs, scanned
    device, slots = describe(k.device), len(prepared.factors)
    dattention, sums = torch.empty_like(prepared.attention), torch.empty_like(prepared.factors)
    doverlap = torch.empty_like(dattention) if spec.solves else None
    shared = *as_heads(q), *as_heads(k), prepared.factors, dattention, doverlap, sums, k.shape[1]
    incoming, groups = as_heads(do), slots // spec.group

    def start(kernel: object, tuning: DotTuning, items: int, *arguments: object, **named: int) -> None:
        launch(
            kernel, min(items, device.max_dot_programs), tuning.warps, *shared, items, *arguments,
            BLOCK=block_of(device, tuning, spec, spec.padded_value), STAGES=stages_of(device, tuning),
            **named, SPEC=spec,
        )  # fmt: skip

    tensors: tuple[object, ...] = *incoming, *as_heads(v), updates, drests, prepared.overlap, out.dskips
    start(recurrence_pair_gradients_kernel, PAIRS, slots, *tensors)
    if gates is None:
        tensors = *incoming, states, out.dq
        start(recurrence_query_gradients_kernel, QUERIES, groups, *tensors, NORMALIZE=normalize)
        tensors = *scanned, starts, out.dk, out.dg, out.dbeta
        start(recurrence_key_gradients_kernel, KEYS, groups, *tensors, NORMALIZE=normalize)
    else:
        block = block_of(device, CHANNEL_PAIRS, spec, spec.padded_key)
        tensors, items = (*gates, starts, out.dq, out.dk, out.dg), slots * spec.padded_key // block
        start(channel_pair_gradients_kernel, CHANNEL_PAIRS, items, *tensors, KEY_BLOCK=block)
        tensors = *tensors, out.dbeta, *incoming, *scanned
        named = {"NORMALIZE": normalize, "KEY_BLOCK": block}
        start(channel_state_gradients_kernel, CHANNEL_STATES, slots, *tensors, **named)
