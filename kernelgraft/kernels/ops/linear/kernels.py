"""The small matmuls of a group's adapters, for 16-bit rows. Parameters are rounded as they are loaded.

A tuple has an entry for each adapter, and `masks` is None without dropout. `low` and its gradient are
[adapters, rows, RANK], padded with zeros. A few thousand rows are too few tiles to fill a GPU, so a long sum
is split among programs, and a second kernel adds their parts in a fixed order.
The outer loops have one stage: around an inner loop of one trip, the compiler would pipeline every load.
"""

import triton
import triton.language as tl

from ...runtime.dot import dot
from ...runtime.jit import load, rounded, store, tile_rows, zero_tiles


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
def _start(
    pointer: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What a matmul is added onto."""
    pointers, mask = _tile(pointer, rows, n_rows, columns, WIDTH)
    return load(pointers, mask) if ACCUMULATE else tl.zeros(mask.shape, tl.float32)


@triton.jit
def _kept(
    values: tl.tensor, mask_ptr: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile with zeros where dropout's mask is False."""
    pointers, in_range = _tile(mask_ptr, rows, n_rows, columns, WIDTH)
    return tl.where(tl.load(pointers, mask=in_range, other=0) != 0, values, tl.zeros_like(values))


@triton.jit
def _layer(pointer: tl.tensor, index: tl.tensor, n_rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One of several [rows, WIDTH] matrices that lie end to end."""
    return pointer + tl.cast(index, tl.int64) * n_rows * WIDTH


@triton.jit(do_not_specialize=["n_rows", "n_splits"])
def lora_down_kernel(
    x_ptr: tl.tensor, parts_ptr: tl.tensor, lora_as: tl.tuple, masks: tl.tuple, scales: tl.tuple,
    n_rows: tl.tensor, n_splits: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The parts of `low`: one for each split of the columns."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    count: tl.constexpr = len(RANKS)
    ranks = tl.arange(0, RANK)[None, :]
    for item in tl.range(
        tl.program_id(0), tl.cdiv(n_rows, ROWS) * n_splits, tl.num_programs(0), num_stages=1
    ):
        rows, split = tile_rows(item // n_splits, ROWS)[:, None], item % n_splits
        lows = zero_tiles(count, ROWS, RANK)
        for block in tl.range(split, (WIDTH + BLOCK - 1) // BLOCK, n_splits, num_stages=STAGES):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            x = _read(x_ptr, rows, n_rows, columns[None, :], WIDTH, dtype)
            summed: tl.tuple = ()
            for i in tl.static_range(count):
                kept = x if masks is None else _kept(x, masks[i], rows, n_rows, columns[None, :], WIDTH)
                a = _read(lora_as[i], ranks, RANKS[i], columns[:, None], WIDTH, dtype)
                summed += (dot(kept, a, lows[i], 1),)
            lows = summed
        for i in tl.static_range(count):
            own = _layer(parts_ptr, split * count + i, n_rows, RANK)
            _write(own, rows, n_rows, ranks, RANK, lows[i] * scales[i])


@triton.jit
def _sum_parts(
    total_ptr: tl.tensor, parts_ptr: tl.tensor, n_parts: tl.tensor, size: tl.tensor, block: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block of the sum of [n_parts, size]."""
    places = tile_rows(block, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, n_parts, ROWS):
        parts = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total += load(
            parts_ptr + parts * size + places[None, :], (parts < n_parts) & (places < size)[None, :]
        )
    store(total_ptr + places, tl.sum(total, 0), places < size)


@triton.jit
def _sum_gradients(
    gradients: tl.tuple, parts_ptr: tl.tensor, n_splits: tl.tensor, block: tl.tensor,
    SIZES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one gradient. Their blocks are numbered in a row, and their parts lie end to end."""
    for i in tl.static_range(len(SIZES)):
        if (block >= 0) & (block * BLOCK < SIZES[i]):
            _sum_parts(gradients[i], parts_ptr, n_splits, SIZES[i], block, ROWS, BLOCK)
        block -= (SIZES[i] + BLOCK - 1) // BLOCK
        parts_ptr += n_splits * SIZES[i]


@triton.jit(do_not_specialize=["n_rows", "n_splits"])
def lora_down_sum_kernel(
    low_ptr: tl.tensor, parts_ptr: tl.tensor, n_rows: tl.tensor, n_splits: tl.tensor,
    PER_ROW: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    size = tl.cast(n_rows, tl.int64) * PER_ROW
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        _sum_parts(low_ptr, parts_ptr, n_splits, size, block, ROWS, BLOCK)


@triton.jit(do_not_specialize=["n_rows", "n_items"])
def lora_up_kernel(
    low_ptr: tl.tensor, ys: tl.tuple, lora_bs: tl.tuple, n_rows: tl.tensor, n_items: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """low · Bᵀ. An item is a tile of one output, whose blocks of columns follow the last output's."""
    dtype: tl.constexpr = low_ptr.dtype.element_ty
    ranks, blocks = tl.arange(0, RANK), n_items // tl.cdiv(n_rows, ROWS)
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        rows, block = tile_rows(item // blocks, ROWS)[:, None], item % blocks
        for i in tl.static_range(len(OUTPUTS)):
            if (block >= 0) & (block * BLOCK < OUTPUTS[i]):
                outputs = block * BLOCK + tl.arange(0, BLOCK)[None, :]
                low = _read(_layer(low_ptr, i, n_rows, RANK), rows, n_rows, ranks[None, :], RANK, dtype)
                b = _read(lora_bs[i], outputs, OUTPUTS[i], ranks[:, None], RANKS[i], dtype)
                y = dot(low, b, _start(ys[i], rows, n_rows, outputs, OUTPUTS[i], ACCUMULATE), 1)
                _write(ys[i], rows, n_rows, outputs, OUTPUTS[i], y)
            block -= (OUTPUTS[i] + BLOCK - 1) // BLOCK


@triton.jit(do_not_specialize=["n_rows", "n_splits", "n_items"])
def lora_up_gradient_kernel(
    low_ptr: tl.tensor, dlow_parts_ptr: tl.tensor, db_parts_ptr: tl.tensor, dys: tl.tuple, lora_bs: tl.tuple,
    scales: tl.tuple, n_rows: tl.tensor, n_splits: tl.tensor, n_items: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One read of `dys` gives a part of `dlow` for each block of columns, and of dB for each split."""
    dtype: tl.constexpr = low_ptr.dtype.element_ty
    rows, ranks, blocks = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :], n_items // n_splits
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), num_stages=1, disable_licm=True):
        split, block, passed = item // blocks, item % blocks, 0
        dlow_ptr = _layer(dlow_parts_ptr, block, n_rows, RANK)
        for i in tl.static_range(len(OUTPUTS)):
            if (block >= 0) & (block * BLOCK < OUTPUTS[i]):
                outputs = block * BLOCK + tl.arange(0, BLOCK)
                b = _read(lora_bs[i], outputs[:, None], OUTPUTS[i], ranks, RANKS[i], dtype)
                db = tl.zeros((BLOCK, RANK), tl.float32)
                for tile in tl.range(split, tl.cdiv(n_rows, ROWS), n_splits, num_stages=STAGES):
                    # Only the tile's start needs 64 bits. Wide offsets for every element would spill.
                    first, left = tl.cast(tile, tl.int64) * ROWS, n_rows - tile * ROWS
                    dy = _read(dys[i] + first * OUTPUTS[i], rows, left, outputs[None, :], OUTPUTS[i], dtype)
                    dlow = dot(dy, b, tl.zeros((ROWS, RANK), tl.float32), 1)
                    _write(dlow_ptr + first * RANK, rows, left, ranks, RANK, dlow * scales[i])
                    if db_parts_ptr is not None:
                        low = _read(
                            _layer(low_ptr, i, n_rows, RANK) + first * RANK, rows, left, ranks, RANK, dtype
                        )
                        db = dot(tl.trans(dy), low, db, 1)
                if db_parts_ptr is not None:
                    own = db_parts_ptr + n_splits * passed + split * (OUTPUTS[i] * RANKS[i])
                    _write(own, outputs[:, None], OUTPUTS[i], ranks, RANKS[i], db)
            block -= (OUTPUTS[i] + BLOCK - 1) // BLOCK
            passed += OUTPUTS[i] * RANKS[i]


@triton.jit(do_not_specialize=["n_rows", "n_splits", "n_items"])
def lora_up_gradient_sum_kernel(
    dlow_ptr: tl.tensor, dlow_parts_ptr: tl.tensor, db_parts_ptr: tl.tensor, dbs: tl.tuple,
    n_rows: tl.tensor, n_splits: tl.tensor, n_items: tl.tensor,
    PARTS: tl.constexpr, SIZES: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a block of one sum: first of each `dlow`, which has so many `PARTS`, and then of each dB."""
    size = tl.cast(n_rows, tl.int64) * RANK
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        block, passed = item, 0
        for i in tl.static_range(len(PARTS)):
            if (block >= 0) & (block < tl.cdiv(size, BLOCK)):
                parts = _layer(dlow_parts_ptr, passed, n_rows, RANK)
                _sum_parts(_layer(dlow_ptr, i, n_rows, RANK), parts, PARTS[i], size, block, ROWS, BLOCK)
            block -= tl.cdiv(size, BLOCK).to(tl.int32)
            passed += PARTS[i]
        if dbs is not None:
            _sum_gradients(dbs, db_parts_ptr, n_splits, block, SIZES, ROWS, BLOCK)


@triton.jit(do_not_specialize=["n_rows"])
def lora_input_gradient_kernel(
    dlow_ptr: tl.tensor, dx_ptr: tl.tensor, lora_as: tl.tuple, masks: tl.tuple, n_rows: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = dlow_ptr.dtype.element_ty
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    ranks = tl.arange(0, RANK)
    for item in tl.range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * blocks, tl.num_programs(0), num_stages=1):
        rows = tile_rows(item // blocks, ROWS)[:, None]
        columns = item % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        dx = _start(dx_ptr, rows, n_rows, columns, WIDTH, ACCUMULATE)
        for i in tl.static_range(len(RANKS)):
            dlow = _read(_layer(dlow_ptr, i, n_rows, RANK), rows, n_rows, ranks[None, :], RANK, dtype)
            a = _read(lora_as[i], ranks[:, None], RANKS[i], columns, WIDTH, dtype)
            if masks is None:
                dx = dot(dlow, a, dx, 1)
            else:
                dx += _kept(dot(dlow, a, tl.zeros_like(dx), 1), masks[i], rows, n_rows, columns, WIDTH)
        _write(dx_ptr, rows, n_rows, columns, WIDTH, dx)


@triton.jit(do_not_specialize=["n_rows", "n_splits"])
def lora_down_gradient_kernel(
    dlow_ptr: tl.tensor, x_ptr: tl.tensor, parts_ptr: tl.tensor, masks: tl.tuple,
    n_rows: tl.tensor, n_splits: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One read of `x` gives a part of every dA for each split of the rows."""
    dtype: tl.constexpr = dlow_ptr.dtype.element_ty
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows, ranks = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :]
    for item in tl.range(tl.program_id(0), blocks * n_splits, tl.num_programs(0), num_stages=1):
        split, columns = item // blocks, item % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        totals = zero_tiles(len(RANKS), RANK, BLOCK)
        for tile in tl.range(split, tl.cdiv(n_rows, ROWS), n_splits, num_stages=STAGES):
            first, left = tl.cast(tile, tl.int64) * ROWS, n_rows - tile * ROWS
            x = _read(x_ptr + first * WIDTH, rows, left, columns, WIDTH, dtype)
            summed: tl.tuple = ()
            for i in tl.static_range(len(RANKS)):
                kept = x if masks is None else _kept(x, masks[i] + first * WIDTH, rows, left, columns, WIDTH)
                dlow = _read(_layer(dlow_ptr, i, n_rows, RANK) + first * RANK, rows, left, ranks, RANK, dtype)
                summed += (dot(tl.trans(dlow), kept, totals[i], 1),)
            totals = summed
        own = parts_ptr
        for i in tl.static_range(len(RANKS)):
            _write(own + split * (RANKS[i] * WIDTH), tl.trans(ranks), RANKS[i], columns, WIDTH, totals[i])
            own += n_splits * (RANKS[i] * WIDTH)


@triton.jit(do_not_specialize=["n_splits", "n_items"])
def lora_down_gradient_sum_kernel(
    parts_ptr: tl.tensor, das: tl.tuple, n_splits: tl.tensor, n_items: tl.tensor,
    SIZES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for item in tl.range(tl.program_id(0), n_items, tl.num_programs(0), disable_licm=True):
        _sum_gradients(das, parts_ptr, n_splits, item, SIZES, ROWS, BLOCK)
