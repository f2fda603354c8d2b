"""What differs when each channel of the keys has its own decay, which then cannot leave a sum over them.

The decay between two tokens is cut at a point between them, and each token takes its part. Neither part
exceeds one, whatever the gates. The chunk is halved again and again, and the pairs of one *level* are those
that such a halving parts. They share that cut, so a level is one product. The sums of gates are products too,
with a mask, so that nothing cancels in them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import dot
from ...runtime.jit import LOG2_E, rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from .layout import (
    BETA,
    DBETA,
    FROM_START,
    K_READS,
    K_WRITES,
    Q_READS,
    Sizes,
    add_product,
    as_heads,
    block_of,
    gates_at,
    last_at,
    load_head,
    locate_chunk,
    matrix_at,
    part_at,
    plane_at,
    product,
    slot_count,
    store_head,
    through_norm,
    within_documents,
)

DECAY = DotTuning(block=64, warps=4, stages=1)

# A slot's tiles in `Decayed`: e · Q, e · K and f · K.
READING_QUERIES, READING_KEYS, WRITING_KEYS = (tl.constexpr(tile) for tile in range(3))
# The masks, by the tokens that they pick. The last is the first of one for each level.
UP_TO, AFTER, FROM, BEFORE, TO_THE_CUT = (tl.constexpr(mask) for mask in range(5))


class Decayed(NamedTuple):
    """What the scan takes in place of the queries and keys. Each pass makes it anew, since it is large."""

    # [slots, 3, chunk, keys]
    tiles: Tensor
    # [slots, keys]: what is left of each row of the incoming state at the chunk's end.
    left: Tensor


class Gates(NamedTuple):
    g: Tensor
    # [masks, chunk, chunk]. A mask's row picks the tokens that are summed for one token.
    masks: Tensor | None


@triton.jit
def _is_later(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (token >> level) & 1 == 1


@triton.jit
def _parted(level: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The pairs of a level, on both sides of the diagonal."""
    halves = tl.arange(0, CHUNK) >> level
    return (halves ^ 1)[:, None] == halves[None, :]


@triton.jit
def channel_masks_kernel(masks_ptr: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Loading a mask costs the other kernels far less than making it."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    for which in range(tl.program_id(0), TO_THE_CUT + CHUNK.bit_length() - 1, tl.num_programs(0)):
        level = tl.maximum(which - TO_THE_CUT, 0)
        # From the cut to a token of a later half, and from a token of an earlier half to the cut.
        picked = (i >> level == j >> level) & ((j <= i) == _is_later(i, level))
        picked = tl.where(which == UP_TO, j <= i, tl.where(which == AFTER, j > i, picked))
        picked = tl.where(which == FROM, j >= i, tl.where(which == BEFORE, j < i, picked))
        tl.store(matrix_at(masks_ptr, which, CHUNK), rounded(tl.where(picked, 1.0, 0.0), tl.bfloat16))


def with_masks(g: Tensor, chunk: int) -> Gates:
    """There are none unless each channel has its own g."""
    if g.ndim == 3:
        return Gates(g.contiguous(), None)
    masks = g.new_empty((TO_THE_CUT.value + chunk.bit_length() - 1, chunk, chunk), dtype=torch.bfloat16)
    launch(channel_masks_kernel, min(len(masks), describe(g.device).max_programs), 4, masks, CHUNK=chunk)
    return Gates(g.contiguous(), masks)


@triton.jit
def _summed(
    masks_ptr: tl.tensor, which: tl.tensor, values: tl.tensor, total: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Adds to each row of `total` the rows of `values` that the mask picks, with 16 bits at least."""
    mask = tl.load(matrix_at(masks_ptr, which, values.shape[0]))
    return dot(mask, values, total, 2 if DEPTH < 2 else DEPTH)


@triton.jit
def _decay(masks_ptr: tl.tensor, which: tl.tensor, g: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.exp2(_summed(masks_ptr, which, g, tl.zeros(g.shape, tl.float32), DEPTH) * LOG2_E)


@triton.jit
def _times(x: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return rounded(x.to(tl.float32) * decay, x.dtype)


@triton.jit
def channel_pairs(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, g_ptr: tl.tensor,
    masks_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, gated: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Q Kᵀ up to the diagonal and K Kᵀ below it, under the decays. The other entries mean nothing."""
    chunk: tl.constexpr = live.shape[0]
    diagonal = tl.arange(0, chunk)[:, None] == tl.arange(0, chunk)[None, :]
    attention, overlap = tl.zeros((chunk, chunk), tl.float32), tl.zeros((chunk, chunk), tl.float32)
    for start in tl.range(0, KEYS, BLOCK, num_stages=1):
        keys = start + tl.arange(0, BLOCK)
        q = load_head(q_ptr, q_stride, row, live, head, keys, KEY)
        k = load_head(k_ptr, k_stride, row, live, head, keys, KEY)
        g = load_head(g_ptr, HEADS * KEY, row, gated, head, keys, KEY)
        attention += tl.where(diagonal, product(q, tl.trans(k), DEPTH), 0.0)
        for level in tl.range(0, chunk.value.bit_length() - 1, num_stages=STAGES):
            decay, parted = _decay(masks_ptr, level + TO_THE_CUT, g, DEPTH), _parted(level, chunk)
            cut_k = _times(k, decay)
            attention += tl.where(parted, product(_times(q, decay), tl.trans(cut_k), DEPTH), 0.0)
            overlap += tl.where(parted, product(cut_k, tl.trans(cut_k), DEPTH), 0.0)
    return attention, overlap


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_decay_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, g_ptr: tl.tensor,
    masks_ptr: tl.tensor, starts_ptr: tl.tensor, tiles_ptr: tl.tensor, left_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1):
        slot, keys = item // (KEYS // BLOCK), item % (KEYS // BLOCK) * BLOCK + tl.arange(0, BLOCK)
        row, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, row, live, slot % HEADS, keys, KEY)
        k = load_head(k_ptr, k_stride, row, live, slot % HEADS, keys, KEY)
        g = load_head(
            g_ptr, HEADS * KEY, row, within_documents(starts_ptr, row, live), slot % HEADS, keys, KEY
        )
        from_start = _decay(masks_ptr, UP_TO, g, DEPTH)
        to_end = _decay(masks_ptr, AFTER, g, DEPTH)
        tl.store(
            part_at(tiles_ptr, 3 * slot + READING_QUERIES, index, keys, CHUNK, KEYS), _times(q, from_start)
        )
        tl.store(part_at(tiles_ptr, 3 * slot + READING_KEYS, index, keys, CHUNK, KEYS), _times(k, from_start))
        tl.store(part_at(tiles_ptr, 3 * slot + WRITING_KEYS, index, keys, CHUNK, KEYS), _times(k, to_end))
        tl.store(left_ptr + tl.cast(slot, tl.int64) * KEYS + keys, tl.exp(tl.sum(g.to(tl.float32), 0)))


