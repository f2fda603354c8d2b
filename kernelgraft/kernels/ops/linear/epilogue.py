"""A matmul that applies ReLU², or its gradient, to each tile before it writes it. It is for Hopper."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...runtime.device import describe
from ...runtime.dot import dot
from ...runtime.jit import rounded
from ...runtime.launch import launch
from ...runtime.plan import ceil_div
from ...runtime.rows import row_count


@dataclass(frozen=True)
class MatmulTuning:
    rows: int = 128
    block: int = 256
    depth: int = 64
    warps: int = 8
    stages: int = 3
    # So many tiles of rows are walked together, and share the weight in the cache.
    band: int = 8
    # Below this many tiles for each core, cuBLAS's choice of tiles gains more than the epilogue does.
    fewest_tiles: float = 4


FORWARD = MatmulTuning()
BACKWARD = MatmulTuning()
# The copy engine takes only addresses and strides of such multiples.
ALIGNMENT = 16


@triton.jit
def _corner(
    tile: tl.tensor, row_tiles: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    first, within = tile // (BAND * blocks) * BAND, tile % (BAND * blocks)
    height = tl.minimum(row_tiles - first, BAND)
    return (first + within % height) * ROWS, within // height * BLOCK


@triton.jit(do_not_specialize=["n_rows"])
def relu_squared_matmul_kernel(
    out_ptr: tl.tensor, left: tl.tensor, weight: tl.tensor, squares: tl.tensor, out: tl.tensor,
    n_rows: tl.tensor,
    INNER: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    BAND: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Without `squares`, relu(left · weightᵀ)². With them, (left · weight) · 2 √squares."""
    row_tiles = tl.cdiv(n_rows, ROWS)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    # A counter of its own lets the compiler overlap one tile's end with the next one's loads.
    finished = tl.program_id(0) - tl.num_programs(0)
    tiles = row_tiles * blocks
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES, flatten=True):
        row, column = _corner(tile, row_tiles, blocks, ROWS, BLOCK, BAND)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in tl.range(0, INNER, DEPTH, num_stages=STAGES):
            right = weight.load([column, start]).T if squares is None else weight.load([start, column])
            total = dot(left.load([row, start]), right, total, 1)
        finished += tl.num_programs(0)
        row, column = _corner(finished, row_tiles, blocks, ROWS, BLOCK, BAND)
        # In halves, which need half the shared memory.
        halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, BLOCK // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            z, start_of_half = halves[half], column + half * (BLOCK // 2)
            if squares is None:
                result = tl.where(z <= 0, 0.0, z * z)
            else:
                root = tl.sqrt(squares.load([row, start_of_half]).to(tl.float32))
                result = tl.where(root <= 0, 0.0, 2.0 * z * root)
            out.store([row, start_of_half], rounded(result, out_ptr.dtype.element_ty))


def gains(tuning: MatmulTuning, x: Tensor, dtype: torch.dtype, width: int) -> bool:
    """For a product in `dtype`, of the rows of `x` and `width` columns."""
    device = describe(x.device)
    tiles = ceil_div(row_count(x), tuning.rows) * ceil_div(width, tuning.block)
    return device.own_matmuls and dtype == torch.bfloat16 and tiles > tuning.fewest_tiles * device.cores


def takes(tuning: MatmulTuning, left: Tensor, weight: Tensor, width: int) -> bool:
    places = left.data_ptr(), weight.data_ptr(), *(size * left.itemsize for size in weight.shape)
    aligned = weight.is_contiguous() and not any(place % ALIGNMENT for place in places)
    # A sum of one step is compiled differently, and needs more shared memory than there is.
    return aligned and left.shape[1] > tuning.depth and gains(tuning, left, left.dtype, width)


def _launch(tuning: MatmulTuning, left: Tensor, weight: Tensor, squares: Tensor | None, out: Tensor) -> None:
    rows, block, depth = tuning.rows, tuning.block, tuning.depth
    described = (
        TensorDescriptor.from_tensor(left, [rows, depth]),
        TensorDescriptor.from_tensor(weight, [block, depth] if squares is None else [depth, block]),
        None if squares is None else TensorDescriptor.from_tensor(squares, [rows, block // 2]),
        TensorDescriptor.from_tensor(out, [rows, block // 2]),
    )
    launch(
        relu_squared_matmul_kernel, describe(out.device).cores, tuning.warps, out, *described, len(out),
        INNER=left.shape[1], WIDTH=out.shape[1], ROWS=rows, BLOCK=block, DEPTH=depth,
        BAND=tuning.band, STAGES=tuning.stages,
    )  # fmt: skip


def output(x: Tensor, weight: Tensor, squares: Tensor) -> None:
    _launch(FORWARD, x, weight, None, squares)


def input_gradient(dy: Tensor, weight: Tensor, squares: Tensor) -> Tensor:
    """Through the layer that reads `squares`, and through the ReLU² that made them."""
    gradient = torch.empty_like(squares)
    _launch(BACKWARD, dy, weight, squares, gradient)
    return gradient
