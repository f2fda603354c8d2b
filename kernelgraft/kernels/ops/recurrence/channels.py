"""What differs when each channel of the keys has its own decay, which then cannot leave a sum over them.

The decay between two tokens is cut at a point between them, and each token takes its part. Neither part
exceeds one, whatever the gates. The chunk is halved again and again, and the pairs of one *level* are those
that such a halving parts. They share that cut, so a level is one matmul. The sums of gates are matmuls too,
with a mask, so that nothing cancels in them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import dot
from ...runtime.jit import LOG2_E, rounded
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from .layout import (
    Inputs,
    Spec,
    as_heads,
    block_of,
    load_channels,
    load_head,
    locate_chunk,
    matmul,
    matrix_at,
    part_at,
    within_documents,
)

DECAY = DotTuning(block=64, warps=4, stages=1)

# A slot's tiles from `decayed`: e · Q, e · K and f · K.
READING_QUERIES, READING_KEYS, WRITING_KEYS = (tl.constexpr(tile) for tile in range(3))
# The masks, by the tokens that they pick. The last is the first of one for each level.
UP_TO, AFTER, FROM, BEFORE, TO_THE_CUT = (tl.constexpr(mask) for mask in range(5))


class Gates(NamedTuple):
    g: Tensor
    # [masks, chunk, chunk]. A mask's row picks the tokens that are summed for one token.
    masks: Tensor | None


@triton.jit
def is_later(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (token >> level) & 1 == 1


@triton.jit
def parted_at(level: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The pairs of a level, on both sides of the diagonal."""
    halves = tl.arange(0, SPEC.chunk) >> level
    return (halves ^ 1)[:, None] == halves[None, :]


@triton.jit
def channel_masks_kernel(masks_ptr: tl.tensor, SPEC: tl.constexpr) -> None:
    """Loading a mask costs the other kernels far less than making it."""
    i, j = tl.arange(0, SPEC.chunk)[:, None], tl.arange(0, SPEC.chunk)[None, :]
    for which in range(tl.program_id(0), TO_THE_CUT + SPEC.chunk.bit_length() - 1, tl.num_programs(0)):
        level = tl.maximum(which - TO_THE_CUT, 0)
        # From the cut to a token of a later half, and from a token of an earlier half to the cut.
        picked = (i >> level == j >> level) & ((j <= i) == is_later(i, level))
        picked = tl.where(which == UP_TO, j <= i, tl.where(which == AFTER, j > i, picked))
        picked = tl.where(which == FROM, j >= i, tl.where(which == BEFORE, j < i, picked))
        tl.store(matrix_at(masks_ptr, which, SPEC), rounded(tl.where(picked, 1.0, 0.0), tl.bfloat16))


def with_masks(g: Tensor, spec: Spec) -> Gates:
    """`g` and its masks, of which there are none unless each channel has its own g."""
    if not spec.by_channel:
        return Gates(g.contiguous(), None)
    count = TO_THE_CUT.value + spec.chunk.bit_length() - 1
    masks = g.new_empty((count, spec.chunk, spec.chunk), dtype=torch.bfloat16)
    launch(channel_masks_kernel, min(count, describe(g.device).max_programs), 4, masks, SPEC=spec)
    return Gates(g.contiguous(), masks)


