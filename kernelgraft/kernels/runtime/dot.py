"""Matmuls of any mix of dtypes on bf16 tensor cores.

An operand is split into a sum of bf16 terms of 8 bits each. A matmul of n terms keeps 8·n bits, so three
are as good as float32 and two are better than TF32.
"""

import torch
import triton
import triton.language as tl

from .device import allows_tf32, has_slow_dots
from .jit import INTERPRETED

TERMS_OF = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# The number of terms that stands for one plain matmul in float32.
UNSPLIT = tl.constexpr(4)


def terms_of(operand: torch.Tensor) -> int:
    """The terms for two operands of one dtype. With 16 bits, they are multiplied as they are."""
    return 1 if operand.dtype != torch.float32 else 2 if allows_tf32(operand.device) else 3


def terms_on(device: torch.device, terms: int) -> int:
    """`terms`, or `UNSPLIT` without tensor cores, where splitting would only multiply the work."""
    return UNSPLIT.value if has_slow_dots(device) else terms


@triton.jit
def _terms(x: tl.tensor, TERMS: tl.constexpr) -> tl.tuple:
    held: tl.constexpr = 1 if x.dtype == tl.bfloat16 else 2 if x.dtype == tl.float16 else 3
    terms: tl.tuple = (x.to(tl.bfloat16),)
    rest = x.to(tl.float32)
    for term in tl.static_range(1, held if held < TERMS else TERMS):
        rest -= terms[term - 1].to(tl.float32)
        terms += (rest.to(tl.bfloat16),)
    return terms


@triton.jit
def _add_terms(a: tl.tensor, b: tl.tensor, total: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float16 and b.dtype == tl.float16:
        total = tl.dot(a, b, total)
    else:
        a_terms, b_terms = _terms(a, TERMS), _terms(b, TERMS)
        # The smallest products come first, or they would be lost.
        for skipped in tl.static_range(TERMS):
            for i in tl.static_range(len(a_terms)):
                for j in tl.static_range(len(b_terms)):
                    if i + j + skipped == TERMS - 1:
                        total = tl.dot(a_terms[i], b_terms[j], total)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, in float32."""
    if INTERPRETED or TERMS == UNSPLIT:
        # The interpreter multiplies bf16 operands as integers.
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    elif TERMS < 3:
        total = _add_terms(a, b, total, TERMS)
    else:
        # Tensor cores truncate as they accumulate, and the compiler would fold a plain sum back into them.
        total = tl.fma(_add_terms(a, b, tl.zeros_like(total), TERMS), 1.0, total)
    return total


@triton.jit
def awaited(product: tl.tensor) -> tl.tensor:
    """Make a loop wait for a matmul, one of whose operands it also reads for something else.

    On Hopper, Triton gives such an operand one buffer too few, and would fetch into it during the matmul.
    """
    return tl.fma(product, 1.0, -0.0)


@triton.jit
def corner(
    tile: tl.tensor, row_tiles: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first row and column of a matmul's `tile`, where `BAND` tiles of rows are walked together."""
    first, within = tile // (BAND * blocks) * BAND, tile % (BAND * blocks)
    height = tl.minimum(row_tiles - first, BAND)
    return (first + within % height) * ROWS, within // height * BLOCK
