"""The sizes of one call, and where the kernels keep what they pass to each other.

A slot is one head in one chunk of one sequence, numbered in that order from the fastest. For each slot:

factors   [PLANES, chunk]           float32 values for each token, by the names below
matrices  [chunk, chunk]            P, T, or one that the backward pass hands on
states    [values, keys]            S as the chunk finds it, or the gradient of S as the chunk leaves it
updates   [values, chunk]           U or the gradient of R

The last two are transposed and padded, which is how the scan holds them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import Device, allows_tf32, describe
from ...runtime.dot import depth_on, dot
from ...runtime.jit import rounded, store
from ...runtime.plan import MIN_DOT, DotTuning, ceil_div, power_of_two
from ...runtime.rows import as_token_rows, empty_rows
from . import reference

# γ, the documents that have started so far, β, e, and the factors of the norms and the scale.
GAMMA, DOCUMENT, BETA, FROM_START, Q_FACTOR, K_FACTOR = (tl.constexpr(plane) for plane in range(6))
# Those factors times e, and the keys' times f.
Q_READS, K_READS, K_WRITES = (tl.constexpr(plane) for plane in range(6, 9))
# The planes of `sums`, which has the shape of `factors`.
DBETA, DG_OF_PAIRS, DGAMMA_OF_QUERIES = (tl.constexpr(plane) for plane in range(3))
PLANE_COUNT = 9
PLANES = tl.constexpr(PLANE_COUNT)

# A key and its share of the state must fit a program's registers.
MAX_KEY_SIZE = 256
LONGEST_CHUNK = 64
NORM_EPS = tl.constexpr(reference.NORM_EPS)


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


class Prepared(NamedTuple):
    """What does not depend on the state. The kernels tell the form of the recurrence by what is None."""

    factors: Tensor
    attention: Tensor
    # T, if the recurrence solves.
    inverse: Tensor | None
    # The keys' decayed products, where each channel has its own decay and they are dear to make again.
    overlap: Tensor | None


class Scanned(NamedTuple):
    """What the scans in both directions leave for each slot."""

    states: Tensor
    updates: Tensor
    dstates: Tensor
    drests: Tensor


@torch.compiler.assume_constant_result
def chunk_length(where: torch.device, key: int, element_size: int) -> int:
    """64 tokens where 16-bit tiles fit, and fewer as keys get wider or shared memory smaller."""
    device = describe(where)
    if device.tile_elements is not None:
        return LONGEST_CHUNK
    if device.buffer_bytes is not None:
        return MIN_DOT
    key_bytes = max(power_of_two(key), 128) * element_size
    return max(LONGEST_CHUNK * 256 // key_bytes // (1 if device.shared_bytes > 96 * 1024 else 2), MIN_DOT)


def sizes_of(k: Tensor, v: Tensor, chunk: int) -> Sizes:
    depth = depth_on(k.device, 1 if k.dtype != torch.float32 else 2 if allows_tf32(k.device) else 3)
    (key_heads, key), (heads, value) = k.shape[2:], v.shape[2:]
    # No tile is narrower than a chunk. Where their widths differ, ptxas 12.8 may give Hopper's products a
    # wrong address.
    keys, values = (max(power_of_two(size), chunk) for size in (key, value))
    return Sizes(heads, heads // key_heads, key, value, keys, values, chunk, depth)


def block_of(device: Device, tuning: DotTuning, sizes: Sizes, padded: int) -> int:
    """Of the `padded` keys or values. With less room than for chunks of 64, it is as narrow as a chunk."""
    if device.tile_elements is not None:
        return min(padded, max(device.tile_elements // sizes.keys, MIN_DOT))
    return min(padded, tuning.block if sizes.chunk == LONGEST_CHUNK else sizes.chunk)


def stages_of(device: Device, tuning: DotTuning) -> int:
    return tuning.stages if device.shared_bytes > 128 * 1024 else 1


def slot_count(v: Tensor, chunk: int) -> int:
    return v.shape[0] * ceil_div(v.shape[1], chunk) * v.shape[2]


def as_heads(tensor: Tensor) -> tuple[Tensor | None, int]:
    """`as_token_rows`, where the offsets within a chunk fit 32 bits. Wider ones would spill."""
    rows, stride = as_token_rows(tensor)
    return (
        (rows, stride) if stride * LONGEST_CHUNK < 2**31 else as_token_rows(empty_rows(tensor).copy_(tensor))
    )


@triton.jit
def locate_tokens(
    sequence: tl.tensor, chunk: tl.tensor, n_tokens: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row of a chunk's first token, and which of its tokens exist."""
    return tl.cast(sequence, tl.int64) * n_tokens + chunk * CHUNK, tl.arange(
        0, CHUNK
    ) < n_tokens - chunk * CHUNK


@triton.jit
def locate_chunk(chunk: tl.tensor, n_tokens: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for a chunk that is numbered through the whole batch."""
    n_chunks = tl.cdiv(n_tokens, CHUNK)
    return locate_tokens(chunk // n_chunks, chunk % n_chunks, n_tokens, CHUNK)


@triton.jit
def _head_at(
    pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    columns: tl.tensor, SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    offsets = tl.arange(0, live.shape[0])[:, None] * stride + columns[None, :]
    return pointer + (row * stride + head * SIZE) + offsets, live[:, None] & (columns < SIZE)[None, :]


@triton.jit
def load_head(
    pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    columns: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[chunk, columns] of one head, as it is stored."""
    pointers, mask = _head_at(pointer, stride, row, live, head, columns, SIZE)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_head(
    pointer: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, columns: tl.tensor,
    tile: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _head_at(pointer, HEADS * SIZE, row, live, head, columns, SIZE)
    store(pointers, tile, mask)


@triton.jit
def gates_at(
    pointer: tl.tensor, row: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    return pointer + (row * HEADS + head) + tl.arange(0, CHUNK) * HEADS


@triton.jit
def within_documents(starts_ptr: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The tokens whose gate counts. At a document's start it has nothing to decay."""
    if starts_ptr is None:
        return live
    else:
        return tl.load(starts_ptr + row + tl.arange(0, live.shape[0]), mask=live, other=1) == 0


@triton.jit
def part_at(
    pointer: tl.tensor, index: tl.tensor, lines: tl.tensor, columns: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers into the `index`-th block of [HEIGHT, WIDTH]."""
    return pointer + tl.cast(index, tl.int64) * (HEIGHT * WIDTH) + (lines[:, None] * WIDTH + columns[None, :])


@triton.jit
def block_at(
    pointer: tl.tensor, index: tl.tensor, lines: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return part_at(pointer, index, lines, tl.arange(0, WIDTH), HEIGHT, WIDTH)


@triton.jit
def matrix_at(pointer: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return block_at(pointer, slot, tl.arange(0, CHUNK), CHUNK, CHUNK)


@triton.jit
def plane_at(pointer: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return pointer + (tl.cast(slot, tl.int64) * PLANES + PLANE) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def last_at(pointer: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Of the chunk's last token. Its `FROM_START` is what is left of the incoming state."""
    return pointer + (tl.cast(slot, tl.int64) * PLANES + PLANE) * CHUNK + (CHUNK - 1)


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + NORM_EPS)


@triton.jit
def through_norm(gradient: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`gradient` already has the norm's factor. What is left to do is to remove its part along `x`."""
    unit = x.to(tl.float32) * inverse_norm(x)[:, None]
    return gradient - unit * tl.sum(gradient * unit, 1, keep_dims=True)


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
