"""A tensor's largest magnitude, taken by the kernel that makes it. A cast to fp8 needs it for its scale.

Each program writes its own, so nothing is zeroed and nothing is atomic. They are kept as the bits of a
float32, which sort as the magnitudes do, with NaN above infinity.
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


def empty_peaks(like: Tensor, *leading: int) -> Tensor:
    """The kernel that fills them must be launched with a program for each."""
    device = describe(like.device)
    programs = min(device.cores * PROGRAMS_PER_CORE, device.max_programs)
    return like.new_empty((*leading, programs), dtype=torch.int32)


@triton.jit
def raised(peak: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, tl.where(mask, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))


@triton.jit
def store_peak(peaks_ptr: tl.tensor, peak: tl.tensor, dtype: tl.constexpr) -> None:
    """As it is once the values are stored in `dtype`."""
    largest = rounded(tl.max(peak).to(tl.float32, bitcast=True), dtype).to(tl.float32)
    tl.store(peaks_ptr + tl.program_id(0), largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["n_rows"])
def peaks_kernel(
    x_ptr: tl.tensor, peaks_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    peak = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * BLOCKS, tl.num_programs(0)):
        rows = tile_rows(tile // BLOCKS, ROWS)[:, None]
        columns = tile % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (rows < n_rows) & (columns < WIDTH)
        peak = raised(peak, load(x_ptr + rows * WIDTH + columns, mask), mask)
    store_peak(peaks_ptr, peak, tl.float32)


def measure_peaks(x: Tensor) -> Tensor:
    """In a pass of its own, for a contiguous matrix that no kernel of ours has made."""
    (n_rows, width), peaks = x.shape, empty_peaks(x)
    plan = plan_tiles(describe(x.device), TUNING, width)
    sizes = {"WIDTH": width, "BLOCKS": ceil_div(width, plan.block), "ROWS": plan.rows, "BLOCK": plan.block}
    launch(peaks_kernel, len(peaks), plan.warps, x, peaks, n_rows, **sizes)
    return peaks


def note_peaks(x: Tensor, peaks: Tensor | None) -> None:
    """For a reader in another module. Nothing tells whether an inference tensor has changed in place."""
    if peaks is not None and not x.is_inference():
        _noted[x] = peaks, version_of(x)


def noted_peaks(x: Tensor) -> Tensor | None:
    peaks, version = _noted.get(x, (None, None))
    return peaks if peaks is not None and version == version_of(x) else None
