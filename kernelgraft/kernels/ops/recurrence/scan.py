"""The walk from chunk to chunk. A program holds a block of one head's state in registers, for one segment.

It holds the state transposed. Every product then has a loaded tile on its right, and no product's result is
transposed into the left of another, a pattern that Triton 3.4 to 3.7 miscompiles for Hopper.

A scan that `summarises` starts each segment from nothing, and writes only its last state: see `segments`.
That is decided at run time, so that a longer sequence compiles nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning, ceil_div
from .channels import READING_KEYS, READING_QUERIES, WRITING_KEYS, Decayed
from .layout import (
    BETA,
    DOCUMENT,
    FROM_START,
    K_READS,
    K_WRITES,
    Q_READS,
    Prepared,
    Sizes,
    add_product,
    as_heads,
    block_at,
    block_of,
    last_at,
    load_head,
    locate_tokens,
    matrix_at,
    plane_at,
    product,
)

FORWARD = DotTuning(block=128, warps=8, stages=3)
BACKWARD = DotTuning(block=128, warps=8, stages=3)
# For a narrower block, and for the forward walk without its outputs. Two such programs share a core.
NARROW = DotTuning(block=64, warps=4, stages=2)

AT_RUN_TIME = ["n_sequences", "n_tokens", "n_items", "blocks", "span", "has_first", "has_last", "summarises"]
CHUNKS_AT_ONCE = tl.constexpr(64)


@triton.jit
def _locate_state(
    item: tl.tensor, blocks: tl.tensor, pitch: tl.tensor, summarises: tl.tensor,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The values of a program's block, and its offsets and mask in [segments, batch, heads, key, pitch]."""
    values, keys = item % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, KEYS)[None, :]
    offsets = (tl.cast(item // blocks, tl.int64) * KEY + keys) * pitch + values[:, None]
    return values, offsets, (keys < KEY) & (values < tl.where(summarises != 0, pitch, VALUE))[:, None]


@triton.jit
def _store_last(
    last_ptr: tl.tensor, state: tl.tensor, has_last: tl.tensor, item: tl.tensor, blocks: tl.tensor,
    pitch: tl.tensor, summarises: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    # Once or never. Triton 3.6 cannot compile an `if` here for sm_100, and a mask spills more registers.
    for _trip in range(has_last):
        _, own, mask = _locate_state(
            item, blocks, pitch, summarises, KEY, VALUE, state.shape[1], state.shape[0]
        )
        store(last_ptr + own, state, mask)


@triton.jit
def _locate_segment(
    state: tl.tensor, n_sequences: tl.tensor, n_chunks: tl.tensor, span: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its sequence and head, its first chunk, and the one after its last."""
    begin = state // HEADS // n_sequences * span
    return state // HEADS % n_sequences, state % HEADS, begin, tl.minimum(begin + span, n_chunks)


@triton.jit
def _outermost_starts(
    factors_ptr: tl.tensor, first_slot: tl.tensor, begin: tl.tensor, end: tl.tensor,
    HEADS: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first and the last chunk in which a document starts. Without any, the last and the first of all."""
    first, last = end - 1, begin
    for start in range(begin, end, CHUNKS_AT_ONCE):
        chunks = start + tl.arange(0, CHUNKS_AT_ONCE)
        starts = load(last_at(factors_ptr, first_slot + chunks * HEADS, DOCUMENT, CHUNK), chunks < end) > 0
        first = tl.minimum(first, tl.min(tl.where(starts, chunks, first)))
        last = tl.maximum(last, tl.max(tl.where(starts, chunks, last)))
    return first, last


@triton.jit
def _values_at(
    pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    values: tl.tensor, VALUE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers and mask of a head's tile, as [values, chunk]."""
    offsets = tl.arange(0, live.shape[0])[None, :] * stride + values[:, None]
    return pointer + (row * stride + head * VALUE) + offsets, live[None, :] & (values < VALUE)[:, None]


@triton.jit
def _factor(factors_ptr: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(plane_at(factors_ptr, slot, PLANE, CHUNK)[None, :])


@triton.jit
def _tile(
    pointer: tl.tensor, stride: tl.tensor, tiles_ptr: tl.tensor, slot: tl.tensor, row: tl.tensor,
    live: tl.tensor, key_head: tl.tensor, WHICH: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A chunk's queries or keys: as they were given, or with their channels' decays."""
    if tiles_ptr is None:
        return load_head(pointer, stride, row, live, key_head, tl.arange(0, KEYS), KEY)
    else:
        return tl.load(
            block_at(tiles_ptr, 3 * slot + WHICH, tl.arange(0, live.shape[0]), live.shape[0], KEYS)
        )


@triton.jit
def _what_is_left(
    state: tl.tensor, factors_ptr: tl.tensor, left_ptr: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    left = tl.load(last_at(factors_ptr, slot, FROM_START, CHUNK))
    if left_ptr is not None:
        keys: tl.constexpr = state.shape[1]
        left = left * tl.load(left_ptr + tl.cast(slot, tl.int64) * keys + tl.arange(0, keys)[None, :])
    return state * left


@triton.jit(do_not_specialize=AT_RUN_TIME)
def recurrence_scan_forward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    v_ptr: tl.tensor, v_stride: tl.tensor, skip_ptr: tl.tensor, tiles_ptr: tl.tensor, left_ptr: tl.tensor,
    factors_ptr: tl.tensor, attention_ptr: tl.tensor, inverse_ptr: tl.tensor,
    first_ptr: tl.tensor, last_ptr: tl.tensor, pitch: tl.tensor,
    o_ptr: tl.tensor, states_ptr: tl.tensor, updates_ptr: tl.tensor,
    n_sequences: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor, blocks: tl.tensor, span: tl.tensor,
    has_first: tl.tensor, has_last: tl.tensor, summarises: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    n_chunks = tl.cdiv(n_tokens, CHUNK)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        sequence, head, begin, end = _locate_segment(item // blocks, n_sequences, n_chunks, span, HEADS)
        values, own, own_mask = _locate_state(item, blocks, pitch, summarises, KEY, VALUE, KEYS, BLOCK)
        state = load(first_ptr + own, own_mask & (has_first != 0))
        if o_ptr is None:
            # The further columns of a summary have no values, and become the segment's transition.
            unit = 0 if inverse_ptr is None else tl.arange(0, KEYS)[None, :]
            state = tl.where(own_mask & (values[:, None] - VALUE == unit), 1.0, state)
            if summarises != 0:
                _, begin = _outermost_starts(
                    factors_ptr, sequence * n_chunks * HEADS + head, begin, end, HEADS, CHUNK
                )
        # The compiler does not fetch the values ahead by itself.
        row, live = locate_tokens(sequence, begin, n_tokens, CHUNK)
        next_v = tl.load(*_values_at(v_ptr, v_stride, row, live, head, values, VALUE), other=0.0)
        for chunk in tl.range(begin, end, num_stages=STAGES):
            slot = (sequence * n_chunks + chunk) * HEADS + head
            row, live = locate_tokens(sequence, chunk, n_tokens, CHUNK)
            k = _tile(k_ptr, k_stride, tiles_ptr, slot, row, live, head // GROUP, READING_KEYS, KEY, KEYS)
            v = next_v.to(tl.float32)
            next_row, next_live = locate_tokens(sequence, chunk + 1, n_tokens, CHUNK)
            next_v = tl.load(
                *_values_at(v_ptr, v_stride, next_row, next_live, head, values, VALUE), other=0.0
            )

            held = rounded(state, dtype)
            if inverse_ptr is None:
                update = v * _factor(factors_ptr, slot, BETA, CHUNK)
            else:
                rest = v - product(held, tl.trans(k), DEPTH) * _factor(factors_ptr, slot, K_READS, CHUNK)
                inverse = tl.load(matrix_at(inverse_ptr, slot, CHUNK))
                update = product(rest * _factor(factors_ptr, slot, BETA, CHUNK), tl.trans(inverse), DEPTH)
            if o_ptr is not None:
                q = _tile(
                    q_ptr, q_stride, tiles_ptr, slot, row, live, head // GROUP, READING_QUERIES, KEY, KEYS
                )
                o = product(held, tl.trans(q), DEPTH) * _factor(factors_ptr, slot, Q_READS, CHUNK)
                if skip_ptr is not None:
                    o += v * tl.load(skip_ptr + head).to(tl.float32)
                o = add_product(o, update, tl.trans(tl.load(matrix_at(attention_ptr, slot, CHUNK))), DEPTH)
                pointers, mask = _values_at(o_ptr, HEADS * VALUE, row, live, head, values, VALUE)
                store(pointers, o, mask)
            else:
                tl.store(block_at(states_ptr, slot, values, VALUES, KEYS), held, mask=summarises == 0)
                store(block_at(updates_ptr, slot, values, VALUES, CHUNK), update, summarises == 0)
            if tiles_ptr is not None:
                k = _tile(k_ptr, k_stride, tiles_ptr, slot, row, live, head, WRITING_KEYS, KEY, KEYS)
            update *= _factor(factors_ptr, slot, K_WRITES, CHUNK)
            state = add_product(_what_is_left(state, factors_ptr, left_ptr, slot, CHUNK), update, k, DEPTH)
        _store_last(last_ptr, state, has_last, item, blocks, pitch, summarises, KEY, VALUE)


@triton.jit(do_not_specialize=AT_RUN_TIME)
def recurrence_scan_backward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, skip_ptr: tl.tensor, tiles_ptr: tl.tensor, left_ptr: tl.tensor,
    factors_ptr: tl.tensor, attention_ptr: tl.tensor, inverse_ptr: tl.tensor,
    first_ptr: tl.tensor, last_ptr: tl.tensor, pitch: tl.tensor,
    dv_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    n_sequences: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor, blocks: tl.tensor, span: tl.tensor,
    has_first: tl.tensor, has_last: tl.tensor, summarises: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    n_chunks = tl.cdiv(n_tokens, CHUNK)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        sequence, head, begin, end = _locate_segment(item // blocks, n_sequences, n_chunks, span, HEADS)
        values, own, own_mask = _locate_state(item, blocks, pitch, summarises, KEY, VALUE, KEYS, BLOCK)
        dstate = load(first_ptr + own, own_mask & (has_first != 0))
        if summarises != 0:
            first_slot = sequence * n_chunks * HEADS + head
            end = _outermost_starts(factors_ptr, first_slot, begin, end, HEADS, CHUNK)[0] + 1
        for done in tl.range(0, end - begin, num_stages=STAGES):
            chunk = end - 1 - done
            slot = (sequence * n_chunks + chunk) * HEADS + head
            row, live = locate_tokens(sequence, chunk, n_tokens, CHUNK)
            q = _tile(q_ptr, q_stride, tiles_ptr, slot, row, live, head // GROUP, READING_QUERIES, KEY, KEYS)
            k = _tile(k_ptr, k_stride, tiles_ptr, slot, row, live, head // GROUP, WRITING_KEYS, KEY, KEYS)
            do = tl.load(*_values_at(do_ptr, do_stride, row, live, head, values, VALUE), other=0.0)

            held = rounded(dstate, dtype)
            drest = product(held, tl.trans(k), DEPTH) * _factor(factors_ptr, slot, K_WRITES, CHUNK)
            drest = add_product(drest, do, tl.load(matrix_at(attention_ptr, slot, CHUNK)), DEPTH)
            if inverse_ptr is not None:
                drest = product(drest, tl.load(matrix_at(inverse_ptr, slot, CHUNK)), DEPTH)
            dv = drest * _factor(factors_ptr, slot, BETA, CHUNK)
            whole = (
                dv if skip_ptr is None else dv + do.to(tl.float32) * tl.load(skip_ptr + head).to(tl.float32)
            )
            pointers, mask = _values_at(dv_ptr, HEADS * VALUE, row, live, head, values, VALUE)
            store(pointers, whole, mask & (summarises == 0))
            tl.store(block_at(dstates_ptr, slot, values, VALUES, KEYS), held, mask=summarises == 0)
            store(block_at(drests_ptr, slot, values, VALUES, CHUNK), drest, summarises == 0)
            read = do.to(tl.float32) * _factor(factors_ptr, slot, Q_READS, CHUNK)
            dstate = add_product(_what_is_left(dstate, factors_ptr, left_ptr, slot, CHUNK), read, q, DEPTH)
            if inverse_ptr is not None:
                if tiles_ptr is not None:
                    k = _tile(k_ptr, k_stride, tiles_ptr, slot, row, live, head, READING_KEYS, KEY, KEYS)
                dstate = add_product(dstate, dv * -_factor(factors_ptr, slot, K_READS, CHUNK), k, DEPTH)
        _store_last(last_ptr, dstate, has_last, item, blocks, pitch, summarises, KEY, VALUE)


class Scan(NamedTuple):
    """It turns `source` into an output: v into o, or going `backward`, do into dv."""

    q: Tensor
    k: Tensor
    source: Tensor
    skip: Tensor | None
    decayed: Decayed | None
    prepared: Prepared
    sizes: Sizes
    backward: bool

    def _launch(
        self, first: Tensor | None, last: Tensor | None, outputs: tuple[Tensor | None, ...], summarises: bool
    ) -> None:
        q, k, source, skip, decayed, (factors, attention, inverse, _), sizes, backward = self
        kernel: Any = recurrence_scan_backward_kernel if backward else recurrence_scan_forward_kernel
        tuning = BACKWARD if backward else NARROW if outputs[0] is None else FORWARD
        device, edges = describe(k.device), last if first is None else first
        segments, pitch = (1, sizes.value) if edges is None else (len(edges), edges.shape[-1])
        overflows_tensor_memory = backward and device.tensor_memory
        if overflows_tensor_memory or block_of(device, tuning, sizes, sizes.values) < tuning.block:
            tuning = NARROW
        block = block_of(device, tuning, sizes, sizes.values)
        blocks = ceil_div(pitch if summarises else sizes.values, block)
        items = segments * k.shape[0] * sizes.heads * blocks
        columns = (2 if decayed is None else 3) * sizes.keys + block + 2 * sizes.chunk
        stages = device.shared_bytes * 7 // 8 // (k.element_size() * sizes.chunk * columns)
        # What a launch leaves untouched still needs an address.
        ends = (factors if state is None else state for state in (first, last))
        launch(
            kernel, min(items, device.max_dot_programs), tuning.warps,
            *as_heads(q), *as_heads(k), *as_heads(source), skip, *decayed or (None, None),
            factors, attention, inverse, *ends, pitch, *outputs,
            *k.shape[:2], items, blocks, ceil_div(k.shape[1], segments * sizes.chunk),
            int(first is not None), int(last is not None), int(summarises), BLOCK=block,
            STAGES=max(min(tuning.stages, stages), 1) if device.pipelines_chains else 1, **sizes.named(),
        )  # fmt: skip

    def run(
        self,
        first: Tensor | None,
        last: Tensor | None = None,
        out: Tensor | None = None,
        states: Tensor | None = None,
        updates: Tensor | None = None,
    ) -> None:
        """From each segment's `first` state to its `last`. Those are float32, and their rows may be wider."""
        self._launch(first, last, (out, states, updates), False)

    def summarise(self, last: Tensor) -> None:
        unwritten = self.prepared.attention
        self._launch(None, last, (unwritten if self.backward else None, unwritten, unwritten), True)
