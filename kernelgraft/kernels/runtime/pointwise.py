"""The launch that all elementwise kernels share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .device import describe
from .launch import launch
from .plan import Tuning, plan_tiles
from .rows import with_row_strides

TUNING = Tuning(tile_elements=1024, per_thread=16, max_block=1024)


def launch_pointwise(
    kernel: Any, *tensors: Tensor | None, amax: Sequence[Tensor | None] = (), **named: Any
) -> None:
    """Run `kernel(pointer, row_stride, ..., n_rows, width, n_tiles, *amax)` over tensors of one shape.

    Outputs must be describable by one row stride, or the kernel would write to a copy.
    """
    like = tensors[0]
    assert like is not None
    count = like.numel()
    if count == 0:
        return
    width = like.shape[-1]
    n_rows, plan = count // width, plan_tiles(describe(like.device), TUNING, width)
    tiles = plan.tiles(n_rows, width)
    programs = min(tiles, plan.max_programs) if not amax or amax[0] is None else amax[0].shape[-1]
    launch(
        kernel, programs, plan.warps, *with_row_strides(*tensors), n_rows, width, tiles, *amax,
        ROWS=plan.rows, BLOCK=plan.block, **named,
    )  # fmt: skip
