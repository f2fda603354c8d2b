"""The sizes of one call, and where the kernels keep what they pass to each other.

A slot is one head in one chunk of one sequence, numbered in that order from the fastest. For each slot:

factors   [PLANES, chunk]           float32 values for each token, by the names below
matrices  [2, chunk, chunk]         T and P, or the two matrices that the backward pass hands on
states    [values, keys]            S as the chunk finds it, or the gradient of S as the chunk leaves it
updates   [values, chunk]           U or the gradient of R

The last two are transposed and padded, which is how the scan holds them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import Device, describe
from ...runtime.dot import dot
from ...runtime.jit import rounded
from ...runtime.plan import MIN_DOT, DotTuning, ceil_div, power_of_two

GAMMA, DOCUMENT, BETA, FROM_START, TO_END, Q_FACTOR, K_FACTOR = (tl.constexpr(plane) for plane in range(7))
PLANE_COUNT = 7
PLANES = tl.constexpr(PLANE_COUNT)

# A key and its share of the state must fit a program's registers.
MAX_KEY_SIZE = 256


class Sizes(NamedTuple):
    """Every kernel takes these at compile time. `keys` and `values` are `key` and `value`, padded."""

    heads: int
    group: int
    key: int
    value: int
    keys: int
    values: int
    chunk: int
    # See `dot`. Operands that are 16-bit already need no more than one term.
    depth: int

    def named(self) -> dict[str, int]:
        return dict(zip(_NAMES, self, strict=True))


_NAMES = [name.upper() for name in Sizes._fields]


@torch.compiler.assume_constant_result
def chunk_length(where: torch.device, key: int, element_size: int) -> int:
    """64 tokens where 16-bit tiles fit, and fewer as keys get wider or shared memory smaller."""
    device = describe(where)
    if device.tile_elements is not None:
        return 64
    if device.buffer_bytes is not None:
        return MIN_DOT
    key_bytes = max(power_of_two(key), 128) * element_size
    return max(64 * 256 // key_bytes // (1 if device.shared_bytes > 96 * 1024 else 2), MIN_DOT)


def sizes_of(k: Tensor, v: Tensor, chunk: int, depth: int) -> Sizes:
    (key_heads, key), (heads, value) = k.shape[2:], v.shape[2:]
    keys, values = (max(power_of_two(size), MIN_DOT) for size in (key, value))
    return Sizes(heads, heads // key_heads, key, value, keys, values, chunk, depth)


def value_block(device: Device, tuning: DotTuning, sizes: Sizes) -> int:
    """The tuned block goes with chunks of 64. With less room it is as narrow as a chunk."""
    if device.tile_elements is not None:
        return min(sizes.values, max(device.tile_elements // sizes.keys, MIN_DOT))
    return min(sizes.values, tuning.block if sizes.chunk == 64 else sizes.chunk)


def slot_count(v: Tensor, chunk: int) -> int:
    return v.shape[0] * ceil_div(v.shape[1], chunk) * v.shape[2]


@triton.jit
def locate_chunk(chunk: tl.tensor, n_tokens: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For a chunk numbered through the whole batch: its tokens' rows, and which of them exist."""
    n_chunks = tl.cdiv(n_tokens, CHUNK)
    tokens = chunk % n_chunks * CHUNK + tl.arange(0, CHUNK)
    return tl.cast(chunk // n_chunks, tl.int64) * n_tokens + tokens, tokens < n_tokens


@triton.jit
def load_head(
    pointer: tl.tensor, stride: tl.tensor, rows: tl.tensor, live: tl.tensor, head: tl.tensor,
    columns: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[chunk, columns] of one head, as it is stored."""
    pointers = pointer + rows[:, None] * stride + (head * SIZE + columns[None, :])
    return tl.load(pointers, mask=live[:, None] & (columns < SIZE)[None, :], other=0.0)


@triton.jit
def block_at(
    pointer: tl.tensor, index: tl.tensor, lines: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to some whole lines of the `index`-th block of [HEIGHT, WIDTH]."""
    return (
        pointer
        + tl.cast(index, tl.int64) * (HEIGHT * WIDTH)
        + (lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    )


@triton.jit
def matrix_at(pointer: tl.tensor, slot: tl.tensor, WHICH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return block_at(pointer, 2 * slot + WHICH, tl.arange(0, CHUNK), CHUNK, CHUNK)


@triton.jit
def plane_at(pointer: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return pointer + (tl.cast(slot, tl.int64) * PLANES + PLANE) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def chunk_decay(factors_ptr: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """What is left of the incoming state at the chunk's end."""
    return tl.load(factors_ptr + (tl.cast(slot, tl.int64) * PLANES + FROM_START) * CHUNK + (CHUNK - 1))


@triton.jit
def pair_decay(gamma: tl.tensor, document: tl.tensor) -> tl.tensor:
    index = tl.arange(0, gamma.shape[0])
    linked = (index[:, None] >= index[None, :]) & (document[:, None] == document[None, :])
    return tl.exp(tl.where(linked, gamma[:, None] - gamma[None, :], float("-inf")))


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, with `a` rounded to the dtype of `b`, which was loaded."""
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    return dot(a, b, total, DEPTH)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return add_product(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b, DEPTH)
