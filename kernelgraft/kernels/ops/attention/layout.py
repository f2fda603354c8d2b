"""Packed attention's launch tables, and how they are fitted to a device."""

import functools
import math
import operator
from typing import NamedTuple

import torch

from ...runtime.device import Device, describe
from ...runtime.plan import MIN_DOT
from .schedule import LONGEST_TILE

# A tile of queries takes several heads of a group, down to so many tokens: less of it then lies off the mask.
FEWEST_TOKENS = 32


class Tiles(NamedTuple):
    """A program holds `own` queries or keys, and walks the others a `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int


class Layout(NamedTuple):
    # The columns of a block of a head.
    block: int
    by_query: Tiles
    by_key: Tiles
    # The stages that the forward pass has beyond those of `by_query`, since it holds no dout.
    more_stages: int = 0
    # Whether dk and dv take a launch each, since their accumulators do not fit the registers together.
    apart: bool = False
    # The tokens in a tile of queries.
    tokens: int = 0


# By the largest head size that each serves. Measured on an H100, in 16 bits.
HOPPER = {
    32: Layout(32, Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    64: Layout(64, Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    96: Layout(32, Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 3)),
    128: Layout(128, Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 3), more_stages=1),
    192: Layout(64, Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), more_stages=1),
    256: Layout(256, Tiles(128, 32, 8, 3), Tiles(64, 64, 8, 2)),
    512: Layout(512, Tiles(64, 32, 8, 1), Tiles(64, 32, 8, 1), more_stages=1, apart=True),
}
# For float32 and for other cards, before they are fitted. Chosen by the compiler's reports, and never timed.
OTHERS = {
    64: Layout(64, Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2)),
    96: Layout(32, Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    128: Layout(128, Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2)),
    256: Layout(256, Tiles(64, 16, 4, 2), Tiles(64, 16, 4, 2), apart=True),
    512: Layout(512, Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2), apart=True),
}


def _fitted(tiles: Tiles, device: Device, width: int, element_size: int) -> Tiles | None:
    """Shrink `tiles` until they fit: two tensors on their own side, and two of a step for each stage."""
    own, step, warps, stages = tiles
    if device.tile_elements is not None:
        side = max(min(device.tile_elements // LONGEST_TILE, LONGEST_TILE), MIN_DOT)
        return Tiles(side, side, warps, 1)
    room, value_bytes, stages = device.shared_bytes, element_size, stages if device.pipelines_chains else 1
    if device.buffer_bytes is not None:
        # Accumulators and scores take most of the buffer.
        own, step, room, value_bytes = MIN_DOT, MIN_DOT, device.buffer_bytes // 3, 4
    elif element_size == 4 or not device.fast_dots:
        # An operand is then held as three bf16 terms, or as float32.
        own, step, stages, value_bytes = min(own, 32), min(step, 32), 1, 6 if device.fast_dots else 4
    while 2 * (own + step * stages) * width * value_bytes > room:
        if step > MIN_DOT:
            step //= 2
        elif stages > 1:
            stages -= 1
        elif own > MIN_DOT:
            own //= 2
        else:
            return None
    return Tiles(own, step, warps, stages)


@functools.cache
def _plan(device: Device, element_size: int, size: int, group: int) -> Layout | None:
    tuned = device.own_matmuls and element_size == 2
    width, layout = next(row for row in (HOPPER if tuned else OTHERS).items() if size <= row[0])
    by_query, by_key = (t if tuned else _fitted(t, device, width, element_size) for t in layout[1:3])
    if by_query is None or by_key is None:
        return None
    heads = math.gcd(max(by_query.own // FEWEST_TOKENS, 1), group)
    return layout._replace(by_query=by_query, by_key=by_key, tokens=by_query.own // heads)


def plan_attention(device: torch.device, dtype: torch.dtype, size: int, group: int = 1) -> Layout | None:
    """The launch settings for groups of such heads, or None if even the smallest tiles do not fit."""
    return _plan(describe(device), dtype.itemsize, size, group)


@torch.compiler.assume_constant_result
def _listed_tiles(device: torch.device, dtype: torch.dtype, size: int, group: int) -> tuple[int, ...]:
    layout = plan_attention(device, dtype, size, group)
    return () if layout is None else (layout.tokens, layout.by_query.step)


def listed_tiles(device: torch.device, dtype: torch.dtype, size: int, group: int = 1) -> tuple[int, ...]:
    """The tokens and the keys in the schedule's tiles, or nothing if the heads do not fit the device."""
    # With dynamic shapes, `index` makes the compiler specialise on them.
    return _listed_tiles(device, dtype, operator.index(size), operator.index(group))
