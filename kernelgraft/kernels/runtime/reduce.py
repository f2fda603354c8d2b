"""The second half of a parameter's gradient: add up the programs' partial sums, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from .device import describe
from .jit import load, store
from .launch import launch
from .plan import Tuning, ceil_div, plan_tiles

TUNING = Tuning(tile_elements=2048, per_thread=8, max_block=16)
# There is a partial sum per program, so taller tiles would be mostly masked.
MAX_ROWS = 128


@triton.jit(do_not_specialize=["n_parts"])
def sum_partials_kernel(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    n_parts: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    outputs: tl.constexpr = 1 if second is None else 2
    for tile in range(tl.program_id(0), outputs * blocks, tl.num_programs(0)):
        output = tile // blocks
        columns = tile % blocks * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, n_parts, ROWS):
            parts = (start + tl.arange(0, ROWS))[:, None]
            pointers = partials + (parts.to(tl.int64) * outputs + output) * WIDTH + columns[None, :]
            total += load(pointers, (parts < n_parts) & (columns < WIDTH)[None, :])
        summed = tl.sum(total, 0)
        if output == 0:
            store(first + columns, summed, columns < WIDTH)
        elif second is not None:
            store(second + columns, summed, columns < WIDTH)


def sum_partials(partials: Tensor, first: Tensor, second: Tensor | None = None) -> None:
    """Sum `partials`, of shape [parts, outputs, width], into one or two contiguous outputs."""
    parts, outputs, width = partials.shape
    plan = plan_tiles(describe(partials.device), TUNING, width)
    rows = min(plan.rows, MAX_ROWS)
    programs = plan.programs(outputs * ceil_div(width, plan.block))
    launch(
        sum_partials_kernel, programs, plan.warps, partials, first, second, parts,
        WIDTH=width, ROWS=rows, BLOCK=plan.block,
    )  # fmt: skip
