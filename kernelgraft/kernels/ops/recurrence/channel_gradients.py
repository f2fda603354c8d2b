"""The gradients of q, k, g and β where each channel has its own decay. `channels` explains the levels.

The first kernel takes the pairs within a chunk. The second adds the state's share onto what the first has
written, and undoes the norm. As one kernel they would spill.
"""

import triton
import triton.language as tl

from ...runtime.jit import rounded, store
from .channels import AFTER, BEFORE, FROM, TO_THE_CUT, UP_TO, decay_over, is_later, parted_at, summed, times
from .layout import (
    BETA,
    DBETA,
    FROM_START,
    K_READS,
    K_WRITES,
    Q_READS,
    add_matmul,
    gates_at,
    last_at,
    load_channels,
    load_head,
    locate_chunk,
    matmul,
    matrix_at,
    part_at,
    plane_at,
    store_keys,
    through_norm,
    within_documents,
    zeros,
)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_pair_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, g_ptr: tl.tensor, masks_ptr: tl.tensor, starts_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor,
    KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index, blocks = tl.arange(0, SPEC.chunk), SPEC.padded_key // KEY_BLOCK
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        slot, keys = item // blocks, item % blocks * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
        head = slot % SPEC.heads
        row, live = locate_chunk(slot // SPEC.heads, n_tokens, SPEC)
        q = load_head(q_ptr, q_stride, row, live, head, keys, SPEC.key_dim)
        k = load_head(k_ptr, k_stride, row, live, head, keys, SPEC.key_dim)
        g = load_channels(g_ptr, row, within_documents(starts_ptr, row, live), head, keys, SPEC)
        diagonal = dattention_ptr + tl.cast(slot, tl.int64) * SPEC.chunk**2 + index * (SPEC.chunk + 1)
        own = tl.load(diagonal).to(tl.float32)[:, None]
        dq, dk, dgamma = own * k.to(tl.float32), own * q.to(tl.float32), tl.zeros(q.shape, tl.float32)
        # Loads with a level in their masks stay in the loop, and leave the registers to the sums.
        for level in tl.range(0, SPEC.chunk.bit_length() - 1, num_stages=STAGES):
            decay = decay_over(masks_ptr, level + TO_THE_CUT, g, SPEC)
            later, parted = is_later(index[:, None], level), parted_at(level, SPEC)
            # A pair adds to γ at its later token what it takes at its earlier one. Only with the rounded
            # operands do the two cancel.
            sign = tl.where(later, 1.0, -1.0)
            # In P, the later token is a query and the earlier one a key.
            queries = load_head(q_ptr, q_stride, row, live & is_later(index, level), head, keys, SPEC.key_dim)
            cut = rounded(tl.where(later, queries.to(tl.float32), k.to(tl.float32)) * decay, k.dtype)
            dcut = matmul(tl.load(matrix_at(dattention_ptr, slot, SPEC), mask=parted, other=0.0), cut, SPEC)
            dq += tl.where(later, dcut * decay, 0.0)
            dk += tl.where(later, 0.0, dcut * decay)
            dgamma += sign * dcut * cut.to(tl.float32)
            cut = times(k, decay)
            dcut = matmul(tl.load(matrix_at(doverlap_ptr, slot, SPEC), mask=parted, other=0.0), cut, SPEC)
            dk += dcut * decay
            dgamma += sign * dcut * cut.to(tl.float32)
        store_keys(dq_ptr, row, live, head, keys, dq, SPEC)
        store_keys(dk_ptr, row, live, head, keys, dk, SPEC)
        dg = summed(masks_ptr, FROM, dgamma, tl.zeros_like(dgamma), SPEC)
        store_keys(dg_ptr, row, live, head, keys, dg, SPEC)


@triton.jit
def _plus_written(
    tile: tl.tensor, pointer: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, keys: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile += load_channels(pointer, row, live, head, keys, SPEC).to(tl.float32)
    # Other threads may write what these have just read.
    tl.debug_barrier()
    return tile


@triton.jit
def _undo_norm(
    dx_ptr: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    keys = tl.arange(0, SPEC.padded_key)
    x = load_head(x_ptr, stride, row, live, head, keys, SPEC.key_dim)
    dx = _plus_written(tl.zeros(x.shape, tl.float32), dx_ptr, row, live, head, keys, SPEC)
    store_keys(dx_ptr, row, live, head, keys, through_norm(dx, x), SPEC)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_state_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, g_ptr: tl.tensor, masks_ptr: tl.tensor, starts_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SPEC.chunk)
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % SPEC.heads
        row, live = locate_chunk(slot // SPEC.heads, n_tokens, SPEC)
        gated = within_documents(starts_ptr, row, live)
        dbeta = tl.load(plane_at(sums_ptr, slot, DBETA, SPEC))
        for first in tl.range(0, SPEC.padded_key, KEY_BLOCK, num_stages=1, disable_licm=True):
            keys = first + tl.arange(0, KEY_BLOCK)
            asked = zeros(SPEC.chunk, KEY_BLOCK)
            read, written = tl.zeros_like(asked), tl.zeros_like(asked)
            carried = tl.zeros((KEY_BLOCK,), tl.float32)
            for start in tl.range(0, SPEC.padded_value, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                state = tl.load(part_at(states_ptr, slot, values, keys, SPEC.padded_value, SPEC.padded_key))
                dstate = tl.load(part_at(dstates_ptr, slot, values, keys, SPEC.padded_value, SPEC.padded_key))
                drest = tl.load(part_at(drests_ptr, slot, values, index, SPEC.padded_value, SPEC.chunk))
                update = tl.load(part_at(updates_ptr, slot, values, index, SPEC.padded_value, SPEC.chunk))
                do = load_head(do_ptr, do_stride, row, live, head, values, SPEC.value_dim)
                asked = add_matmul(asked, do, state, SPEC)
                read = add_matmul(read, tl.trans(drest), state, SPEC)
                written = add_matmul(written, tl.trans(update), dstate, SPEC)
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0)

            g = load_channels(g_ptr, row, gated, head, keys, SPEC)
            left = tl.load(last_at(factors_ptr, slot, FROM_START, SPEC))
            carried *= left * tl.exp(tl.sum(g.to(tl.float32), 0))
            written *= decay_over(masks_ptr, AFTER, g, SPEC)
            written *= tl.load(plane_at(factors_ptr, slot, K_WRITES, SPEC))[:, None]
            from_start = decay_over(masks_ptr, UP_TO, g, SPEC)
            asked *= from_start * tl.load(plane_at(factors_ptr, slot, Q_READS, SPEC))[:, None]
            read *= from_start * -tl.load(plane_at(factors_ptr, slot, K_READS, SPEC))[:, None]

            dgamma = asked * load_head(q_ptr, q_stride, row, live, head, keys, SPEC.key_dim).to(tl.float32)
            dq = _plus_written(asked, dq_ptr, row, live, head, keys, SPEC)
            store_keys(dq_ptr, row, live, head, keys, dq, SPEC)
            k = load_head(k_ptr, k_stride, row, live, head, keys, SPEC.key_dim).to(tl.float32)
            dbeta += tl.sum(read * k, 1)
            read *= tl.load(plane_at(factors_ptr, slot, BETA, SPEC))[:, None]
            dgamma += read * k
            dk = _plus_written(read + written, dk_ptr, row, live, head, keys, SPEC)
            store_keys(dk_ptr, row, live, head, keys, dk, SPEC)

            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = summed(masks_ptr, BEFORE, written * k, tl.zeros_like(dgamma), SPEC)
            dg = summed(masks_ptr, FROM, dgamma, dg, SPEC) + carried[None, :]
            dg = _plus_written(dg, dg_ptr, row, live, head, keys, SPEC)
            store_keys(dg_ptr, row, live, head, keys, tl.where(gated[:, None], dg, 0.0), SPEC)
        store(gates_at(dbeta_ptr, row, head, SPEC), dbeta, live)
        if NORMALIZE:
            # The norm needs whole rows, which other threads have written.
            tl.debug_barrier()
            _undo_norm(dq_ptr, q_ptr, q_stride, row, live, head, SPEC)
            _undo_norm(dk_ptr, k_ptr, k_stride, row, live, head, SPEC)
