"""Attention of one new token in each row, over a paged cache to which it adds that token. Forward only.

The kernel reads the cache's addresses from the device, so a CUDA graph outlives the cache of its capture.
A row's keys are split among programs, and a second kernel joins their parts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import Device, describe, has_kernels, uses_kernels
from ...runtime.dot import dot, terms_of, terms_on
from ...runtime.jit import LOG2_E, load, rounded, store, tanh
from ...runtime.launch import launch
from ...runtime.plan import MIN_DOT, power_of_two
from ...runtime.rows import dense, upcast

OP = "paged_attention"
# Finite, so that a split without keys makes no NaN.
NOTHING = tl.constexpr(-1e30)


class Tiles(NamedTuple):
    # Of the keys that a program takes at a time.
    elements: int
    warps: int
    stages: int
    programs_per_core: int


# Measured on an H100.
TILES = Tiles(elements=8192, warps=2, stages=3, programs_per_core=4)
MOST_SPLITS = 16


@dataclass(eq=False)
class Pages:
    """One layer's cache, with a page for each token. Rows that begin alike have the same pages."""

    # Four int64 on the device, which `point_at` fills.
    addresses: Tensor
    # A token sees the last `window` tokens, or those of its `chunk`, which count from its row's first.
    window: int = 0
    chunk: int = 0
    # That of the queries.
    dtype: torch.dtype | None = None
    # Keys and values, as [pages, heads, size], and the page of each row and column, in int32.
    tensors: tuple[Tensor, ...] = ()

    def point_at(self, keys: Tensor, values: Tensor, table: Tensor) -> None:
        """The tensors must be contiguous, and each the start of its allocation."""
        self.tensors = keys, values, table
        addresses = torch.tensor([*map(Tensor.data_ptr, self.tensors), table.shape[1]])
        self.addresses.copy_(addresses, non_blocking=True)


class Cursor(NamedTuple):
    """Where a step's tokens stand, in int32."""

    # For each: its row of the table, or −1 if it is to touch no page, and that row's first real column.
    rows: Tensor
    firsts: Tensor
    # One for all.
    column: Tensor


