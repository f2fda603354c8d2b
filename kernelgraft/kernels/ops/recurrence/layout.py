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

from ...runtime.device import Device, describe
from ...runtime.dot import dot, terms_of, terms_on
from ...runtime.jit import rounded, store
from ...runtime.plan import MIN_DOT, DotTuning, power_of_two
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


class Spec(NamedTuple):
    """The sizes and the mode of one call. Every kernel takes them at compile time, as `SPEC`."""

    heads: int
    # The heads that share a key head.
    group: int
    key_dim: int
    value_dim: int
    # The same two, as wide as a tile.
    padded_key: int
    padded_value: int
    chunk: int
    # See `dot`. Operands that are 16-bit already need no more than one term.
    terms: int
    # Whether it is the delta rule, and whether each channel of the keys has its own decay.
    solves: bool
    by_channel: bool


class Inputs(NamedTuple):
    """What both passes read, apart from the gates."""

    q: Tensor
    k: Tensor
    v: Tensor
    skip: Tensor | None
    initial: Tensor | None
    starts: Tensor | None


class InputGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dg: Tensor
    dbeta: Tensor
    # Each slot's share of the skip's gradient. Both of these are float32.
    dskips: Tensor | None
    dinitial: Tensor | None


class Prepared(NamedTuple):
    """What does not depend on the state."""

    factors: Tensor
    attention: Tensor
    # T, if the recurrence solves.
    inverse: Tensor | None
    # K Kᵀ under the decays, where each channel has its own and it is costly to make again.
    overlap: Tensor | None


class Scanned(NamedTuple):
    """What the scans in both directions leave for each slot."""

    states: Tensor
    updates: Tensor
    dstates: Tensor
    drests: Tensor


