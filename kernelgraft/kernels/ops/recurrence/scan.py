"""The walk from chunk to chunk. A program holds a block of one head's state in registers, for one segment.

It holds the state transposed. Every matmul then has a loaded tile on its right, and no matmul's result is
transposed into the left of another, a pattern that Triton 3.4 to 3.7 miscompiles for Hopper.

A scan that `summarises` starts each segment from nothing, and writes only its last state: see `segments`.
That is decided at run time, so that a longer sequence compiles nothing.

The kernels take four tuples of tensors: what `channels.decayed` made, if each channel has its own decay; the
factors, P and, if the recurrence solves, T; the `ends`, which are the first and the last state; and outputs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning, ceil_div
from ...runtime.rows import dense
from .channels import READING_KEYS, READING_QUERIES, WRITING_KEYS, decayed_at
from .layout import (
    BETA,
    DOCUMENT,
    FROM_START,
    K_READS,
    K_WRITES,
    Q_READS,
    Inputs,
    Prepared,
    Spec,
    add_matmul,
    as_heads,
    block_of,
    last_at,
    load_keys,
    locate_tokens,
    matmul,
    matrix_at,
    plane_at,
    state_at,
    update_at,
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
    BLOCK: tl.constexpr, SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The values of a program's block, and its offsets and mask in [segments, batch, heads, key, pitch]."""
    values, keys = item % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SPEC.padded_key)[None, :]
    offsets = (tl.cast(item // blocks, tl.int64) * SPEC.key_dim + keys) * pitch + values[:, None]
    mask = (keys < SPEC.key_dim) & (values < tl.where(summarises != 0, pitch, SPEC.value_dim))[:, None]
    return values, offsets, mask


@triton.jit
def _store_last(
    last_ptr: tl.tensor, state: tl.tensor, has_last: tl.tensor, item: tl.tensor, blocks: tl.tensor,
    pitch: tl.tensor, summarises: tl.tensor, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    # Once or never. Triton 3.6 cannot compile an `if` here for sm_100, and a mask spills more registers.
    for _trip in range(has_last):
        _, own, mask = _locate_state(item, blocks, pitch, summarises, state.shape[0], SPEC)
        store(last_ptr + own, state, mask)


@triton.jit
def _locate_segment(
    state: tl.tensor, n_sequences: tl.tensor, n_chunks: tl.tensor, span: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A state's sequence and head, its segment's first chunk, and the one after its last."""
    begin = state // SPEC.heads // n_sequences * span
    return state // SPEC.heads % n_sequences, state % SPEC.heads, begin, tl.minimum(begin + span, n_chunks)


@triton.jit
def _outermost_starts(
    factors_ptr: tl.tensor, first_slot: tl.tensor, begin: tl.tensor, end: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last chunk in which a document starts. Without any, the last and the first of all."""
    first, last = end - 1, begin
    for start in range(begin, end, CHUNKS_AT_ONCE):
        chunks = start + tl.arange(0, CHUNKS_AT_ONCE)
        slots = first_slot + chunks * SPEC.heads
        starts = load(last_at(factors_ptr, slots, DOCUMENT, SPEC), chunks < end) > 0
        first = tl.minimum(first, tl.min(tl.where(starts, chunks, first)))
        last = tl.maximum(last, tl.max(tl.where(starts, chunks, last)))
    return first, last


@triton.jit
def _values_at(
    pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    values: tl.tensor, SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers and mask of a head's tile, as [values, chunk]."""
    offsets = tl.arange(0, SPEC.chunk)[None, :] * stride + values[:, None]
    pointers = pointer + (row * stride + head * SPEC.value_dim) + offsets
    return pointers, live[None, :] & (values < SPEC.value_dim)[:, None]


@triton.jit
def _factor(factors_ptr: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return tl.load(plane_at(factors_ptr, slot, PLANE, SPEC)[None, :])


@triton.jit
def _tile(
    pointer: tl.tensor, stride: tl.tensor, decayed: tl.tuple, slot: tl.tensor, row: tl.tensor,
    live: tl.tensor, head: tl.tensor, WHICH: tl.constexpr, SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A chunk's queries or keys: with their channels' decays, or as they were given."""
    if SPEC.by_channel:
        tokens, keys = tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.padded_key)
        return tl.load(decayed_at(decayed[0], slot, WHICH, tokens, keys, SPEC))
    else:
        return load_keys(pointer, stride, row, live, head // SPEC.group, SPEC)


@triton.jit
def _what_is_left(
    state: tl.tensor, factors_ptr: tl.tensor, decayed: tl.tuple, slot: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    left = tl.load(last_at(factors_ptr, slot, FROM_START, SPEC))
    if SPEC.by_channel:
        keys: tl.constexpr = SPEC.padded_key
        left = left * tl.load(decayed[1] + tl.cast(slot, tl.int64) * keys + tl.arange(0, keys)[None, :])
    return state * left


@triton.jit(do_not_specialize=AT_RUN_TIME)
def recurrence_scan_forward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    v_ptr: tl.tensor, v_stride: tl.tensor, skip_ptr: tl.tensor,
    decayed: tl.tuple, prepared: tl.tuple, ends: tl.tuple, pitch: tl.tensor, outputs: tl.tuple,
    n_sequences: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor, blocks: tl.tensor, span: tl.tensor,
    has_first: tl.tensor, has_last: tl.tensor, summarises: tl.tensor,
    SAVES_STATES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """Write o to `outputs`, or with `SAVES_STATES` each chunk's state and update for the backward pass."""
    factors_ptr, attention_ptr = prepared[0], prepared[1]
    first_ptr, last_ptr = ends
    n_chunks = tl.cdiv(n_tokens, SPEC.chunk)
    width: tl.constexpr = SPEC.heads * SPEC.value_dim
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        sequence, head, begin, end = _locate_segment(item // blocks, n_sequences, n_chunks, span, SPEC)
        values, own, own_mask = _locate_state(item, blocks, pitch, summarises, BLOCK, SPEC)
        state = load(first_ptr + own, own_mask & (has_first != 0))
        if SAVES_STATES:
            # The further columns of a summary have no values, and become the segment's transition.
            unit = tl.arange(0, SPEC.padded_key)[None, :] if SPEC.solves else 0
            state = tl.where(own_mask & (values[:, None] - SPEC.value_dim == unit), 1.0, state)
            if summarises != 0:
                first_slot = sequence * n_chunks * SPEC.heads + head
                _, begin = _outermost_starts(factors_ptr, first_slot, begin, end, SPEC)
        # The compiler does not fetch the values ahead by itself.
        row, live = locate_tokens(sequence, begin, n_tokens, SPEC)
        next_v = tl.load(*_values_at(v_ptr, v_stride, row, live, head, values, SPEC), other=0.0)
        for chunk in tl.range(begin, end, num_stages=STAGES):
            slot = (sequence * n_chunks + chunk) * SPEC.heads + head
            row, live = locate_tokens(sequence, chunk, n_tokens, SPEC)
            k = _tile(k_ptr, k_stride, decayed, slot, row, live, head, READING_KEYS, SPEC)
            v = next_v.to(tl.float32)
            next_row, next_live = locate_tokens(sequence, chunk + 1, n_tokens, SPEC)
            next_v = tl.load(*_values_at(v_ptr, v_stride, next_row, next_live, head, values, SPEC), other=0.0)

            held = rounded(state, k_ptr.dtype.element_ty)
            if SPEC.solves:
                rest = v - matmul(held, tl.trans(k), SPEC) * _factor(factors_ptr, slot, K_READS, SPEC)
                inverse = tl.load(matrix_at(prepared[2], slot, SPEC))
                update = matmul(rest * _factor(factors_ptr, slot, BETA, SPEC), tl.trans(inverse), SPEC)
            else:
                update = v * _factor(factors_ptr, slot, BETA, SPEC)
            if SAVES_STATES:
                states_ptr, updates_ptr = outputs
                tl.store(state_at(states_ptr, slot, values, SPEC), held, mask=summarises == 0)
                store(update_at(updates_ptr, slot, values, SPEC), update, summarises == 0)
            else:
                q = _tile(q_ptr, q_stride, decayed, slot, row, live, head, READING_QUERIES, SPEC)
                o = matmul(held, tl.trans(q), SPEC) * _factor(factors_ptr, slot, Q_READS, SPEC)
                if skip_ptr is not None:
                    o += v * tl.load(skip_ptr + head).to(tl.float32)
                o = add_matmul(o, update, tl.trans(tl.load(matrix_at(attention_ptr, slot, SPEC))), SPEC)
                pointers, mask = _values_at(outputs[0], width, row, live, head, values, SPEC)
                store(pointers, o, mask)
            if SPEC.by_channel:
                k = _tile(k_ptr, k_stride, decayed, slot, row, live, head, WRITING_KEYS, SPEC)
            update *= _factor(factors_ptr, slot, K_WRITES, SPEC)
            state = add_matmul(_what_is_left(state, factors_ptr, decayed, slot, SPEC), update, k, SPEC)
        _store_last(last_ptr, state, has_last, item, blocks, pitch, summarises, SPEC)


@triton.jit(do_not_specialize=AT_RUN_TIME)
def recurrence_scan_backward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, skip_ptr: tl.tensor,
    decayed: tl.tuple, prepared: tl.tuple, ends: tl.tuple, pitch: tl.tensor, outputs: tl.tuple,
    n_sequences: tl.tensor, n_tokens: tl.tensor, n_items: tl.tensor, blocks: tl.tensor, span: tl.tensor,
    has_first: tl.tensor, has_last: tl.tensor, summarises: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    factors_ptr, attention_ptr = prepared[0], prepared[1]
    first_ptr, last_ptr = ends
    dv_ptr, dstates_ptr, drests_ptr = outputs
    n_chunks = tl.cdiv(n_tokens, SPEC.chunk)
    width: tl.constexpr = SPEC.heads * SPEC.value_dim
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        sequence, head, begin, end = _locate_segment(item // blocks, n_sequences, n_chunks, span, SPEC)
        values, own, own_mask = _locate_state(item, blocks, pitch, summarises, BLOCK, SPEC)
        dstate = load(first_ptr + own, own_mask & (has_first != 0))
        if summarises != 0:
            first_slot = sequence * n_chunks * SPEC.heads + head
            end = _outermost_starts(factors_ptr, first_slot, begin, end, SPEC)[0] + 1
        for done in tl.range(0, end - begin, num_stages=STAGES):
            chunk = end - 1 - done
            slot = (sequence * n_chunks + chunk) * SPEC.heads + head
            row, live = locate_tokens(sequence, chunk, n_tokens, SPEC)
            q = _tile(q_ptr, q_stride, decayed, slot, row, live, head, READING_QUERIES, SPEC)
            k = _tile(k_ptr, k_stride, decayed, slot, row, live, head, WRITING_KEYS, SPEC)
            do = tl.load(*_values_at(do_ptr, do_stride, row, live, head, values, SPEC), other=0.0)

            held = rounded(dstate, k_ptr.dtype.element_ty)
            drest = matmul(held, tl.trans(k), SPEC) * _factor(factors_ptr, slot, K_WRITES, SPEC)
            drest = add_matmul(drest, do, tl.load(matrix_at(attention_ptr, slot, SPEC)), SPEC)
            if SPEC.solves:
                drest = matmul(drest, tl.load(matrix_at(prepared[2], slot, SPEC)), SPEC)
            dv = drest * _factor(factors_ptr, slot, BETA, SPEC)
            whole = dv
            if skip_ptr is not None:
                whole = dv + do.to(tl.float32) * tl.load(skip_ptr + head).to(tl.float32)
            pointers, mask = _values_at(dv_ptr, width, row, live, head, values, SPEC)
            store(pointers, whole, mask & (summarises == 0))
            tl.store(state_at(dstates_ptr, slot, values, SPEC), held, mask=summarises == 0)
            store(update_at(drests_ptr, slot, values, SPEC), drest, summarises == 0)
            read = do.to(tl.float32) * _factor(factors_ptr, slot, Q_READS, SPEC)
            dstate = add_matmul(_what_is_left(dstate, factors_ptr, decayed, slot, SPEC), read, q, SPEC)
            if SPEC.solves:
                if SPEC.by_channel:
                    k = _tile(k_ptr, k_stride, decayed, slot, row, live, head, READING_KEYS, SPEC)
                dstate = add_matmul(dstate, dv * -_factor(factors_ptr, slot, K_READS, SPEC), k, SPEC)
        _store_last(last_ptr, dstate, has_last, item, blocks, pitch, summarises, SPEC)


class Scan(NamedTuple):
    """A scan that turns v into o. Given `do`, it goes backward and turns that into dv."""

    inputs: Inputs
    decayed: tuple[Tensor, Tensor] | None
    prepared: Prepared
    spec: Spec
    do: Tensor | None = None

    def run(
        self, first: Tensor | None, last: Tensor | None, *outputs: Tensor, summarises: bool = False
    ) -> None:
        """Scan from each segment's `first` state to its `last`: float32, and perhaps with wider rows.

        The `outputs` are o; or the chunks' states and updates; or, going backward, dv and their gradients.
        """
        (q, k, v, skip, _, _), decayed, (factors, attention, inverse, _), spec, do = self
        kernel: Any = recurrence_scan_forward_kernel if do is None else recurrence_scan_backward_kernel
        mode = {"SAVES_STATES": len(outputs) > 1} if do is None else {}
        tuning = BACKWARD if do is not None else NARROW if mode["SAVES_STATES"] else FORWARD
        device, edges = describe(k.device), last if first is None else first
        segments, pitch = (1, spec.value_dim) if edges is None else (len(edges), edges.shape[-1])
        overflows_tensor_memory = do is not None and device.tensor_memory
        if overflows_tensor_memory or block_of(device, tuning, spec, spec.padded_value) < tuning.block:
            tuning = NARROW
        block = block_of(device, tuning, spec, spec.padded_value)
        blocks = ceil_div(pitch if summarises else spec.padded_value, block)
        items = segments * k.shape[0] * spec.heads * blocks
        columns = (3 if spec.by_channel else 2) * spec.padded_key + block + 2 * spec.chunk
        stages = device.shared_bytes * 7 // 8 // (k.element_size() * spec.chunk * columns)
        prepared = (factors, attention, inverse) if spec.solves else (factors, attention)
        # What a launch leaves untouched still needs an address.
        ends = factors if first is None else first, factors if last is None else last
        launch(
            kernel, min(items, device.max_dot_programs), tuning.warps,
            *as_heads(q), *as_heads(k), *as_heads(v if do is None else do), dense(skip),
            decayed, prepared, ends, pitch, outputs,
            *k.shape[:2], items, blocks, ceil_div(k.shape[1], segments * spec.chunk),
            int(first is not None), int(last is not None), int(summarises), **mode, BLOCK=block,
            STAGES=max(min(tuning.stages, stages), 1) if device.pipelines_chains else 1, SPEC=spec,
        )  # fmt: skip

    def summarise(self, last: Tensor) -> None:
        unwritten = [self.prepared.attention] * (2 if self.do is None else 3)
        self.run(None, last, *unwritten, summarises=True)