@triton.jit
def _in_log2(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is None:
        return products * (scale * LOG2_E)
    else:
        return tanh(products * (scale / softcap)) * (softcap * LOG2_E)


@triton.jit
def _address(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(pointer).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["items", "n_splits"])
def paged_attention_kernel(
    q_ptr: tl.tensor, q_row: tl.tensor, q_head: tl.tensor,
    k_ptr: tl.tensor, k_row: tl.tensor, k_head: tl.tensor,
    v_ptr: tl.tensor, v_row: tl.tensor, v_head: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    addresses_ptr: tl.tensor, rows_ptr: tl.tensor, firsts_ptr: tl.tensor, column_ptr: tl.tensor,
    sinks_ptr: tl.tensor, scale: tl.tensor, softcap: tl.tensor, items: tl.tensor, n_splits: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs are [rows, heads, splits, size]. A key head's query heads are the rows of the matmuls."""
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    tiles: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    keys_ptr, values_ptr = _address(addresses_ptr, dtype), _address(addresses_ptr + 1, dtype)
    columns, value_columns = tl.arange(0, BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    in_key, in_value, column = columns < SIZE, value_columns < VALUE_SIZE, tl.load(column_ptr)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), num_stages=1):
        split, tile = item % n_splits, item // n_splits % tiles
        head, row = (
            item // (n_splits * tiles) % KEY_HEADS,
            tl.cast(item // (n_splits * tiles * KEY_HEADS), tl.int64),
        )
        own, first = tl.load(rows_ptr + row), tl.load(firsts_ptr + row)
        if WINDOW:
            first = tl.maximum(first, column - WINDOW + 1)
        if CHUNK:
            first += (column - first) // CHUNK * CHUNK
        first = tl.where(own < 0, column, first)
        table = _address(addresses_ptr + 2, tl.int32) + own * tl.load(addresses_ptr + 3)
        share = tl.cdiv(tl.cdiv(column - first, n_splits), TOKENS) * TOKENS
        start = first + split * share
        end = tl.minimum(start + share, column)

        members = tile * HEADS + tl.arange(0, HEADS)
        heads, in_group = head * GROUP + members, members < GROUP
        q = tl.load(q_ptr + row * q_row + heads[:, None] * q_head + columns, in_group[:, None] & in_key, 0.0)
        k = tl.load(k_ptr + row * k_row + head * k_head + columns, in_key, 0.0)
        v = tl.load(v_ptr + row * v_row + head * v_head + value_columns, in_value, 0.0)
        # The first split starts from the new token and the sink.
        top = _in_log2(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), scale, softcap)
        top, weight = tl.where(split == 0, top, NOTHING), tl.where(split == 0, 1.0, tl.zeros_like(top))
        total = weight
        if sinks_ptr is not None:
            sink = load(sinks_ptr + heads, in_group) * LOG2_E
            higher = tl.where(split == 0, tl.maximum(top, sink), top)
            weight *= tl.exp2(top - higher)
            top, total = higher, weight + tl.where(split == 0, tl.exp2(sink - higher), 0.0)
        out = weight[:, None] * v.to(tl.float32)
        for begin in tl.range(start, end, TOKENS, num_stages=STAGES):
            tokens = begin + tl.arange(0, TOKENS)
            seen = tokens < end
            pages = (tl.load(table + tokens, seen, 0).to(tl.int64) * KEY_HEADS + head)[:, None]
            keys = tl.load(keys_ptr + pages * SIZE + columns, seen[:, None] & in_key, 0.0)
            values = tl.load(values_ptr + pages * VALUE_SIZE + value_columns, seen[:, None] & in_value, 0.0)
            scores = _in_log2(
                dot(q, tl.trans(keys), tl.zeros((HEADS, TOKENS), tl.float32), TERMS), scale, softcap
            )
            scores = tl.where(seen[None, :], scores, NOTHING)
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
            top, total = higher, total * fading + tl.sum(weights, 1)
            out = dot(rounded(weights, dtype), values, out * fading[:, None], TERMS)
        places, total = (row * KEY_HEADS * GROUP + heads) * n_splits + split, tl.maximum(total, 1e-30)
        store(
            out_ptr + places[:, None] * VALUE_SIZE + value_columns,
            out / total[:, None],
            in_group[:, None] & in_value,
        )
        if lse_ptr is not None:
            tl.store(lse_ptr + places, top + tl.log2(total), in_group)
        if split + tile == 0 and own >= 0:
            page = tl.load(table + column).to(tl.int64) * KEY_HEADS + head
            tl.store(keys_ptr + page * SIZE + columns, k, in_key)
            tl.store(values_ptr + page * VALUE_SIZE + value_columns, v, in_value)


@triton.jit(do_not_specialize=["items", "n_splits"])
def paged_attention_sum_kernel(
    out_ptr: tl.tensor, parts_ptr: tl.tensor, lse_ptr: tl.tensor, items: tl.tensor, n_splits: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    splits, columns = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    for tile in range(tl.program_id(0), tl.cdiv(items, HEADS), tl.num_programs(0)):
        heads = (tl.cast(tile, tl.int64) * HEADS + tl.arange(0, HEADS))[:, None, None]
        places, mask = heads * n_splits + splits, (heads < items) & (splits < n_splits)
        lse = tl.load(lse_ptr + places, mask, NOTHING)
        weights = tl.exp2(lse - tl.max(lse, 1, keep_dims=True))
        parts = load(parts_ptr + places * SIZE + columns, mask & (columns < SIZE))
        out = tl.sum(parts * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
        store(out_ptr + heads * SIZE + columns, out, (heads < items) & (columns < SIZE))


def reference(
    q: Tensor, k: Tensor, v: Tensor, pages: Pages, cursor: Cursor,
    scale: float, sinks: Tensor | None, softcap: float | None,
) -> Tensor:  # fmt: skip
    column, outputs = int(cursor.column), []
    for i, (row, first) in enumerate(zip(cursor.rows.tolist(), cursor.firsts.tolist(), strict=True)):
        keys, values = k[i : i + 1], v[i : i + 1]
        if row >= 0:
            first = max(first, column - pages.window + 1) if pages.window else first
            first += (column - first) // pages.chunk * pages.chunk if pages.chunk else 0
            keys, values, table = pages.tensors
            seen = table[row, first : column + 1].long()
            keys[seen[-1]], values[seen[-1]] = k[i], v[i]
            keys, values = keys[seen], values[seen]
        keys, values = (upcast(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
        scores = (upcast(q[i]) * keys).sum(2) * scale
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        weights = (scores if sinks is None else torch.cat((scores, sinks.to(scores.dtype)[None]))).softmax(0)
        outputs.append((weights[: len(values), :, None] * values).sum(0))
    return torch.stack(outputs).to(q.dtype)


def widest_head(device: torch.device) -> int:
    """The widest whose smallest tiles fit the shared memory."""
    return 256 if has_kernels(device) and describe(device).shared_bytes <= 2**16 else 512


def _tokens_and_stages(device: Device, block: int, element_size: int) -> tuple[int, int]:
    if device.tile_elements is not None or device.buffer_bytes is not None:
        return MIN_DOT, 1
    is_fast = element_size == 2 and device.fast_dots
    tokens = min(max(TILES.elements // block // (1 if is_fast else 4), MIN_DOT), 64)
    room = device.shared_bytes // 2 // (2 * tokens * block * element_size)
    return tokens, max(min(TILES.stages, room), 1) if is_fast and device.pipelines_chains else 1


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, pages: Pages, cursor: Cursor,
    scale: float | None = None, sinks: Tensor | None = None, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """From `q`, [rows, heads, size], and the new `k` and `v`, [rows, key heads, size], of one dtype."""
    (rows, heads, size), (_, key_heads, value_size) = q.shape, v.shape
    scale, softcap = size**-0.5 if scale is None else float(scale), softcap and float(softcap)
    if not uses_kernels(OP, q, k, v, sinks):
        return reference(q, k, v, pages, cursor, scale, sinks, softcap)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    device, group = describe(q.device), heads // key_heads
    block, value_block = (max(power_of_two(width), MIN_DOT) for width in (size, value_size))
    tokens, stages = _tokens_and_stages(device, block, q.element_size())
    warps = TILES.warps if block * q.element_size() <= 256 else 2 * TILES.warps
    items = rows * key_heads * -(-group // MIN_DOT)
    splits = min(max(device.cores * TILES.programs_per_core // items, 1), MOST_SPLITS)
    out = parts = q.new_empty((rows, heads, value_size))
    lse = None if splits == 1 else q.new_empty((rows, heads, splits), dtype=torch.float32)
    if lse is not None:
        parts = lse.new_empty((*lse.shape, value_size))
    launch(
        paged_attention_kernel, min(items * splits, device.max_dot_programs), warps,
        *(each for x in (q, k, v) for each in (x, *x.stride()[:2])), parts, lse, pages.addresses, *cursor,
        dense(sinks), scale, softcap, items * splits, splits,
        KEY_HEADS=key_heads, GROUP=group, SIZE=size, VALUE_SIZE=value_size, WINDOW=pages.window,
        CHUNK=pages.chunk, HEADS=MIN_DOT, BLOCK=block, VALUE_BLOCK=value_block, TOKENS=tokens, STAGES=stages,
        TERMS=terms_on(q.device, terms_of(q)),
    )  # fmt: skip
    if lse is not None:
        at_once = max((device.tile_elements or 2048) // (MOST_SPLITS * value_block), 1)
        launch(
            paged_attention_sum_kernel, min(-(-rows * heads // at_once), device.max_programs), 4,
            out, parts, lse, rows * heads, splits,
            SIZE=value_size, BLOCK=value_block, SPLITS=MOST_SPLITS, HEADS=at_once,
        )  # fmt: skip
    return out
