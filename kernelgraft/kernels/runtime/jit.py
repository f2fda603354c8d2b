"""Small `@triton.jit` helpers. Kernels compute in float32 and round once, when they store."""

import math

import triton
import triton.language as tl

from . import device

INTERPRETED = tl.constexpr(device.INTERPRETED)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The row numbers of a tile, in 64 bits so that no offset can wrap."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def locate_block(
    tile: tl.tensor, n_rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rows, columns and mask of a tile, where tiles are numbered along the rows first."""
    blocks = tl.cdiv(width, BLOCK)
    rows = tile_rows(tile // blocks, ROWS)[:, None]
    columns = (tl.cast(tile % blocks, tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    return rows, columns, (rows < n_rows) & (columns < width)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_rows(
    pointer: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The `valid` rows of a contiguous matrix, as they are stored."""
    pointers = pointer + rows[:, None] * WIDTH + columns[None, :]
    return tl.load(pointers, mask=valid[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def zero_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    return (tl.zeros((ROWS, COLUMNS), tl.float32),) * COUNT


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates where a GPU rounds to the nearest even.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(value, pointers.dtype.element_ty), mask=mask)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # A division and `exp` guard against tiny numbers at three times the cost. Below 1e-19, this gives zero.
    denominator = 1.0 + tl.exp2(x * -LOG2_E)
    return tl.rsqrt(denominator * denominator)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, and libdevice is missing from the interpreter.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 2.0 * sigmoid(2.0 * x) - 1.0)