@triton.jit
def summed(
    masks_ptr: tl.tensor, which: tl.tensor, values: tl.tensor, total: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Adds to each row of `total` the rows of `values` that the mask picks, with 16 bits at least."""
    return dot(tl.load(matrix_at(masks_ptr, which, SPEC)), values, total, 2 if SPEC.terms < 2 else SPEC.terms)


@triton.jit
def decay_over(masks_ptr: tl.tensor, which: tl.tensor, g: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tl.exp2(summed(masks_ptr, which, g, tl.zeros(g.shape, tl.float32), SPEC) * LOG2_E)


@triton.jit
def times(x: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return rounded(x.to(tl.float32) * decay, x.dtype)


@triton.jit
def channel_pairs(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, g_ptr: tl.tensor,
    masks_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, gated: tl.tensor, head: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Q Kᵀ up to the diagonal and K Kᵀ below it, under the decays. The other entries mean nothing."""
    chunk: tl.constexpr = SPEC.chunk
    diagonal = tl.arange(0, chunk)[:, None] == tl.arange(0, chunk)[None, :]
    attention, overlap = tl.zeros((chunk, chunk), tl.float32), tl.zeros((chunk, chunk), tl.float32)
    for start in tl.range(0, SPEC.padded_key, BLOCK, num_stages=1):
        keys = start + tl.arange(0, BLOCK)
        q = load_head(q_ptr, q_stride, row, live, head, keys, SPEC.key_dim)
        k = load_head(k_ptr, k_stride, row, live, head, keys, SPEC.key_dim)
        g = load_channels(g_ptr, row, gated, head, keys, SPEC)
        attention += tl.where(diagonal, matmul(q, tl.trans(k), SPEC), 0.0)
        for level in tl.range(0, SPEC.chunk.bit_length() - 1, num_stages=STAGES):
            decay, parted = decay_over(masks_ptr, level + TO_THE_CUT, g, SPEC), parted_at(level, SPEC)
            cut_k = times(k, decay)
            attention += tl.where(parted, matmul(times(q, decay), tl.trans(cut_k), SPEC), 0.0)
            overlap += tl.where(parted, matmul(cut_k, tl.trans(cut_k), SPEC), 0.0)
    return attention, overlap


@triton.jit
def decayed_at(
    tiles_ptr: tl.tensor, slot: tl.tensor, WHICH: tl.constexpr, tokens: tl.tensor, keys: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return part_at(tiles_ptr, 3 * slot + WHICH, tokens, keys, SPEC.chunk, SPEC.padded_key)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def channel_decay_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor, g_ptr: tl.tensor,
    masks_ptr: tl.tensor, starts_ptr: tl.tensor, tiles_ptr: tl.tensor, left_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, BLOCK: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SPEC.chunk)
    blocks: tl.constexpr = SPEC.padded_key // BLOCK
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1):
        slot, keys = item // blocks, item % blocks * BLOCK + tl.arange(0, BLOCK)
        row, live = locate_chunk(slot // SPEC.heads, n_tokens, SPEC)
        head = slot % SPEC.heads
        q = load_head(q_ptr, q_stride, row, live, head, keys, SPEC.key_dim)
        k = load_head(k_ptr, k_stride, row, live, head, keys, SPEC.key_dim)
        g = load_channels(g_ptr, row, within_documents(starts_ptr, row, live), head, keys, SPEC)
        from_start = decay_over(masks_ptr, UP_TO, g, SPEC)
        to_end = decay_over(masks_ptr, AFTER, g, SPEC)
        tl.store(decayed_at(tiles_ptr, slot, READING_QUERIES, index, keys, SPEC), times(q, from_start))
        tl.store(decayed_at(tiles_ptr, slot, READING_KEYS, index, keys, SPEC), times(k, from_start))
        tl.store(decayed_at(tiles_ptr, slot, WRITING_KEYS, index, keys, SPEC), times(k, to_end))
        left = left_ptr + tl.cast(slot, tl.int64) * SPEC.padded_key + keys
        tl.store(left, tl.exp(tl.sum(g.to(tl.float32), 0)))


def decayed(inputs: Inputs, gates: Gates, slots: int, spec: Spec) -> tuple[Tensor, Tensor]:
    """What the scan takes in place of the queries and keys. Each pass makes it anew, since it is large.

    The tiles are [slots, 3, chunk, keys]. The second tensor, [slots, keys], is what is left of each row of
    the incoming state at the chunk's end.
    """
    k, device = inputs.k, describe(inputs.k.device)
    block = block_of(device, DECAY, spec, spec.padded_key)
    tiles = k.new_empty((slots, 3, spec.chunk, spec.padded_key))
    left = k.new_empty((slots, spec.padded_key), dtype=torch.float32)
    items = slots * (spec.padded_key // block)
    launch(
        channel_decay_kernel, min(items, device.max_dot_programs), DECAY.warps, *as_heads(inputs.q),
        *as_heads(k), *gates, inputs.starts, tiles, left, k.shape[1], items, BLOCK=block, SPEC=spec,
    )  # fmt: skip
    return tiles, left