@torch.compiler.assume_constant_result
def chunk_length(where: torch.device, key: int, element_size: int) -> int:
    """A chunk's tokens: 64 where 16-bit tiles fit, and fewer with wider keys or less shared memory."""
    device = describe(where)
    if device.tile_elements is not None:
        return LONGEST_CHUNK
    if device.buffer_bytes is not None:
        return MIN_DOT
    key_bytes = max(power_of_two(key), 128) * element_size
    return max(LONGEST_CHUNK * 256 // key_bytes // (1 if device.shared_bytes > 96 * 1024 else 2), MIN_DOT)


def spec_of(inputs: Inputs, prepared: Prepared) -> Spec:
    k, v, chunk = inputs.k, inputs.v, prepared.factors.shape[2]
    terms = terms_on(k.device, terms_of(k))
    (key_heads, key), (heads, value) = k.shape[2:], v.shape[2:]
    # No tile is narrower than a chunk. Where their widths differ, ptxas 12.8 may give Hopper's matmuls a
    # wrong address.
    keys, values = (max(power_of_two(size), chunk) for size in (key, value))
    solves, by_channel = prepared.inverse is not None, prepared.overlap is not None
    return Spec(heads, heads // key_heads, key, value, keys, values, chunk, terms, solves, by_channel)


def block_of(device: Device, tuning: DotTuning, spec: Spec, padded: int) -> int:
    """The width of a block of the `padded` keys or values. For chunks below 64, it is a chunk's."""
    if device.tile_elements is not None:
        return min(padded, max(device.tile_elements // spec.padded_key, MIN_DOT))
    return min(padded, tuning.block if spec.chunk == LONGEST_CHUNK else spec.chunk)


def stages_of(device: Device, tuning: DotTuning) -> int:
    return tuning.stages if device.shared_bytes > 128 * 1024 else 1


def as_heads(tensor: Tensor) -> tuple[Tensor | None, int]:
    """`as_token_rows`, where the offsets within a chunk fit 32 bits. Wider ones would spill."""
    rows, stride = as_token_rows(tensor)
    fits = stride * LONGEST_CHUNK < 2**31
    return (rows, stride) if fits else as_token_rows(empty_rows(tensor).copy_(tensor))


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr = None) -> tl.tensor:
    """Float32 zeros. Triton 3.6's `tl.zeros` cannot take a shape that holds a field of `SPEC`."""
    return tl.zeros((ROWS,) if COLUMNS is None else (ROWS, COLUMNS), tl.float32)


@triton.jit
def locate_tokens(
    sequence: tl.tensor, chunk: tl.tensor, n_tokens: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row of a chunk's first token, and which of its tokens exist."""
    row = tl.cast(sequence, tl.int64) * n_tokens + chunk * SPEC.chunk
    return row, tl.arange(0, SPEC.chunk) < n_tokens - chunk * SPEC.chunk


@triton.jit
def locate_chunk(chunk: tl.tensor, n_tokens: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for a chunk that is numbered through the whole batch."""
    n_chunks = tl.cdiv(n_tokens, SPEC.chunk)
    return locate_tokens(chunk // n_chunks, chunk % n_chunks, n_tokens, SPEC)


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
def load_keys(
    x_ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """All the columns of one head of the queries or the keys."""
    return load_head(x_ptr, stride, row, live, head, tl.arange(0, SPEC.padded_key), SPEC.key_dim)


@triton.jit
def load_channels(
    pointer: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, keys: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Some columns of one head, in a contiguous tensor of the keys' shape such as g."""
    return load_head(pointer, SPEC.heads * SPEC.key_dim, row, live, head, keys, SPEC.key_dim)


@triton.jit
def store_keys(
    pointer: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, keys: tl.tensor, tile: tl.tensor,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """Store some columns of one head, in a contiguous tensor of the keys' shape."""
    stride: tl.constexpr = SPEC.heads // SPEC.group * SPEC.key_dim
    pointers, mask = _head_at(pointer, stride, row, live, head, keys, SPEC.key_dim)
    store(pointers, tile, mask)


@triton.jit
def gates_at(pointer: tl.tensor, row: tl.tensor, head: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return pointer + (row * SPEC.heads + head) + tl.arange(0, SPEC.chunk) * SPEC.heads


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
def state_at(pointer: tl.tensor, slot: tl.tensor, values: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return part_at(pointer, slot, values, tl.arange(0, SPEC.padded_key), SPEC.padded_value, SPEC.padded_key)


@triton.jit
def update_at(pointer: tl.tensor, slot: tl.tensor, values: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return part_at(pointer, slot, values, tl.arange(0, SPEC.chunk), SPEC.padded_value, SPEC.chunk)


@triton.jit
def matrix_at(pointer: tl.tensor, slot: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return part_at(pointer, slot, tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.chunk), SPEC.chunk, SPEC.chunk)


@triton.jit
def plane_at(pointer: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return pointer + (tl.cast(slot, tl.int64) * PLANES + PLANE) * SPEC.chunk + tl.arange(0, SPEC.chunk)


@triton.jit
def last_at(pointer: tl.tensor, slot: tl.tensor, PLANE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """A pointer to the chunk's last token in a plane. In `FROM_START`, it is the state's whole decay."""
    return pointer + (tl.cast(slot, tl.int64) * PLANES + PLANE) * SPEC.chunk + (SPEC.chunk - 1)


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + NORM_EPS)


@triton.jit
def through_norm(gradient: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Remove the part of `gradient` along `x`. It already has the norm's factor."""
    unit = x.to(tl.float32) * inverse_norm(x)[:, None]
    return gradient - unit * tl.sum(gradient * unit, 1, keep_dims=True)


@triton.jit
def pair_decay(gamma: tl.tensor, document: tl.tensor) -> tl.tensor:
    index = tl.arange(0, gamma.shape[0])
    linked = (index[:, None] >= index[None, :]) & (document[:, None] == document[None, :])
    return tl.exp(tl.where(linked, gamma[:, None] - gamma[None, :], float("-inf")))


@triton.jit
def add_matmul(total: tl.tensor, a: tl.tensor, b: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, with `a` rounded to the dtype of `b`, which was loaded."""
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    return dot(a, b, total, SPEC.terms)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return add_matmul(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b, SPEC)
