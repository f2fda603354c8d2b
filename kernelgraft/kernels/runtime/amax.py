"""A tensor's amax, its largest magnitude, taken by the kernel that makes it. A cast to fp8 scales by it.

An amax is kept as one partial maximum for each program, so nothing is zeroed and nothing is atomic. Each is
the bits of a float32, which sort as the magnitudes do, with NaN above infinity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .device import describe
from .jit import load, rounded, tile_rows
from .launch import launch
from .plan import Tuning, ceil_div, plan_tiles
from .torch_private import version_of

PROGRAMS_PER_CORE = 16
TUNING = Tuning(tile_elements=4096, per_thread=32, max_block=4096, live_tiles=4)

_noted = WeakTensorKeyDictionary()


def empty_amax(like: Tensor, *leading: int) -> Tensor:
    """Allocate an amax. The kernel that fills it must be launched with a program for each partial."""
    device = describe(like.device)
    programs = min(device.cores * PROGRAMS_PER_CORE, device.max_programs)
    return like.new_empty((*leading, programs), dtype=torch.int32)


@triton.jit
def update_amax(amax: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.maximum(amax, tl.where(mask, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))


@triton.jit
def store_amax(amax_ptr: tl.tensor, amax: tl.tensor, dtype: tl.constexpr) -> None:
    """Store this program's partial, as it is once the values are rounded to `dtype`."""
    largest = rounded(tl.max(amax).to(tl.float32, bitcast=True), dtype).to(tl.float32)
    tl.store(amax_ptr + tl.program_id(0), largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["n_rows"])
def amax_kernel(
    x_ptr: tl.tensor, amax_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * BLOCKS, tl.num_programs(0)):
        rows = tile_rows(tile // BLOCKS, ROWS)[:, None]
        columns = tile % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (rows < n_rows) & (columns < WIDTH)
        amax = update_amax(amax, load(x_ptr + rows * WIDTH + columns, mask), mask)
    store_amax(amax_ptr, amax, tl.float32)


def measure_amax(x: Tensor) -> Tensor:
    """Take the amax of a contiguous matrix in a pass of its own."""
    (n_rows, width), amax = x.shape, empty_amax(x)
    plan = plan_tiles(describe(x.device), TUNING, width)
    sizes = {"WIDTH": width, "BLOCKS": ceil_div(width, plan.block), "ROWS": plan.rows, "BLOCK": plan.block}
    launch(amax_kernel, len(amax), plan.warps, x, amax, n_rows, **sizes)
    return amax


def note_amax(x: Tensor, amax: Tensor | None) -> None:
    """Keep `amax` for `noted_amax`, unless `x` is an inference tensor, which hides in-place changes."""
    if amax is not None and not x.is_inference():
        _noted[x] = amax, version_of(x)


def noted_amax(x: Tensor) -> Tensor | None:
    amax, version = _noted.get(x, (None, None))
    return amax if amax is not None and version == version_of(x) else None
