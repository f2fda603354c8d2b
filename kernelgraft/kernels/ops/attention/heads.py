"""A tile of heads, held as a tuple of blocks of columns, so that a size like 96 or 192 needs no padding."""

import triton
import triton.language as tl

from ...runtime.dot import dot
from ...runtime.jit import rounded, store


@triton.jit
def locate_rows(
    pointer: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr, SWEEP: tl.constexpr
) -> tl.tensor:
    """Pointers to the rows from `start`.

    A thread's rows are `SWEEP` apart. Added last, those distances become constants, and take no registers.
    """
    rows = tl.arange(0, ROWS).to(tl.int32 if STRIDE < 2**23 else tl.int64)
    return (
        pointer + tl.cast(start, tl.int64) * STRIDE + rows % SWEEP * STRIDE + rows // SWEEP * SWEEP * STRIDE
    )


@triton.jit
def load_heads(rows_ptr: tl.tensor, valid: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    blocks: tl.tuple = ()
    for start in tl.static_range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        blocks += (tl.load(rows_ptr[:, None] + columns, valid[:, None] & (columns < SIZE), 0.0),)
    return blocks


@triton.jit
def store_heads(
    pointer: tl.tensor, rows: tl.tensor, valid: tl.tensor, blocks: tl.tuple, factor: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(blocks)):
        columns = i * blocks[i].shape[1] + tl.arange(0, blocks[i].shape[1])[None, :]
        store(pointer + rows[:, None] * SIZE + columns, blocks[i] * factor, valid[:, None] & (columns < SIZE))


@triton.jit
def zero_heads(ROWS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    return (tl.zeros((ROWS, BLOCK), tl.float32),) * ((SIZE + BLOCK - 1) // BLOCK)


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = tl.zeros((a[0].shape[0],), tl.float32)
    for i in tl.static_range(len(a)):
        total += tl.sum(a[i].to(tl.float32) * b[i].to(tl.float32), 1)
    return total


@triton.jit
def all_dots(a: tl.tuple, b: tl.tuple, TERMS: tl.constexpr) -> tl.tensor:
    """`a @ bᵀ`."""
    total = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
    for i in tl.static_range(len(a)):
        total = dot(a[i], tl.trans(b[i]), total, TERMS)
    return total


@triton.jit
def accumulate(
    totals: tl.tuple, rescale: tl.tensor, weights: tl.tensor, blocks: tl.tuple, TERMS: tl.constexpr,
    FINITE_ONLY: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """`totals · rescale + weights @ blocks`."""
    weights = rounded(weights, blocks[0].dtype)
    sums: tl.tuple = ()
    for i in tl.static_range(len(blocks)):
        block = blocks[i]
        if FINITE_ONLY:
            block = tl.where(block.to(tl.float32) * 0.0 == 0.0, block, tl.zeros_like(block))
        sums += (dot(weights, block, totals[i] if rescale is None else totals[i] * rescale, TERMS),)
    return sums
