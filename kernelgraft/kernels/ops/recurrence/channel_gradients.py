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
    add_product,
    gates_at,
    last_at,
    load_head,
    locate_chunk,
    matrix_at,
    part_at,
    plane_at,
    product,
    store_head,
    through_norm,
    within_documents,
)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_pair_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, g_ptr: tl.tensor, masks_ptr: tl.tensor, starts_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor,
    KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index, blocks = tl.arange(0, CHUNK), KEYS // KEY_BLOCK
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        slot, keys = item // blocks, item % blocks * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
        head = slot % HEADS
        row, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, row, live, head, keys, KEY)
        k = load_head(k_ptr, k_stride, row, live, head, keys, KEY)
        g = load_head(g_ptr, HEADS * KEY, row, within_documents(starts_ptr, row, live), head, keys, KEY)
        own = tl.load(dattention_ptr + tl.cast(slot, tl.int64) * (CHUNK * CHUNK) + index * (CHUNK + 1))
        own = own.to(tl.float32)[:, None]
        dq, dk, dgamma = own * k.to(tl.float32), own * q.to(tl.float32), tl.zeros(q.shape, tl.float32)
        # Loads with a level in their masks stay in the loop, and leave the registers to the sums.
        for level in tl.range(0, CHUNK.bit_length() - 1, num_stages=STAGES):
            decay, later = (
                decay_over(masks_ptr, level + TO_THE_CUT, g, DEPTH),
                is_later(index[:, None], level),
            )
            parted = parted_at(level, CHUNK)
            # A pair adds to γ at its later token what it takes at its earlier one. Only with the rounded
            # operands do the two cancel.
            sign = tl.where(later, 1.0, -1.0)
            # In P, the later token is a query and the earlier one a key.
            queries = load_head(q_ptr, q_stride, row, live & is_later(index, level), head, keys, KEY)
            cut = rounded(tl.where(later, queries.to(tl.float32), k.to(tl.float32)) * decay, k.dtype)
            dcut = product(
                tl.load(matrix_at(dattention_ptr, slot, CHUNK), mask=parted, other=0.0), cut, DEPTH
            )
            dq += tl.where(later, dcut * decay, 0.0)
            dk += tl.where(later, 0.0, dcut * decay)
            dgamma += sign * dcut * cut.to(tl.float32)
            cut = times(k, decay)
            dcut = product(tl.load(matrix_at(doverlap_ptr, slot, CHUNK), mask=parted, other=0.0), cut, DEPTH)
            dk += dcut * decay
            dgamma += sign * dcut * cut.to(tl.float32)
        store_head(dq_ptr, row, live, head, keys, dq, HEADS, KEY)
        store_head(dk_ptr, row, live, head, keys, dk, HEADS, KEY)
        dg = summed(masks_ptr, FROM, dgamma, tl.zeros_like(dgamma), DEPTH)
        store_head(dg_ptr, row, live, head, keys, dg, HEADS, KEY)


@triton.jit
def _plus_written(
    tile: tl.tensor, pointer: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, keys: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile += load_head(pointer, HEADS * KEY, row, live, head, keys, KEY).to(tl.float32)
    # Other threads may write what these have just read.
    tl.debug_barrier()
    return tile


@triton.jit
def _undo_norm(
    dx_ptr: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    keys = tl.arange(0, KEYS)
    x = load_head(x_ptr, stride, row, live, head, keys, KEY)
    dx = _plus_written(tl.zeros(x.shape, tl.float32), dx_ptr, row, live, head, keys, HEADS, KEY)
    store_head(dx_ptr, row, live, head, keys, through_norm(dx, x), HEADS, KEY)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_state_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, g_ptr: tl.tensor, masks_ptr: tl.tensor, starts_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % HEADS
        row, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        gated = within_documents(starts_ptr, row, live)
        dbeta = tl.load(plane_at(sums_ptr, slot, DBETA, CHUNK))
        for first in tl.range(0, KEYS, KEY_BLOCK, num_stages=1, disable_licm=True):
            keys = first + tl.arange(0, KEY_BLOCK)
            asked = tl.zeros((CHUNK, KEY_BLOCK), tl.float32)
            read, written = tl.zeros_like(asked), tl.zeros_like(asked)
            carried = tl.zeros((KEY_BLOCK,), tl.float32)
            for start in tl.range(0, VALUES, BLOCK, num_stages=STAGES):
                values = start + tl.arange(0, BLOCK)
                state = tl.load(part_at(states_ptr, slot, values, keys, VALUES, KEYS))
                dstate = tl.load(part_at(dstates_ptr, slot, values, keys, VALUES, KEYS))
                drest = tl.load(part_at(drests_ptr, slot, values, index, VALUES, CHUNK))
                update = tl.load(part_at(updates_ptr, slot, values, index, VALUES, CHUNK))
                do = load_head(do_ptr, do_stride, row, live, head, values, VALUE)
                asked = add_product(asked, do, state, DEPTH)
                read = add_product(read, tl.trans(drest), state, DEPTH)
                written = add_product(written, tl.trans(update), dstate, DEPTH)
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0)

            g = load_head(g_ptr, HEADS * KEY, row, gated, head, keys, KEY)
            left = tl.load(last_at(factors_ptr, slot, FROM_START, CHUNK))
            carried *= left * tl.exp(tl.sum(g.to(tl.float32), 0))
            written *= decay_over(masks_ptr, AFTER, g, DEPTH)
            written *= tl.load(plane_at(factors_ptr, slot, K_WRITES, CHUNK))[:, None]
            from_start = decay_over(masks_ptr, UP_TO, g, DEPTH)
            asked *= from_start * tl.load(plane_at(factors_ptr, slot, Q_READS, CHUNK))[:, None]
            read *= from_start * -tl.load(plane_at(factors_ptr, slot, K_READS, CHUNK))[:, None]

            dgamma = asked * load_head(q_ptr, q_stride, row, live, head, keys, KEY).to(tl.float32)
            dq = _plus_written(asked, dq_ptr, row, live, head, keys, HEADS, KEY)
            store_head(dq_ptr, row, live, head, keys, dq, HEADS, KEY)
            k = load_head(k_ptr, k_stride, row, live, head, keys, KEY).to(tl.float32)
            dbeta += tl.sum(read * k, 1)
            read *= tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))[:, None]
            dgamma += read * k
            dk = _plus_written(read + written, dk_ptr, row, live, head, keys, HEADS, KEY)
            store_head(dk_ptr, row, live, head, keys, dk, HEADS, KEY)

            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = summed(masks_ptr, BEFORE, written * k, tl.zeros_like(dgamma), DEPTH)
            dg = summed(masks_ptr, FROM, dgamma, dg, DEPTH) + carried[None, :]
            dg = _plus_written(dg, dg_ptr, row, live, head, keys, HEADS, KEY)
            store_head(dg_ptr, row, live, head, keys, tl.where(gated[:, None], dg, 0.0), HEADS, KEY)
        store(gates_at(dbeta_ptr, row, head, HEADS, CHUNK), dbeta, live)
        if NORMALIZE:
            # The norm needs whole rows, which other threads have written.
            tl.debug_barrier()
            _undo_norm(dq_ptr, q_ptr, q_stride, row, live, head, HEADS, KEY, KEYS)
            _undo_norm(dk_ptr, k_ptr, k_stride, row, live, head, HEADS, KEY, KEYS)
