"""The tiles of the grouped matmuls, and where PyTorch's runs in their place."""

import functools
from dataclasses import dataclass, replace

import torch

from ...runtime.device import Device, describe
from ...runtime.plan import MIN_DOT, Tiles, ceil_div, power_of_two
from ...runtime.torch_private import in_autograd_function
from ..linear.four_bit import FourBit

MATMUL = Tiles(rows=128, block=256, depth=64, warps=8, stages=4, programs_per_core=1)
GRADIENT = Tiles(rows=128, block=256, depth=64, warps=8, stages=3, programs_per_core=1)
# For a result that is no wider than their block, as an adapter's is. These only move memory.
NARROW_MATMUL = Tiles(rows=64, block=64, depth=128, warps=4, stages=4)
NARROW_GRADIENT = Tiles(rows=128, block=64, depth=32, warps=4, stages=4)
# A call without gradients on at most so many tokens is taken for a step of decoding.
DECODING_TOKENS = 256
# Its tiles, by the most rows that an expert has on average, in rising order. Reading the chosen experts'
# weights takes all the time, so the tiles are small enough for one token to occupy every core.
DECODING = {
    4: Tiles(rows=16, block=128, depth=128, warps=4, stages=4),
    16: Tiles(rows=32, block=128, depth=128, warps=4, stages=3),
    64: Tiles(rows=64, block=128, depth=64, warps=4, stages=4),
}
# The same for 4-bit weights, which are dequantised in registers. A tile must hold whole blocks of a scale.
DECODING_4_BIT = {
    4: Tiles(rows=16, block=32, depth=256, warps=4, stages=3),
    16: Tiles(rows=32, block=64, depth=128, warps=4, stages=3),
    64: Tiles(rows=64, block=64, depth=128, warps=4, stages=3),
}
WIDEST_SCALED = 128
# Its operands are split into 16-bit terms, which take registers.
FLOAT32 = Tiles(rows=64, block=64, depth=32, warps=4, stages=3)
# They fit an NPU's buffer in float32.
BUFFERED = Tiles(rows=32, block=64, depth=32, warps=4, stages=1)
# The most elements of a 4-bit weight that are dequantised at once, unless one expert has more.
GROUP_ELEMENTS = 2**27
# The shared memory in which a gather's indices are staged.
INDEX_BYTES = 2048


@dataclass(frozen=True)
class Preference:
    """Which matmuls are PyTorch's, where its grouped matmul is one kernel. It takes no bias or adapter."""

    # Those that read the tokens, which must first be copied to their rows.
    from_tokens: bool = False
    from_rows: bool = False
    weight_gradient: bool = True
    # With a narrower matrix, that copy and the further launches outweigh the matmul.
    narrowest: int = 256


BY_PYTORCH = Preference()


@torch.compiler.assume_constant_result
def prefers_pytorch(where: torch.device, which: str) -> bool:
    """Whether PyTorch runs the matmul `which`, a flag of `Preference`. It always does where ours lag."""
    device = describe(where)
    return device.grouped_bf16 and (getattr(BY_PYTORCH, which) or not device.own_matmuls)


def is_decoding(tokens: int) -> bool:
    """Whether a call takes the launches for few tokens. Under `torch.compile` that would guard on a size."""
    # Reentrant checkpointing runs its first pass in an autograd function, and must round as its second does.
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or in_autograd_function():
        return False
    return tokens <= DECODING_TOKENS


def matmul_tiles(device: Device, itemsize: int, width: int, inner: int, few_rows: float | None) -> Tiles:
    """`few_rows` is the mean of the experts' rows while decoding, and otherwise None."""
    tuning = NARROW_MATMUL if width <= NARROW_MATMUL.block else MATMUL
    if few_rows is not None:
        tuning = next((tiles for most, tiles in DECODING.items() if few_rows <= most), tuning)
    return _fitted(device, FLOAT32 if itemsize == 4 else tuning, itemsize, None, width, inner)


def four_bit_tiles(device: Device, itemsize: int, weight: FourBit, few_rows: float) -> Tiles:
    *_, largest = DECODING_4_BIT.values()
    tuning = next((tiles for most, tiles in DECODING_4_BIT.items() if few_rows <= most), largest)
    tiles = _fitted(device, FLOAT32 if itemsize == 4 else tuning, itemsize, None, *weight.shape[1:])
    if device.buffer_bytes is not None:
        tiles = replace(tiles, rows=MIN_DOT, block=MIN_DOT, depth=MIN_DOT)
    if not weight.transposed:
        return replace(tiles, depth=max(tiles.depth, weight.block))
    # As many elements, since they take registers.
    block = max(tiles.block, weight.block)
    return replace(tiles, block=block, depth=max(tiles.depth * tiles.block // block, MIN_DOT))


def gradient_tiles(device: Device, itemsize: int, height: int, width: int) -> Tiles:
    tuning = NARROW_GRADIENT if width <= NARROW_GRADIENT.block else GRADIENT
    return _fitted(device, FLOAT32 if itemsize == 4 else tuning, itemsize, height, width, None)


@functools.lru_cache(maxsize=1024)
def _fitted(
    device: Device, tiles: Tiles, itemsize: int, height: int | None, width: int, inner: int | None
) -> Tiles:
    """Shrink `tiles` to the device and the sizes. None stands for an expert's rows, which are unknown."""
    if device.tile_elements is not None:
        side = device.tile_elements // 64
        tiles = replace(
            tiles, rows=side if height else side // 4, block=side, depth=side if inner else side // 4
        )
    elif device.buffer_bytes is not None:
        tiles = BUFFERED
    rows, block, depth = (
        max(side if size is None else min(side, power_of_two(size)), MIN_DOT)
        for side, size in ((tiles.rows, height), (tiles.block, width), (tiles.depth, inner))
    )
    stages = tiles.stages
    on_chip = device.tile_elements is None and device.buffer_bytes is None
    while on_chip and stages * depth * (rows + block) * itemsize > device.shared_bytes - INDEX_BYTES:
        if stages > 3:
            stages -= 1
        elif block > rows:
            block //= 2
        else:
            depth //= 2
    # A smaller tile has no work for more than four warps.
    warps = min(tiles.warps, max(rows * block // 2048, 4), device.max_threads // device.warp_size)
    return replace(tiles, rows=rows, block=block, depth=depth, warps=warps, stages=stages)


def groups_of(shape: torch.Size) -> list[range]:
    """The fewest groups of experts that may each be dequantised at once, of nearly one size."""
    experts, most = shape[0], max(GROUP_ELEMENTS // shape[1:].numel(), 1)
    size = ceil_div(experts, ceil_div(experts, most))
    return [range(first, min(first + size, experts)) for first in range(0, experts, size)]


def programs_for(device: Device, tiles: Tiles, items: int) -> int:
    resident = items if tiles.programs_per_core is None else device.cores * tiles.programs_per_core
    return min(items, resident, device.max_dot_programs)
