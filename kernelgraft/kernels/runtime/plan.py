"""Launch plans. A program takes a tile of rows and loops over tiles, so any grid size is correct.

A plan depends on the device and the row width alone, never on the row count: a new token count changes the
grid and compiles nothing.
"""

import functools
from dataclasses import dataclass

from .device import Device

# A tile's last axis takes at least 32 bytes of a buffer.
BUFFERED_LINE = 8


@dataclass(frozen=True, eq=False)
class Tuning:
    """A kernel's preferences, measured on Hopper. `plan_tiles` fits them to a device and a width."""

    tile_elements: int
    per_thread: int
    # The widest block. None asks for whole rows, as far as the device can hold them.
    max_block: int | None = None
    # None starts one program per tile; a number makes the grid persistent.
    warps_per_core: int | None = None
    stages: int = 1
    # The kernel's values that are alive at once, in float32 tiles. It sizes the tiles for a device's buffer.
    live_tiles: int = 12


@dataclass(frozen=True)
class Plan:
    rows: int
    block: int
    warps: int
    stages: int
    max_programs: int

    def programs(self, tiles: int) -> int:
        return min(tiles, self.max_programs)

    def programs_for_rows(self, rows: int) -> int:
        return min(-(-rows // self.rows), self.max_programs)

    def tiles(self, rows: int, width: int) -> int:
        return -(-rows // self.rows) * -(-width // self.block)

    def row_tiles(self, rows: int) -> int:
        return -(-rows // self.rows)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def buffered_elements(buffer_bytes: int, live_tiles: int) -> int:
    """The largest tile, a power of two, of which so many fit the buffer in float32."""
    return power_of_two(buffer_bytes // (4 * live_tiles) + 1) // 2


@functools.lru_cache(maxsize=4096)
def plan_tiles(
    device: Device, tuning: Tuning, width: int, loaded_bytes: int = 0, layers: int = 1, max_rows: int = 2**20
) -> Plan:
    """Tile rows of `width` elements. A pipelined loop stages `loaded_bytes` per element in shared memory.

    A tile with further dimensions has `layers` values for each of its rows and columns, and so fewer rows.
    """
    elements = device.tile_elements or tuning.tile_elements
    widest = device.tile_elements or tuning.max_block or device.max_block
    stages, padded = tuning.stages, 1
    if device.buffer_bytes is not None:
        # The compiler does the pipelining there, and pads a tile's last axis.
        elements = buffered_elements(device.buffer_bytes, tuning.live_tiles)
        widest, stages, padded = max(elements // layers, 1), 1, BUFFERED_LINE
    block = min(power_of_two(width), widest, device.max_block)
    rows = min(max(elements // (max(block, padded) * layers), 1), max_rows)

    warps = min(rows * block * layers, max(elements, block)) // (tuning.per_thread * device.warp_size)
    warps = max(1, min(warps, device.max_threads // device.warp_size))
    per_core = max(1, (tuning.warps_per_core or 0) // warps)
    max_programs = device.max_programs
    if tuning.warps_per_core is not None:
        max_programs = min(max_programs, device.cores * per_core)

    # A tenth of the shared memory is left for reductions and layout changes.
    buffers = device.shared_bytes * 9 // 10 // max(per_core * rows * block * loaded_bytes, 1)
    return Plan(rows, block, warps, min(stages, buffers + 1), max_programs)


# The smallest side of a matmul.
MIN_DOT = 16


@dataclass(frozen=True, eq=False)
class DotTuning:
    """The preferences of a kernel whose tiles feed matmuls."""

    block: int
    warps: int
    stages: int
    # For `plan_dot_tiles`. A kernel with a layout of its own takes its rows from there.
    rows: int = MIN_DOT
    programs_per_core: int = 1
    # As in `Tuning`, where a tile is `MIN_DOT` rows of a block.
    live_tiles: int = 12


@functools.lru_cache(maxsize=4096)
def plan_dot_tiles(
    device: Device,
    tuning: DotTuning,
    width: int,
    loaded_bytes: int,
    column_bytes: int = 0,
    row_bytes: int = 0,
) -> Plan:
    """As `plan_tiles`. A stage also holds so many bytes for each column of the block, and for each row."""
    rows, widest, stages = tuning.rows, tuning.block, tuning.stages
    if device.tile_elements is not None:
        widest = device.tile_elements // 64
    elif device.buffer_bytes is not None:
        rows, stages = MIN_DOT, 1
        depth = power_of_two(max(MIN_DOT, column_bytes // 4, row_bytes // 2))
        widest = buffered_elements(device.buffer_bytes, tuning.live_tiles) // depth
    block = max(min(power_of_two(width), widest, device.max_block), MIN_DOT)
    if device.tile_elements is not None:
        rows = max(min(device.tile_elements // block, 128), MIN_DOT)
    else:
        # A quarter of the shared memory is left for operands and layout changes.
        room = device.shared_bytes * 3 // 4
        while stages * (block * (rows * loaded_bytes + column_bytes) + rows * row_bytes) > room:
            if stages > 2 or (stages == 2 and rows == MIN_DOT):
                stages -= 1
            elif rows > MIN_DOT:
                rows //= 2
            else:
                break
    warps = min(tuning.warps, device.max_threads // device.warp_size)
    return Plan(rows, block, warps, stages, device.max_dot_programs)


@dataclass(frozen=True)
class Tiles:
    """A program makes `rows` x `block` of a matmul, and takes `depth` terms of its sums at a time."""

    rows: int
    block: int
    depth: int
    warps: int
    stages: int
    # So many tiles of rows are walked together, and share the other operand in the cache.
    band: int = 8
    # None starts one program per tile. A number makes the grid persistent.
    programs_per_core: int | None = None
