"""The small products of a group's adapters, for 16-bit rows. Parameters are rounded as they are loaded.

A tuple has an entry for each adapter, and `masks` is None without dropout. `low` and its gradient are
[rows, adapters, RANK], padded with zeros.
The outer loops have one stage: around an inner loop of one trip, the compiler would pipeline every load.
"""

import triton
import triton.language as tl

from ...runtime.dot import dot
from ...runtime.jit import rounded, store, tile_rows


@triton.jit
def _tile(
    pointer: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask for a tile of a contiguous matrix. `rows` and `columns` are broadcast."""
    return pointer + (rows * WIDTH + columns), (rows < n_rows) & (columns < WIDTH)


@triton.jit
def _read(
    pointer: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = _tile(pointer, rows, n_rows, columns, WIDTH)
    values = tl.load(pointers, mask=mask, other=0.0)
    return values if values.dtype == dtype else rounded(values.to(tl.float32), dtype)


@triton.jit
def _write(
    pointer: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    values: tl.tensor,
) -> None:  # fmt: skip
    pointers, mask = _tile(pointer, rows, n_rows, columns, WIDTH)
    store(pointers, values, mask)


@triton.jit
def _kept(
    values: tl.tensor, mask_ptr: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile with zeros where dropout's mask is False."""
    pointers, in_range = _tile(mask_ptr, rows, n_rows, columns, WIDTH)
    return tl.where(tl.load(pointers, mask=in_range, other=0) != 0, values, tl.zeros_like(values))


@triton.jit(do_not_specialize=["n_rows"])
def lora_forward_kernel(
    x_ptr: tl.tensor, low_ptr: tl.tensor, ys: tl.tuple, lora_as: tl.tuple, lora_bs: tl.tuple,
    masks: tl.tuple, scales: tl.tuple, n_rows: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    ranks, within = tl.arange(0, RANK), tl.arange(0, BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=1):
        rows = tile_rows(tile, ROWS)[:, None]
        lows: tl.tuple = ()
        for _ in tl.static_range(len(OUTPUTS)):
            lows += (tl.zeros((ROWS, RANK), tl.float32),)
        for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
            columns = start + within
            x = _read(x_ptr, rows, n_rows, columns[None, :], WIDTH, dtype)
            summed: tl.tuple = ()
            for i in tl.static_range(len(OUTPUTS)):
                kept = x if masks is None else _kept(x, masks[i], rows, n_rows, columns[None, :], WIDTH)
                a = _read(lora_as[i], ranks[None, :], RANKS[i], columns[:, None], WIDTH, dtype)
                summed += (dot(kept, a, lows[i], 1),)
            lows = summed
        for i in tl.static_range(len(OUTPUTS)):
            low = rounded(lows[i] * scales[i], dtype)
            tl.store(low_ptr + (rows * len(OUTPUTS) + i) * RANK + ranks[None, :], low, rows < n_rows)
            for start in tl.range(0, OUTPUTS[i], BLOCK, num_stages=STAGES):
                outputs = start + within[None, :]
                b = _read(lora_bs[i], outputs, OUTPUTS[i], ranks[:, None], RANKS[i], dtype)
                y = dot(low, b, tl.zeros((ROWS, BLOCK), tl.float32), 1)
                _write(ys[i], rows, n_rows, outputs, OUTPUTS[i], y)


@triton.jit(do_not_specialize=["n_rows"])
def lora_input_gradient_kernel(
    dlow_ptr: tl.tensor, dx_ptr: tl.tensor, dys: tl.tuple, lora_as: tl.tuple, lora_bs: tl.tuple,
    masks: tl.tuple, scales: tl.tuple, n_rows: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = dlow_ptr.dtype.element_ty
    ranks, within = tl.arange(0, RANK), tl.arange(0, BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=1):
        rows = tile_rows(tile, ROWS)[:, None]
        dlows: tl.tuple = ()
        for i in tl.static_range(len(OUTPUTS)):
            total = tl.zeros((ROWS, RANK), tl.float32)
            for start in tl.range(0, OUTPUTS[i], BLOCK, num_stages=STAGES):
                outputs = start + within
                dy = _read(dys[i], rows, n_rows, outputs[None, :], OUTPUTS[i], dtype)
                b = _read(lora_bs[i], outputs[:, None], OUTPUTS[i], ranks[None, :], RANKS[i], dtype)
                total = dot(dy, b, total, 1)
            dlows += (rounded(total * scales[i], dtype),)
            tl.store(dlow_ptr + (rows * len(OUTPUTS) + i) * RANK + ranks[None, :], dlows[i], rows < n_rows)
        if dx_ptr is not None:
            for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
                columns = start + within[None, :]
                dx = tl.zeros((ROWS, BLOCK), tl.float32)
                for i in tl.static_range(len(OUTPUTS)):
                    a = _read(lora_as[i], ranks[:, None], RANKS[i], columns, WIDTH, dtype)
                    if masks is None:
                        dx = dot(dlows[i], a, dx, 1)
                    else:
                        dx += _kept(
                            dot(dlows[i], a, tl.zeros_like(dx), 1), masks[i], rows, n_rows, columns, WIDTH
                        )
                _write(dx_ptr, rows, n_rows, columns, WIDTH, dx)


@triton.jit
def _sum_over_rows(
    wide_ptr: tl.tensor, mask_ptr: tl.tensor, columns: tl.tensor, low_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """wideᵀ · low, for a block of `columns`."""
    total = tl.zeros((columns.shape[0], RANK), tl.float32)
    rows, ranks = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :]
    for start in tl.range(0, n_rows, ROWS, num_stages=STAGES):
        # Only the tile's start needs 64 bits. Wide offsets for every element would spill.
        first, left = tl.cast(start, tl.int64), n_rows - start
        wide = _read(wide_ptr + first * WIDTH, rows, left, columns[None, :], WIDTH, low_ptr.dtype.element_ty)
        if mask_ptr is not None:
            wide = _kept(wide, mask_ptr + first * WIDTH, rows, left, columns[None, :], WIDTH)
        lows = low_ptr + first * (COUNT * RANK) + (rows * (COUNT * RANK) + ranks)
        total = dot(tl.trans(wide), tl.load(lows, mask=rows < left, other=0.0), total, 1)
    return total


@triton.jit(do_not_specialize=["n_rows", "n_items"])
def lora_parameter_gradient_kernel(
    low_ptr: tl.tensor, dlow_ptr: tl.tensor, x_ptr: tl.tensor, dys: tl.tuple, das: tl.tuple, dbs: tl.tuple,
    masks: tl.tuple, n_rows: tl.tensor, n_items: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # An item is a block of columns of one gradient, summed over all rows. Each A has its blocks, then its B.
    count: tl.constexpr = len(OUTPUTS)
    ranks = tl.arange(0, RANK)[None, :]
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        block = item
        for i in tl.static_range(count):
            if x_ptr is not None:
                if (block >= 0) & (block * BLOCK < WIDTH):
                    columns = block * BLOCK + tl.arange(0, BLOCK)
                    da = _sum_over_rows(
                        x_ptr, None if masks is None else masks[i], columns, dlow_ptr + i * RANK, n_rows,
                        WIDTH, count, RANK, ROWS, STAGES,
                    )  # fmt: skip
                    _write(das[i], ranks, RANKS[i], columns[:, None], WIDTH, da)
                block -= (WIDTH + BLOCK - 1) // BLOCK
            if (block >= 0) & (block * BLOCK < OUTPUTS[i]):
                columns = block * BLOCK + tl.arange(0, BLOCK)
                db = _sum_over_rows(
                    dys[i], None, columns, low_ptr + i * RANK, n_rows, OUTPUTS[i], count, RANK, ROWS, STAGES
                )
                _write(dbs[i], columns[:, None], OUTPUTS[i], ranks, RANKS[i], db)
            block -= (OUTPUTS[i] + BLOCK - 1) // BLOCK
