"""The walk from chunk to chunk. A program holds a block of one head's state in registers.

It holds the state transposed. Every product then has a loaded tile on its right, and no product's result is
ever transposed into another product, a pattern that Triton 3.4 to 3.7 miscompiles for Hopper.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, rounded, store
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from ...runtime.rows import as_token_rows, dense
from .layout import (
    BETA,
    FROM_START,
    K_FACTOR,
    Q_FACTOR,
    TO_END,
    Sizes,
    add_product,
    block_at,
    chunk_decay,
    load_head,
    matrix_at,
    plane_at,
    product,
    value_block,
)

FORWARD = DotTuning(block=128, warps=8, stages=3)
BACKWARD = DotTuning(block=128, warps=8, stages=3)


@triton.jit
def _locate_state(
    item: tl.tensor, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The sequence, head and values of a program's block, and its offsets and mask in a caller's state."""
    state, values = item // (VALUES // BLOCK), item % (VALUES // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    keys = tl.arange(0, KEYS)[None, :]
    offsets = tl.cast(state, tl.int64) * (KEY * VALUE) + (keys * VALUE + values[:, None])
    return state // HEADS, state % HEADS, values, offsets, (keys < KEY) & (values < VALUE)[:, None]


@triton.jit
def _locate_values(
    stride: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    VALUE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of a head's tile, as [values, chunk]."""
    return rows[None, :] * stride + (head * VALUE + values[:, None]), live[None, :] & (values < VALUE)[
        :, None
    ]


@triton.jit
def _factor(factors_ptr: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(plane_at(factors_ptr, slot, PLANE, CHUNK)[None, :])


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def delta_scan_forward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    v_ptr: tl.tensor, v_stride: tl.tensor, factors_ptr: tl.tensor, matrices_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, initial_ptr: tl.tensor, final_ptr: tl.tensor,
    o_ptr: tl.tensor, states_ptr: tl.tensor, updates_ptr: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    n_chunks, keys = tl.cdiv(n_tokens, CHUNK), tl.arange(0, KEYS)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        sequence, head, values, own, own_mask = _locate_state(item, HEADS, KEY, VALUE, KEYS, VALUES, BLOCK)
        state = (
            tl.zeros((BLOCK, KEYS), tl.float32) if initial_ptr is None else load(initial_ptr + own, own_mask)
        )
        for chunk in tl.range(0, n_chunks, num_stages=STAGES):
            slot, tokens = (sequence * n_chunks + chunk) * HEADS + head, chunk * CHUNK + tl.arange(0, CHUNK)
            rows, live = tl.cast(sequence, tl.int64) * n_tokens + tokens, tokens < n_tokens
            k = load_head(k_ptr, k_stride, rows, live, head // GROUP, keys, KEY)
            offsets, mask = _locate_values(v_stride, rows, live, head, values, VALUE)
            from_start, k_factor = (
                _factor(factors_ptr, slot, FROM_START, CHUNK),
                _factor(factors_ptr, slot, K_FACTOR, CHUNK),
            )

            held = rounded(state, dtype)
            rest = load(v_ptr + offsets, mask) - product(held, tl.trans(k), DEPTH) * (from_start * k_factor)
            inverse = tl.load(matrix_at(matrices_ptr, slot, 0, CHUNK))
            update = product(rest * _factor(factors_ptr, slot, BETA, CHUNK), tl.trans(inverse), DEPTH)
            if o_ptr is not None:
                q = load_head(q_ptr, q_stride, rows, live, head // GROUP, keys, KEY)
                o = product(held, tl.trans(q), DEPTH) * (
                    from_start * _factor(factors_ptr, slot, Q_FACTOR, CHUNK)
                )
                o = add_product(o, update, tl.trans(tl.load(matrix_at(matrices_ptr, slot, 1, CHUNK))), DEPTH)
                store(o_ptr + _locate_values(HEADS * VALUE, rows, live, head, values, VALUE)[0], o, mask)
            if states_ptr is not None:
                tl.store(block_at(states_ptr, slot, values, VALUES, KEYS), held)
                tl.store(block_at(updates_ptr, slot, values, VALUES, CHUNK), rounded(update, dtype))
            update *= _factor(factors_ptr, slot, TO_END, CHUNK) * k_factor
            state = add_product(state * chunk_decay(factors_ptr, slot, CHUNK), update, k, DEPTH)
        if final_ptr is not None:
            store(final_ptr + own, state, own_mask)


@triton.jit(do_not_specialize=["n_tokens", "n_items"])
def delta_scan_backward_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    do_ptr: tl.tensor, do_stride: tl.tensor, factors_ptr: tl.tensor, matrices_ptr: tl.tensor,
    n_tokens: tl.tensor, n_items: tl.tensor, dfinal_ptr: tl.tensor, dinitial_ptr: tl.tensor,
    dv_ptr: tl.tensor, dstates_ptr: tl.tensor, drests_ptr: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    n_chunks, keys = tl.cdiv(n_tokens, CHUNK), tl.arange(0, KEYS)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        sequence, head, values, own, own_mask = _locate_state(item, HEADS, KEY, VALUE, KEYS, VALUES, BLOCK)
        dstate = load(dfinal_ptr + own, own_mask)
        for done in tl.range(0, n_chunks, num_stages=STAGES):
            chunk = n_chunks - 1 - done
            slot, tokens = (sequence * n_chunks + chunk) * HEADS + head, chunk * CHUNK + tl.arange(0, CHUNK)
            rows, live = tl.cast(sequence, tl.int64) * n_tokens + tokens, tokens < n_tokens
            q = load_head(q_ptr, q_stride, rows, live, head // GROUP, keys, KEY)
            k = load_head(k_ptr, k_stride, rows, live, head // GROUP, keys, KEY)
            offsets, mask = _locate_values(do_stride, rows, live, head, values, VALUE)
            do = tl.load(do_ptr + offsets, mask=mask, other=0.0)
            from_start, k_factor = (
                _factor(factors_ptr, slot, FROM_START, CHUNK),
                _factor(factors_ptr, slot, K_FACTOR, CHUNK),
            )

            held = rounded(dstate, dtype)
            dupdate = product(held, tl.trans(k), DEPTH) * (
                _factor(factors_ptr, slot, TO_END, CHUNK) * k_factor
            )
            dupdate = add_product(dupdate, do, tl.load(matrix_at(matrices_ptr, slot, 1, CHUNK)), DEPTH)
            drest = product(dupdate, tl.load(matrix_at(matrices_ptr, slot, 0, CHUNK)), DEPTH)
            dv = drest * _factor(factors_ptr, slot, BETA, CHUNK)
            if dv_ptr is not None:
                store(dv_ptr + _locate_values(HEADS * VALUE, rows, live, head, values, VALUE)[0], dv, mask)
            if dstates_ptr is not None:
                tl.store(block_at(dstates_ptr, slot, values, VALUES, KEYS), held)
                tl.store(block_at(drests_ptr, slot, values, VALUES, CHUNK), rounded(drest, dtype))
            read = do.to(tl.float32) * (from_start * _factor(factors_ptr, slot, Q_FACTOR, CHUNK))
            dstate = add_product(dstate * chunk_decay(factors_ptr, slot, CHUNK), read, q, DEPTH)
            dstate = add_product(dstate, dv * -(from_start * k_factor), k, DEPTH)
        if dinitial_ptr is not None:
            store(dinitial_ptr + own, dstate, own_mask)


def scan(
    q: Tensor,
    k: Tensor,
    source: Tensor,
    factors: Tensor,
    matrices: Tensor,
    sizes: Sizes,
    *,
    backward: bool,
    first: Tensor | None,
    last: Tensor | None = None,
    out: Tensor | None = None,
    states: Tensor | None = None,
    updates: Tensor | None = None,
) -> None:
    """Go from the `first` state to the `last`, and turn `source` into `out`: v into o, or do into dv."""
    kernel: Any = delta_scan_backward_kernel if backward else delta_scan_forward_kernel
    device, tuning = describe(k.device), BACKWARD if backward else FORWARD
    block = value_block(device, tuning, sizes)
    items = k.shape[0] * sizes.heads * (sizes.values // block)
    stage_bytes = k.element_size() * sizes.chunk * (2 * sizes.keys + block + 2 * sizes.chunk)
    stages = max(min(tuning.stages, device.shared_bytes * 7 // 8 // stage_bytes), 1)
    if not device.pipelines_chains:
        stages = 1
    launch(
        kernel, min(items, device.max_dot_programs), tuning.warps if block == tuning.block else 4,
        *as_token_rows(q), *as_token_rows(k), *as_token_rows(source), factors, matrices, k.shape[1], items,
        dense(first), last, out, states, updates, BLOCK=block, STAGES=stages, **sizes.named(),
    )  # fmt: skip