def decayed(q: Tensor, k: Tensor, gates: Gates, starts: Tensor | None, sizes: Sizes) -> Decayed:
    device, slots = describe(k.device), slot_count(k, sizes.chunk)
    block = block_of(device, DECAY, sizes, sizes.keys)
    found = Decayed(
        k.new_empty((slots, 3, sizes.chunk, sizes.keys)),
        k.new_empty((slots, sizes.keys), dtype=torch.float32),
    )
    items = slots * (sizes.keys // block)
    launch(
        channel_decay_kernel, min(items, device.max_dot_programs), DECAY.warps,
        *as_heads(q), *as_heads(k), *gates, starts, *found, k.shape[1], items,
        BLOCK=block, **sizes.named(),
    )  # fmt: skip
    return found


@triton.jit
def _mirrored(pointer: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    index, lower = tl.arange(0, CHUNK), tl.load(matrix_at(pointer, slot, CHUNK))
    return tl.where(index[:, None] > index[None, :], lower, tl.trans(lower))


@triton.jit
def _through_pairs(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, masks_ptr: tl.tensor, dattention_ptr: tl.tensor,
    doverlap_ptr: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr, STAGES: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The gradients of a block of q, k and γ, from those of `channel_pairs`."""
    index = tl.arange(0, CHUNK)
    own = tl.load(dattention_ptr + tl.cast(slot, tl.int64) * (CHUNK * CHUNK) + index * (CHUNK + 1))
    own = own.to(tl.float32)[:, None]
    dq, dk, dgamma = own * k.to(tl.float32), own * q.to(tl.float32), tl.zeros(q.shape, tl.float32)
    dattention, doverlap = _mirrored(dattention_ptr, slot, CHUNK), _mirrored(doverlap_ptr, slot, CHUNK)
    for level in tl.range(0, CHUNK.bit_length() - 1, num_stages=STAGES):
        decay, later = _decay(masks_ptr, level + TO_THE_CUT, g, DEPTH), _is_later(index[:, None], level)
        parted, nothing = _parted(level, CHUNK), tl.zeros_like(doverlap)
        # In P, a pair's later token is a query and its earlier one a key.
        cut, cut_k = _times(tl.where(later, q, k), decay), _times(k, decay)
        dcut = product(tl.where(parted, dattention, nothing), cut, DEPTH)
        dcut_k = product(tl.where(parted, doverlap, nothing), cut_k, DEPTH)
        dq += tl.where(later, dcut, 0.0) * decay
        dk += tl.where(later, dcut_k, dcut_k + dcut) * decay
        # A pair adds to γ at its later token what it takes at its earlier one. Only with the rounded
        # operands do the two cancel.
        dgamma += tl.where(later, 1.0, -1.0) * (dcut * cut.to(tl.float32) + dcut_k * cut_k.to(tl.float32))
    return dq, dk, dgamma


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_gradients_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, factors_ptr: tl.tensor,
    dattention_ptr: tl.tensor, doverlap_ptr: tl.tensor, sums_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, do_ptr: tl.tensor, do_stride: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    g_ptr: tl.tensor, masks_ptr: tl.tensor, starts_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    NORMALIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """It stands for both the queries' and the keys' kernel of `gradients`."""
    index = tl.arange(0, CHUNK)
    for slot in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % HEADS
        row, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        gated = within_documents(starts_ptr, row, live)
        dbeta = tl.load(plane_at(sums_ptr, slot, DBETA, CHUNK))
        for first in tl.range(0, KEYS, KEY_BLOCK, num_stages=1, disable_licm=True):
            keys = first + tl.arange(0, KEY_BLOCK)
            q = load_head(q_ptr, q_stride, row, live, head, keys, KEY)
            k = load_head(k_ptr, k_stride, row, live, head, keys, KEY)
            g = load_head(g_ptr, HEADS * KEY, row, gated, head, keys, KEY)
            dq, dk, dgamma = _through_pairs(
                q, k, g, masks_ptr, dattention_ptr, doverlap_ptr, slot, CHUNK, STAGES, DEPTH
            )

            asked, read, written = tl.zeros_like(dq), tl.zeros_like(dq), tl.zeros_like(dq)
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

            from_start = _decay(masks_ptr, UP_TO, g, DEPTH)
            asked *= from_start * tl.load(plane_at(factors_ptr, slot, Q_READS, CHUNK))[:, None]
            store_head(dq_ptr, row, live, head, keys, dq + asked, HEADS, KEY)
            read *= from_start * -tl.load(plane_at(factors_ptr, slot, K_READS, CHUNK))[:, None]
            dbeta += tl.sum(read * k.to(tl.float32), 1)
            read *= tl.load(plane_at(factors_ptr, slot, BETA, CHUNK))[:, None]
            dgamma += asked * q.to(tl.float32) + read * k.to(tl.float32)
            written *= _decay(masks_ptr, AFTER, g, DEPTH)
            written *= tl.load(plane_at(factors_ptr, slot, K_WRITES, CHUNK))[:, None]
            store_head(dk_ptr, row, live, head, keys, dk + read + written, HEADS, KEY)

            # A gate is part of γ from its token on, of f for the tokens before, and of the whole decay.
            dg = _summed(masks_ptr, FROM, dgamma, tl.zeros_like(dgamma), DEPTH)
            dg = _summed(masks_ptr, BEFORE, written * k.to(tl.float32), dg, DEPTH)
            left = tl.exp(tl.sum(g.to(tl.float32), 0)) * tl.load(
                last_at(factors_ptr, slot, FROM_START, CHUNK)
            )
            dg = tl.where(gated[:, None], dg + (carried * left)[None, :], 0.0)
            store_head(dg_ptr, row, live, head, keys, dg, HEADS, KEY)
        store(gates_at(dbeta_ptr, row, head, HEADS, CHUNK), dbeta, live)
        if NORMALIZE:
            # The norm needs whole row, which other threads have written.
            tl.debug_barrier()
            _undo_norm(dq_ptr, q_ptr, q_stride, row, live, head, HEADS, KEY, KEYS)
            _undo_norm(dk_ptr, k_ptr, k_stride, row, live, head, HEADS, KEY, KEYS)


@triton.jit
def _undo_norm(
    dx_ptr: tl.tensor, x_ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    keys = tl.arange(0, KEYS)
    dx = load_head(dx_ptr, HEADS * KEY, row, live, head, keys, KEY).to(tl.float32)
    dx = through_norm(dx, load_head(x_ptr, stride, row, live, head, keys, KEY))
    tl.debug_barrier()
    store_head(dx_ptr, row, live, head, keys, dx, HEADS, KEY)
