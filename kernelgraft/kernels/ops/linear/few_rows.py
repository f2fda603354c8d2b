"""A group of layers on the few rows of a decoding step, forward only, in two launches.

Reading the weights is all the work, so each sum is split among enough programs to fill the GPU. The adapters'
As count as further outputs. The second kernel adds the parts in a fixed order, and applies the Bs, the biases
and an activation.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import Device, describe, has_kernels
from ...runtime.dot import dot
from ...runtime.jit import load, load_rows, rounded, store
from ...runtime.launch import launch
from ...runtime.plan import MIN_DOT, ceil_div, power_of_two
from ..swiglu import Activation, output_and_gradients
from .codes import dequantised, level_bytes
from .four_bit import FourBit
from .parts import Linear

MOST_ROWS, MOST_RANK = 256, 256
RANK_TILE = tl.constexpr(MIN_DOT)


class Tiles(NamedTuple):
    """A program makes `block` outputs, and takes `depth` terms of their sums at a time."""

    block: int
    depth: int
    warps: int
    stages: int
    programs_per_core: int


# By the rows of a tile. Measured on an H100.
DENSE = {16: Tiles(64, 128, 4, 4, 2), 64: Tiles(64, 128, 4, 3, 2), 128: Tiles(128, 64, 8, 4, 1)}
FOUR_BIT = {16: Tiles(64, 128, 4, 5, 3), 64: Tiles(64, 128, 4, 5, 2), 128: Tiles(128, 64, 8, 5, 1)}
# A sum has at most so many parts, of at least so many steps each.
MOST_SPLITS, FEWEST_STEPS = 16, 4
# The second kernel's columns and warps.
FINISHING = 32, 4


@triton.jit
def _located(tile: tl.tensor, pointers: tl.tuple, SIZES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Of several matrices, that of `tile`: its pointers, the tile's rows in it, and which of them it has."""
    count: tl.constexpr = len(pointers) // len(SIZES)
    own: tl.tuple = ()
    for j in tl.static_range(count):
        own += (pointers[j],)
    size, rest = SIZES[0], tile
    for i in tl.static_range(1, len(SIZES)):
        rest -= (SIZES[i - 1] + BLOCK - 1) // BLOCK
        chosen: tl.tuple = ()
        for j in tl.static_range(count):
            chosen += (tl.where(rest >= 0, pointers[i * count + j], own[j]),)
        own, size, tile = chosen, tl.where(rest >= 0, SIZES[i], size), tl.where(rest >= 0, rest, tile)
    rows = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return own, rows, rows < size


