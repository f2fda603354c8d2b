"""The small products of up to three adapters, for 16-bit rows. Parameters are rounded as they are loaded.

`low` and its gradient are [rows, adapters, RANK], padded with zeros. A slot beyond `len(OUTPUTS)` is unused.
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


@triton.jit(do_not_specialize=["n_rows"])
def lora_forward_kernel(
    x_ptr: tl.tensor, low_ptr: tl.tensor, n_rows: tl.tensor, scale: tl.tensor,
    y0: tl.tensor, a0: tl.tensor, b0: tl.tensor, y1: tl.tensor, a1: tl.tensor, b1: tl.tensor,
    y2: tl.tensor, a2: tl.tensor, b2: tl.tensor,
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
            x = _read(x_ptr, rows, n_rows, start + within[None, :], WIDTH, dtype)
            summed: tl.tuple = ()
            for i in tl.static_range(len(OUTPUTS)):
                a_ptr = a0 if i == 0 else a1 if i == 1 else a2
                a = _read(a_ptr, ranks[None, :], RANKS[i], start + within[:, None], WIDTH, dtype)
                summed += (dot(x, a, lows[i], 1),)
            lows = summed
        for i in tl.static_range(len(OUTPUTS)):
            low = rounded(lows[i] * scale, dtype)
            tl.store(low_ptr + (rows * len(OUTPUTS) + i) * RANK + ranks[None, :], low, rows < n_rows)
            for start in tl.range(0, OUTPUTS[i], BLOCK, num_stages=STAGES):
                columns = start + within[None, :]
                b = _read(
                    b0 if i == 0 else b1 if i == 1 else b2,
                    columns,
                    OUTPUTS[i],
                    ranks[:, None],
                    RANKS[i],
                    dtype,
                )
                y = dot(low, b, tl.zeros((ROWS, BLOCK), tl.float32), 1)
                _write(y0 if i == 0 else y1 if i == 1 else y2, rows, n_rows, columns, OUTPUTS[i], y)


@triton.jit(do_not_specialize=["n_rows"])
def lora_input_gradient_kernel(
    dlow_ptr: tl.tensor, dx_ptr: tl.tensor, n_rows: tl.tensor, scale: tl.tensor,
    dy0: tl.tensor, a0: tl.tensor, b0: tl.tensor, dy1: tl.tensor, a1: tl.tensor, b1: tl.tensor,
    dy2: tl.tensor, a2: tl.tensor, b2: tl.tensor,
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
                columns = start + within
                dy = _read(
                    dy0 if i == 0 else dy1 if i == 1 else dy2,
                    rows,
                    n_rows,
                    columns[None, :],
                    OUTPUTS[i],
                    dtype,
                )
                b_ptr = b0 if i == 0 else b1 if i == 1 else b2
                total = dot(
                    dy, _read(b_ptr, columns[:, None], OUTPUTS[i], ranks[None, :], RANKS[i], dtype), total, 1
                )
            dlows += (rounded(total * scale, dtype),)
            tl.store(dlow_ptr + (rows * len(OUTPUTS) + i) * RANK + ranks[None, :], dlows[i], rows < n_rows)
        if dx_ptr is not None:
            for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
                dx = tl.zeros((ROWS, BLOCK), tl.float32)
                for i in tl.static_range(len(OUTPUTS)):
                    a_ptr = a0 if i == 0 else a1 if i == 1 else a2
                    a = _read(a_ptr, ranks[:, None], RANKS[i], start + within[None, :], WIDTH, dtype)
                    dx = dot(dlows[i], a, dx, 1)
                _write(dx_ptr, rows, n_rows, start + within[None, :], WIDTH, dx)


@triton.jit
def _sum_over_rows(
    wide_ptr: tl.tensor, columns: tl.tensor, low_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """wideᵀ · low, for a block of `columns`."""
    total = tl.zeros((columns.shape[0], RANK), tl.float32)
    rows, ranks = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :]
    for start in tl.range(0, n_rows, ROWS, num_stages=STAGES):
        # Only the tile's start needs 64 bits. Wide offsets for every element would spill.
        first = tl.cast(start, tl.int64)
        wide = _read(
            wide_ptr + first * WIDTH, rows, n_rows - start, columns[None, :], WIDTH, low_ptr.dtype.element_ty
        )
        low = tl.load(
            low_ptr + first * (COUNT * RANK) + (rows * (COUNT * RANK) + ranks),
            mask=rows < n_rows - start,
            other=0.0,
        )
        total = dot(tl.trans(wide), low, total, 1)
    return total


@triton.jit(do_not_specialize=["n_rows", "n_items"])
def lora_parameter_gradient_kernel(
    low_ptr: tl.tensor, dlow_ptr: tl.tensor, x_ptr: tl.tensor, n_rows: tl.tensor, n_items: tl.tensor,
    dy0: tl.tensor, da0: tl.tensor, db0: tl.tensor, dy1: tl.tensor, da1: tl.tensor, db1: tl.tensor,
    dy2: tl.tensor, da2: tl.tensor, db2: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # An item is a block of columns of one gradient, summed over all rows. Each A has its blocks, then its B.
    ranks = tl.arange(0, RANK)[None, :]
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        block = item
        for i in tl.static_range(len(OUTPUTS)):
            da_ptr, db_ptr = (
                da0 if i == 0 else da1 if i == 1 else da2,
                db0 if i == 0 else db1 if i == 1 else db2,
            )
            if x_ptr is not None:
                if (block >= 0) & (block * BLOCK < WIDTH):
                    columns = block * BLOCK + tl.arange(0, BLOCK)
                    da = _sum_over_rows(
                        x_ptr, columns, dlow_ptr + i * RANK, n_rows, WIDTH, len(OUTPUTS), RANK, ROWS, STAGES
                    )
                    _write(da_ptr, ranks, RANKS[i], columns[:, None], WIDTH, da)
                block -= (WIDTH + BLOCK - 1) // BLOCK
            if (block >= 0) & (block * BLOCK < OUTPUTS[i]):
                columns, dy_ptr = (
                    block * BLOCK + tl.arange(0, BLOCK),
                    dy0 if i == 0 else dy1 if i == 1 else dy2,
                )
                db = _sum_over_rows(
                    dy_ptr, columns, low_ptr + i * RANK, n_rows, OUTPUTS[i], len(OUTPUTS), RANK, ROWS, STAGES
                )
                _write(db_ptr, columns[:, None], OUTPUTS[i], ranks, RANKS[i], db)
            block -= (OUTPUTS[i] + BLOCK - 1) // BLOCK
