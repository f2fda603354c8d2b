"""Packed attention's launch tables, and how they are fitted to a device."""

import functools
from typing import NamedTuple

from ...runtime.device import Device
from ...runtime.plan import MIN_DOT
from .schedule import LONGEST_TILE


class Tiles(NamedTuple):
    """A program holds `own` queries or keys, and walks the others a `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int


class Layout(NamedTuple):
    # The columns of a block of a head.
    block: int
    forward: Tiles
    dq: Tiles
    dkv: Tiles
    # Whether dk and dv take a launch each, since their accumulators do not fit the registers together.
    apart: bool = False


# By the largest head size that each serves. Measured on an H100, in 16 bits.
HOPPER = {
    32: Layout(32, Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    64: Layout(64, Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    96: Layout(32, Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
    128: Layout(128, Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3)),
    192: Layout(64, Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2)),
    256: Layout(256, Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3), Tiles(64, 64, 8, 2)),
    512: Layout(512, Tiles(64, 32, 8, 2), Tiles(64, 32, 8, 1), Tiles(64, 32, 8, 1), apart=True),
}
# For float32 and for other cards, before they are fitted. Chosen by the compiler's reports, and never timed.
OTHERS = {
    64: Layout(64, Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2)),
    96: Layout(32, Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    128: Layout(128, Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2)),
    256: Layout(256, Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2), Tiles(64, 16, 4, 2), apart=True),
    512: Layout(512, Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2), apart=True),
}


def _fitted(tiles: Tiles, device: Device, width: int, element_size: int, held: int) -> Tiles | None:
    """Shrink `tiles` until they fit: `held` tensors on their own side, and two of a step for each stage."""
    own, step, warps, stages = tiles
    if device.tile_elements is not None:
        side = max(min(device.tile_elements // LONGEST_TILE, LONGEST_TILE), MIN_DOT)
        return Tiles(side, side, warps, 1)
    room, value_bytes = device.shared_bytes, element_size
    if device.buffer_bytes is not None:
        # Accumulators and scores take most of the buffer.
        own, step, room, value_bytes = MIN_DOT, MIN_DOT, device.buffer_bytes // 3, 4
    elif element_size == 4 or not device.fast_dots:
        # An operand is then held as three bf16 terms, or as float32.
        own, step, stages, value_bytes = min(own, 32), min(step, 32), 1, 6 if device.fast_dots else 4
    if not device.pipelines_chains:
        stages = 1
    while (held * own + 2 * step * stages) * width * value_bytes > room:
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
def plan_attention(device: Device, size: int, element_size: int) -> Layout | None:
    """The launch settings for such heads, or None if even the smallest tiles do not fit the device."""
    tuned = device.own_matmuls and element_size == 2
    width, layout = next(row for row in (HOPPER if tuned else OTHERS).items() if size <= row[0])
    if tuned:
        return layout
    wanted = (layout.forward, 1), (layout.dq, 2), (layout.dkv, 2)
    forward, dq, dkv = (_fitted(tiles, device, width, element_size, held) for tiles, held in wanted)
    return layout._replace(forward=forward, dq=dq, dkv=dkv) if forward and dq and dkv else None