@triton.jit(do_not_specialize=["n_rows"])
def few_rows_matmul_kernel(
    x_ptr: tl.tensor, parts_ptr: tl.tensor, weights: tl.tuple, levels_ptr: tl.tensor, lora_as: tl.tuple,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, LOW: tl.constexpr, TOTAL: tl.constexpr,
    SCALED: tl.constexpr, CODED: tl.constexpr, IN_PTX: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The parts are [splits, rows, TOTAL]: `LOW` columns for the As, then the weights', in whole tiles."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    steps: tl.constexpr = (WIDTH + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    row_tiles = tl.cdiv(n_rows, ROWS)
    items = row_tiles * SPLITS * (LOW // RANK_TILE + (TOTAL - LOW) // BLOCK)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), num_stages=1):
        rows = item % row_tiles * ROWS + tl.arange(0, ROWS)
        split, tile = item // row_tiles % SPLITS, item // (row_tiles * SPLITS)
        in_rows, parts = rows < n_rows, parts_ptr + (split * n_rows + rows).to(tl.int64)[None, :] * TOTAL
        if tile >= LOW // RANK_TILE:
            tile -= LOW // RANK_TILE
            weight, outputs, mask = _located(tile, weights, OUTPUTS, BLOCK)
            table = level_bytes(levels_ptr) if SCALED else ()
            total = tl.zeros((BLOCK, ROWS), tl.float32)
            for step in tl.range(steps, num_stages=STAGES):
                start = (split * steps + step) * DEPTH
                columns = start + tl.arange(0, DEPTH)
                if SCALED:
                    w = dequantised(weight, table, outputs, start, mask, WIDTH, DEPTH, SCALED, CODED, IN_PTX)
                else:
                    w = load_rows(weight[0], outputs, mask, columns, WIDTH)
                x = tl.trans(load_rows(x_ptr, rows, in_rows, columns, WIDTH))
                total = dot(w if w.dtype == dtype else rounded(w.to(tl.float32), dtype), x, total, 1)
            tl.store(parts + LOW + tile * BLOCK + tl.arange(0, BLOCK)[:, None], total, in_rows[None, :])
        elif lora_as is not None:
            lora_a, ranks, in_rank = _located(tile, lora_as, RANKS, RANK_TILE)
            low = tl.zeros((RANK_TILE, ROWS), tl.float32)
            for step in tl.range(steps, num_stages=STAGES):
                places = (split * steps + step) * DEPTH + tl.arange(0, DEPTH)
                a = load_rows(lora_a[0], ranks, in_rank, places, WIDTH)
                low = dot(a, tl.trans(load_rows(x_ptr, rows, in_rows, places, WIDTH)), low, 2)
            tl.store(parts + tile * RANK_TILE + tl.arange(0, RANK_TILE)[:, None], low, in_rows[None, :])


@triton.jit
def _parts(pointers: tl.tensor, step: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """In one load. The compiler would wait for each of several, to change its layout."""
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None, None]
    return load(pointers[None] + splits * step, mask[None] & (splits < SPLITS))


@triton.jit
def _output(
    parts: tl.tensor, step: tl.tensor, in_rows: tl.tensor, columns: tl.tensor,
    lora_b: tl.tensor, scale: tl.tensor, bias: tl.tensor, SIZE: tl.constexpr, FIRST: tl.constexpr,
    RANK: tl.constexpr, LOW: tl.constexpr, BIASED: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The layer's weight has its parts from column `FIRST` on, and its A from `LOW` on."""
    own = _parts(parts + FIRST + columns, step, in_rows & (columns < SIZE), SPLITS)
    y = tl.zeros((parts.shape[0], columns.shape[1]), tl.float32)
    for first in tl.range(0, RANK, RANK_TILE, num_stages=1):
        ranks = first + tl.arange(0, RANK_TILE)
        low = _parts(parts + LOW + ranks[None, :], step, in_rows, SPLITS)
        b = load(lora_b + columns * RANK + ranks[:, None], (columns < SIZE) & (ranks < RANK)[:, None])
        y = dot(tl.sum(low, 0), b, y, 2)
    y = y * scale + tl.sum(own, 0)
    return y + load(bias + columns, columns < SIZE) if BIASED else y


@triton.jit(do_not_specialize=["n_rows", "items"])
def few_rows_sum_kernel(
    parts_ptr: tl.tensor, ys: tl.tuple, lora_bs: tl.tuple, scales: tl.tuple, biases: tl.tuple,
    n_rows: tl.tensor, items: tl.tensor, limit: tl.tensor, slope: tl.tensor, shift: tl.tensor,
    FUNCTION: tl.constexpr, OUTPUTS: tl.constexpr, FIRSTS: tl.constexpr, RANKS: tl.constexpr,
    LOWS: tl.constexpr, BIASED: tl.constexpr, TOTAL: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With a `FUNCTION`, the two layers are a gate and up, and have one output."""
    row_tiles, step = tl.cdiv(n_rows, ROWS), n_rows.to(tl.int64) * TOTAL
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        rows, tile = (item % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], item // row_tiles
        in_rows, parts = rows < n_rows, parts_ptr + rows * TOTAL
        for i in tl.static_range(len(ys)):
            if tile >= 0 and tile * BLOCK < OUTPUTS[i]:
                columns = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
                y = _output(
                    parts, step, in_rows, columns, lora_bs[i], scales[i], biases[i],
                    OUTPUTS[i], FIRSTS[i], RANKS[i], LOWS[i], BIASED[i], SPLITS,
                )  # fmt: skip
                if FUNCTION is not None:
                    up = _output(
                        parts, step, in_rows, columns, lora_bs[1], scales[1], biases[1],
                        OUTPUTS[1], FIRSTS[1], RANKS[1], LOWS[1], BIASED[1], SPLITS,
                    )  # fmt: skip
                    y = output_and_gradients(y, up, y, limit, slope, shift, FUNCTION)[0]
                store(ys[i] + rows * OUTPUTS[i] + columns, y, in_rows & (columns < OUTPUTS[i]))
            tile -= (OUTPUTS[i] + BLOCK - 1) // BLOCK


def _tensors_of(weight: Any) -> tuple[Tensor, ...]:
    return weight.tensors if type(weight) is FourBit else (weight.stored,)


def _format_of(weight: Any) -> tuple[Any, ...]:
    """The elements for each scale, the scales for each of theirs, and what else must agree in a group."""
    dtypes = tuple(x.dtype for x in _tensors_of(weight))
    if type(weight) is not FourBit:
        return 0, 0, dtypes
    return weight.block, weight.coded_block, dtypes, weight.levels.data_ptr()


def _fits(layer: Linear, width: int) -> bool:
    """The general path has the messages for wrong shapes."""
    weight, bias, lora = layer
    matrices = [(weight if type(weight) is FourBit else weight.stored, (weight.outputs, width))]
    if lora is not None:
        matrices += [(lora.a, (len(lora.a), width)), (lora.b, (weight.outputs, len(lora.a)))]
    return (
        all(matrix.shape == shape for matrix, shape in matrices)
        and (bias is None or bias.shape == (weight.outputs,))
        and all(x is None or x.is_contiguous() for x in (weight.stored, bias, *(lora or ())[:2]))
        and (lora is None or (not lora.dropout and len(lora.a) <= MOST_RANK))
    )


def takes(x: Tensor, layers: Sequence[Linear]) -> bool:
    """Whether the kernels can run these layers, which must all be stored in one way."""
    if not has_kernels(x.device) or x.element_size() != 2 or not 0 < x.numel() <= MOST_ROWS * x.shape[-1]:
        return False
    (scaled, *_), *others = {_format_of(weight) for weight, _, _ in layers}
    return (
        describe(x.device).fast_dots
        and not others
        and (not scaled or (scaled <= 128 and x.shape[-1] % scaled == 0))
        and len({lora.a.dtype for _, _, lora in layers if lora is not None}) <= 1
        and all(_fits(layer, x.shape[-1]) for layer in layers)
    )


def _fitted(device: Device, tiles: Tiles, rows: int, width: int, weight_bytes: int, scaled: int) -> Tiles:
    block, depth, warps, stages, per_core = tiles
    if device.tile_elements is not None:
        block = depth = device.tile_elements // 128
    elif device.buffer_bytes is not None:
        block, depth, stages = MIN_DOT, 64, 1
    least, stages = max(scaled, 32), stages if device.pipelines_chains else 1
    depth = max(min(depth, power_of_two(width)), least)
    while device.tile_elements is None and stages * depth * (block * weight_bytes + rows * 2) > (
        device.shared_bytes * 3 // 4
    ):
        if depth == least and stages == 1:
            break
        depth, stages = (depth // 2, stages) if depth > least else (depth, stages - 1)
    return Tiles(block, depth, warps, stages, per_core)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: Device, tiles: Tiles, rows: int, row_tiles: int, width: int, weight_bytes: int, scaled: int,
    *layers: tuple[int, int, bool],
) -> tuple[int, int, dict[str, Any], dict[str, Any]]:  # fmt: skip
    """The first kernel's items and warps, and the sizes of both. A layer is its outputs, rank and bias."""
    block, depth, warps, stages, per_core = _fitted(device, tiles, rows, width, weight_bytes, scaled)
    outputs, ranks, biased = zip(*layers, strict=True)
    *lows, low = itertools.accumulate((ceil_div(rank, MIN_DOT) * MIN_DOT for rank in ranks), initial=0)
    *firsts, total = itertools.accumulate((ceil_div(size, block) * block for size in outputs), initial=low)
    count, steps = (total - low) // block * row_tiles, ceil_div(width, depth)
    most = MOST_SPLITS if device.tile_elements else min(steps // FEWEST_STEPS, MOST_SPLITS)
    wanted = max(min(device.cores * per_core // count, most), 1)
    splits = ceil_div(steps, ceil_div(steps, wanted))
    both = {"OUTPUTS": outputs, "TOTAL": total, "SPLITS": splits}
    first = {"WIDTH": width, "RANKS": tuple(filter(None, ranks)), "LOW": low, "IN_PTX": device.runs_ptx}
    first |= {"ROWS": rows, "BLOCK": block, "DEPTH": depth, "STAGES": stages}
    second = {"FIRSTS": tuple(firsts), "RANKS": ranks, "LOWS": tuple(lows), "BIASED": biased, "ROWS": MIN_DOT}
    second["BLOCK"] = FINISHING[0] if device.tile_elements is None else block
    return (count + low // MIN_DOT * row_tiles) * splits, warps, both | first, both | second


def linear_group(
    x: Tensor, layers: Sequence[Linear], activation: Activation | None = None
) -> tuple[Tensor, ...]:
    """Each layer's output, or that of `activation` on a gate and up. See `takes` first."""
    device, x, width = describe(x.device), x.contiguous(), x.shape[-1]
    n_rows, first = x.numel() // width, layers[0].weight
    scaled, coded, *_ = _format_of(first)
    table = FOUR_BIT if scaled else DENSE
    rows = next((size for size in table if n_rows <= size), max(table)) if device.buffer_bytes is None else 16
    shapes = [(w.outputs, 0 if lora is None else len(lora.a), bias is not None) for w, bias, lora in layers]
    weight_bytes = 1 if scaled else first.stored.element_size()
    items, warps, sizes, finished = _plan(
        device, table[rows], rows, ceil_div(n_rows, rows), width, weight_bytes, scaled, *shapes
    )
    parts = x.new_empty((sizes["SPLITS"], n_rows, sizes["TOTAL"]), dtype=torch.float32)
    launch(
        few_rows_matmul_kernel, min(items, device.max_dot_programs), warps, x, parts,
        tuple(tensor for weight, _, _ in layers for tensor in _tensors_of(weight)),
        getattr(first, "levels", None), tuple(lora.a for _, _, lora in layers if lora is not None) or None,
        n_rows, SCALED=scaled, CODED=coded, **sizes,
    )  # fmt: skip
    ys = tuple(x.new_empty((*x.shape[:-1], size)) for size, _, _ in shapes[: 1 if activation else None])
    items = ceil_div(n_rows, MIN_DOT) * sum(ceil_div(y.shape[-1], finished["BLOCK"]) for y in ys)
    how = activation or Activation()
    # A tuple cannot hold None, so `x` stands for what a layer lacks.
    launch(
        few_rows_sum_kernel, min(items, device.max_dot_programs), FINISHING[1], parts, ys,
        tuple(x if lora is None else lora.b for _, _, lora in layers),
        tuple(1.0 if lora is None else float(lora.scale) for _, _, lora in layers),
        tuple(x if bias is None else bias for _, bias, _ in layers),
        n_rows, items, how.limit, how.slope, how.shift,
        FUNCTION=activation and activation.settings(None)["FUNCTION"], **finished,
    )  # fmt: skip
    return ys
