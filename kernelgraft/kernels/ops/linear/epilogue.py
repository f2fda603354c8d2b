"""A matmul that applies ReLU² to each tile before it writes it. It is for Hopper.

The same for the gradient makes no step faster, so that matmul is PyTorch's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...runtime.device import describe
from ...runtime.dot import corner, dot
from ...runtime.jit import rounded
from ...runtime.launch import launch
from ...runtime.plan import Tiles, ceil_div
from ...runtime.rows import row_count

TUNING = Tiles(rows=128, block=256, depth=64, warps=8, stages=3)
# Below this many tiles for each core, cuBLAS's choice of tiles gains more than the epilogue does.
FEWEST_TILES = 4
# The copy engine takes only addresses and strides of such multiples.
ALIGNMENT = 16


@triton.jit(do_not_specialize=["n_rows"])
def relu_squared_matmul_kernel(
    out_ptr: tl.tensor, left: tl.tensor, weight: tl.tensor, out: tl.tensor, n_rows: tl.tensor,
    INNER: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    BAND: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """relu(left · weightᵀ)²."""
    row_tiles = tl.cdiv(n_rows, ROWS)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    # A counter of its own lets the compiler overlap one tile's end with the next one's loads.
    finished = tl.program_id(0) - tl.num_programs(0)
    tiles = row_tiles * blocks
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES, flatten=True):
        row, column = corner(tile, row_tiles, blocks, ROWS, BLOCK, BAND)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in tl.range(0, INNER, DEPTH, num_stages=STAGES):
            total = dot(left.load([row, start]), weight.load([column, start]).T, total, 1)
        finished += tl.num_programs(0)
        row, column = corner(finished, row_tiles, blocks, ROWS, BLOCK, BAND)
        # In halves, which need half the shared memory.
        halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, BLOCK // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            squares = tl.where(halves[half] <= 0, 0.0, halves[half] * halves[half])
            out.store([row, column + half * (BLOCK // 2)], rounded(squares, out_ptr.dtype.element_ty))


def gains(x: Tensor, dtype: torch.dtype, width: int) -> bool:
    """Whether it beats PyTorch for a matmul in `dtype`, of the rows of `x` and `width` columns."""
    device = describe(x.device)
    tiles = ceil_div(row_count(x), TUNING.rows) * ceil_div(width, TUNING.block)
    return device.own_matmuls and dtype == torch.bfloat16 and tiles > FEWEST_TILES * device.cores


def takes(x: Tensor, weight: Tensor) -> bool:
    places = x.data_ptr(), weight.data_ptr(), *(size * x.itemsize for size in weight.shape)
    aligned = weight.is_contiguous() and not any(place % ALIGNMENT for place in places)
    # A sum of one step is compiled differently, and needs more shared memory than there is.
    return aligned and x.shape[1] > TUNING.depth and gains(x, x.dtype, len(weight))


def output(x: Tensor, weight: Tensor, squares: Tensor) -> None:
    rows, block, depth = TUNING.rows, TUNING.block, TUNING.depth
    described = (
        TensorDescriptor.from_tensor(x, [rows, depth]),
        TensorDescriptor.from_tensor(weight, [block, depth]),
        TensorDescriptor.from_tensor(squares, [rows, block // 2]),
    )
    launch(
        relu_squared_matmul_kernel, describe(x.device).cores, TUNING.warps, squares, *described, len(x),
        INNER=x.shape[1], WIDTH=len(weight), ROWS=rows, BLOCK=block, DEPTH=depth,
        BAND=TUNING.band, STAGES=TUNING.stages,
    )  # fmt: skip
