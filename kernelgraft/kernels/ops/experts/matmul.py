"""The grouped matmuls. Each expert's rows are found on the device, so a launch depends only on their total.

Rows are contiguous. With an `order`, they are the tokens', and row r is that of token order[r] // CHOICES.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import corner, dot, terms_of
from ...runtime.jit import load, rounded, store
from ...runtime.launch import launch, opaque
from ...runtime.plan import MIN_DOT, Tiles, ceil_div, power_of_two
from ...runtime.rows import dense
from ..linear.codes import dequantised, level_bytes
from ..linear.four_bit import TRITON_DTYPES, FourBit
from . import layout


@triton.jit
def _span(ends_ptr: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0), tl.load(ends_ptr + expert)


@triton.jit
def _sources(order_ptr: tl.tensor, rows: tl.tensor, end: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    """Where the rows are read."""
    if order_ptr is None:
        return rows
    else:
        return tl.load(order_ptr + rows, mask=rows < end, other=0).to(tl.int32) // CHOICES


@triton.jit
def _below(places: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A mask that costs nothing where the step divides the size."""
    return (places < SIZE) | (SIZE % STEP == 0)


@triton.jit
def _read_rows(
    pointer: tl.tensor, rows: tl.tensor, in_range: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile of a contiguous matrix. `rows` and `columns` are broadcast."""
    pointers = pointer + rows.to(tl.int64) * WIDTH + columns
    return tl.load(pointers, mask=in_range & _below(columns, WIDTH, BLOCK), other=0.0)


@triton.jit
def _read_matrix(
    pointer: tl.tensor, expert: tl.tensor, inner: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr,
    INNER: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[DEPTH, BLOCK] of a matrix that is stored as [WIDTH, INNER], unless it is `TRANSPOSED`."""
    inner, columns = inner[:, None], columns[None, :]
    offsets = inner * WIDTH + columns if TRANSPOSED else columns * INNER + inner
    mask = _below(inner, INNER, DEPTH) & _below(columns, WIDTH, BLOCK)
    return tl.load(pointer + expert.to(tl.int64) * (INNER * WIDTH) + offsets, mask=mask, other=0.0)


@triton.jit
def _read_codes(
    weight: tl.tuple, table: tl.tuple, expert: tl.tensor, start: tl.tensor, column: tl.tensor,
    TRANSPOSED: tl.constexpr, INNER: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK: tl.constexpr, SCALED: tl.constexpr, CODED: tl.constexpr, IN_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `_read_matrix`, of a 4-bit weight and in float32."""
    if TRANSPOSED:
        inner = start + tl.arange(0, DEPTH)
        rows = expert.to(tl.int64) * INNER + inner
        return dequantised(weight, table, rows, column, inner < INNER, WIDTH, BLOCK, SCALED, CODED, IN_PTX)
    else:
        columns = column + tl.arange(0, BLOCK)
        rows = expert.to(tl.int64) * WIDTH + columns
        return dequantised(weight, table, rows, start, columns < WIDTH, INNER, DEPTH, SCALED, CODED, IN_PTX).T


@triton.jit(do_not_specialize=["group_start", "group_stop"])
def experts_matmul_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, matrices_ptr: tl.tensor, ends_ptr: tl.tensor, order_ptr: tl.tensor,
    low_ptr: tl.tensor, factors_ptr: tl.tensor, bias_ptr: tl.tensor, scale: tl.tensor,
    group_start: tl.tensor, group_stop: tl.tensor, levels_ptr: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOICES: tl.constexpr, INNER: tl.constexpr,
    WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr, RANK_DEPTH: tl.constexpr, FACTORS_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, STAGES: tl.constexpr,
    TERMS: tl.constexpr, SCALED: tl.constexpr, CODED: tl.constexpr, DTYPE: tl.constexpr, IN_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """`experts_matmul`. An item is a tile of one expert's rows, numbered through all the experts.

    With `SCALED`, the matrices are the tensors of a 4-bit weight, whose elements are rounded to `DTYPE`.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    experts = tl.arange(0, PADDED)
    ends = tl.load(ends_ptr + experts, mask=experts < EXPERTS, other=0)
    starts = tl.load(ends_ptr + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    counts = tl.cdiv(ends - starts, ROWS) * blocks
    if group_start is not None:
        counts = tl.where((experts >= group_start) & (experts < group_stop), counts, 0)
        matrices_ptr -= tl.cast(group_start, tl.int64) * (INNER * WIDTH)
    if SCALED:
        table = (levels_ptr,) if x_ptr.dtype.element_ty == tl.float32 else level_bytes(levels_ptr)
    item_ends = tl.cumsum(counts, 0)
    for item in tl.range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0), num_stages=1):
        passed = item_ends <= item
        expert = tl.sum(passed.to(tl.int32), 0)
        first, end = _span(ends_ptr, expert)
        own_item = item - tl.sum(tl.where(passed, counts, 0), 0)
        row, column = corner(own_item, tl.cdiv(end - first, ROWS), blocks, ROWS, BLOCK, BAND)
        rows, columns = first + row + tl.arange(0, ROWS), column + tl.arange(0, BLOCK)
        sources = _sources(order_ptr, rows, end, CHOICES)[:, None]
        rows = rows[:, None]

        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in tl.range(0, INNER, DEPTH, num_stages=STAGES):
            inner = start + tl.arange(0, DEPTH)
            x = _read_rows(x_ptr, sources, rows < end, inner[None, :], INNER, DEPTH)
            if SCALED:
                values = _read_codes(
                    matrices_ptr, table, expert, start, column,
                    TRANSPOSED, INNER, WIDTH, DEPTH, BLOCK, SCALED, CODED, IN_PTX,
                )  # fmt: skip
                matrix = rounded(values, DTYPE)
                if x.dtype != DTYPE:
                    matrix = rounded(matrix.to(tl.float32), x.dtype)
            else:
                matrix = _read_matrix(
                    matrices_ptr, expert, inner, columns, TRANSPOSED, INNER, WIDTH, DEPTH, BLOCK
                )
            total = dot(x, matrix, total, TERMS)
        if low_ptr is not None:
            for step in tl.static_range(0, RANK, RANK_DEPTH):
                ranks = step + tl.arange(0, RANK_DEPTH)
                low = _read_rows(low_ptr, rows, rows < end, ranks[None, :], RANK, RANK_DEPTH)
                factor = _read_matrix(
                    factors_ptr, expert, ranks, columns, FACTORS_TRANSPOSED, RANK, WIDTH, RANK_DEPTH, BLOCK
                )
                total = dot(low, factor, total, TERMS)
        in_width = _below(columns, WIDTH, BLOCK)[None, :]
        if bias_ptr is not None:
            total += load(bias_ptr + expert * WIDTH + columns[None, :], in_width)
        if scale is not None:
            total *= scale
        store(out_ptr + rows.to(tl.int64) * WIDTH + columns[None, :], total, (rows < end) & in_width)


@triton.jit
def experts_gradient_kernel(
    out_ptr: tl.tensor, left_ptr: tl.tensor, right_ptr: tl.tensor, ends_ptr: tl.tensor,
    left_order_ptr: tl.tensor, right_order_ptr: tl.tensor,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    BAND: tl.constexpr, STAGES: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """`experts_gradient`. An item is a tile of one expert's matrix, summed over its rows in order."""
    row_tiles: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    # A load whose addresses are loaded too gets only half of the stages.
    stages: tl.constexpr = STAGES if left_order_ptr is None and right_order_ptr is None else 2 * STAGES - 1
    for item in tl.range(tl.program_id(0), EXPERTS * row_tiles * blocks, tl.num_programs(0), num_stages=1):
        expert = item // (row_tiles * blocks)
        first, end = _span(ends_ptr, expert)
        row, column = corner(item % (row_tiles * blocks), row_tiles, blocks, ROWS, BLOCK, BAND)
        heights, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, BLOCK)[None, :]

        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in tl.range(first, end, DEPTH, num_stages=stages):
            rows = start + tl.arange(0, DEPTH)
            # It is read transposed. Before Hopper, a load that `tl.trans` follows is not asynchronous.
            sources = _sources(left_order_ptr, rows, end, CHOICES)[None, :]
            left = _read_rows(left_ptr, sources, rows[None, :] < end, heights, HEIGHT, ROWS)
            sources = _sources(right_order_ptr, rows, end, CHOICES)[:, None]
            right = _read_rows(right_ptr, sources, rows[:, None] < end, columns, WIDTH, BLOCK)
            total = dot(left, right, total, TERMS)
        offsets = columns * HEIGHT + heights if TRANSPOSED else heights * WIDTH + columns
        mask = _below(heights, HEIGHT, ROWS) & _below(columns, WIDTH, BLOCK)
        store(out_ptr + tl.cast(expert, tl.int64) * (HEIGHT * WIDTH) + offsets, total, mask)


def is_transposed(matrices: Tensor) -> bool:
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def _packed(matrices: Tensor) -> tuple[Tensor, bool]:
    return (matrices, True) if is_transposed(matrices) else (matrices.contiguous(), False)


def _sizes(tiles: Tiles, x: Tensor) -> dict[str, int]:
    sizes = {"ROWS": tiles.rows, "BLOCK": tiles.block, "DEPTH": tiles.depth}
    return sizes | {"BAND": tiles.band, "STAGES": tiles.stages, "TERMS": terms_of(x)}


def launch_matmul(
    out: Tensor, x: Tensor, matrices: Tensor | FourBit, ends: Tensor, order: Tensor | None, choices: int,
    low: Tensor | None, factors: Tensor | None, bias: Tensor | None, scale: float | None, decoding: bool,
    first: int | None = None,
) -> None:  # fmt: skip
    """Launch `experts_matmul`. Unlike a custom op, this also takes a 4-bit weight, for decoding."""
    (count, width, inner), experts, n_rows, device = matrices.shape, len(ends), len(out), describe(out.device)
    form: dict[str, Any] = {"SCALED": 0, "CODED": 0, "DTYPE": None, "IN_PTX": device.runs_ptx}
    if isinstance(matrices, FourBit):
        tiles = layout.four_bit_tiles(device, x.itemsize, matrices, n_rows / experts)
        stored: Any = matrices.tensors
        levels, transposed = matrices.levels, matrices.transposed
        form.update(SCALED=matrices.block, CODED=matrices.coded_block, DTYPE=TRITON_DTYPES[matrices.dtype])
    else:
        tiles = layout.matmul_tiles(device, x.itemsize, width, inner, n_rows / experts if decoding else None)
        (stored, transposed), levels = _packed(matrices), None
    factors, factors_transposed = (None, False) if factors is None else _packed(factors)
    rank = 0 if factors is None else factors.shape[2]
    # The most that there can be: each expert with rows has one tile that is not full.
    items = (n_rows // tiles.rows + min(count, n_rows)) * ceil_div(width, tiles.block)
    launch(
        experts_matmul_kernel, layout.programs_for(device, tiles, items), tiles.warps,
        out, x.contiguous(), stored, ends, order, dense(low), factors, dense(bias), scale,
        first, None if first is None else first + count, levels,
        EXPERTS=experts, PADDED=max(power_of_two(experts), MIN_DOT), CHOICES=choices,
        INNER=inner, WIDTH=width, TRANSPOSED=transposed, FACTORS_TRANSPOSED=factors_transposed,
        RANK=rank, RANK_DEPTH=min(max(power_of_two(rank), MIN_DOT), tiles.depth), **_sizes(tiles, x), **form,
    )  # fmt: skip


@opaque("out")
def experts_matmul(
    out: Tensor, x: Tensor, matrices: Tensor, ends: Tensor, order: Tensor | None, choices: int,
    low: Tensor | None, factors: Tensor | None, bias: Tensor | None, scale: float | None, decoding: bool,
    first: int | None = None,
) -> None:  # fmt: skip
    """out = (x · matrixᵀ + low · factorᵀ + bias) · scale, by each row's expert. Rows of none are skipped.

    With `first`, the matrices are those of a group of experts from that one on, and only its rows are made.
    """
    launch_matmul(out, x, matrices, ends, order, choices, low, factors, bias, scale, decoding, first)


@opaque("out")
def experts_gradient(
    out: Tensor, left: Tensor, right: Tensor, ends: Tensor,
    left_order: Tensor | None, right_order: Tensor | None, choices: int,
) -> None:  # fmt: skip
    """out = leftᵀ · right, over the rows of each expert."""
    if not (out.is_contiguous() or is_transposed(out)):
        raise ValueError(f"experts_gradient: cannot write to a tensor with the strides {out.stride()}")
    # A narrow side must be the tiles' columns. Otherwise those are the side that lies along the memory.
    narrow = min(out.shape[1:]) <= layout.NARROW_GRADIENT.block
    if out.shape[1] < out.shape[2] if narrow else is_transposed(out):
        out, left, right, left_order, right_order = out.mT, right, left, right_order, left_order
    (experts, height, width), device = out.shape, describe(out.device)
    tiles = layout.gradient_tiles(device, left.itemsize, height, width)
    items = experts * ceil_div(height, tiles.rows) * ceil_div(width, tiles.block)
    launch(
        experts_gradient_kernel, layout.programs_for(device, tiles, items), tiles.warps,
        out, left.contiguous(), right.contiguous(), ends, left_order, right_order,
        EXPERTS=experts, CHOICES=choices, HEIGHT=height, WIDTH=width, TRANSPOSED=is_transposed(out),
        **_sizes(tiles, left),
    )  # fmt: skip
