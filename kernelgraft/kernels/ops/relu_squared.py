"""ReLU²: y = max(x, 0)², and dx = 2 · dy · max(x, 0) = 2 · dy · √y.

The backward pass reads y, which the next matmul keeps anyway, so x can be freed. In float16 it reads x,
because the square of a small or large x leaves that format's range.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.amax import store_amax, update_amax
from ..runtime.device import uses_kernels
from ..runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ..runtime.jit import load, locate_block, store
from ..runtime.launch import opaque
from ..runtime.pointwise import launch_pointwise
from ..runtime.rows import empty_rows, upcast


def reference(x: Tensor) -> Tensor:
    positive = upcast(x).relu()
    return (positive * positive).to(x.dtype)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def relu_squared_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor,
    y_ptr: tl.tensor, y_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, amax_ptr: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        x = load(x_ptr + rows * x_stride + columns, mask)
        y = tl.where(x <= 0, 0.0, x * x)
        store(y_ptr + rows * y_stride + columns, y, mask)
        if amax_ptr is not None:
            amax = update_amax(amax, y, mask)
    if amax_ptr is not None:
        store_amax(amax_ptr, amax, y_ptr.dtype.element_ty)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def relu_squared_backward_kernel(
    saved_ptr: tl.tensor, saved_stride: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor,
    dx_ptr: tl.tensor, dx_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, amax_ptr: tl.tensor,
    SAVED_OUTPUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        x = load(saved_ptr + rows * saved_stride + columns, mask)
        dy = load(dy_ptr + rows * dy_stride + columns, mask)
        if SAVED_OUTPUT:
            x = tl.sqrt(x)
        dx = tl.where(x <= 0, 0.0, 2.0 * dy * x)
        store(dx_ptr + rows * dx_stride + columns, dx, mask)
        if amax_ptr is not None:
            amax = update_amax(amax, dx, mask)
    if amax_ptr is not None:
        store_amax(amax_ptr, amax, dx_ptr.dtype.element_ty)


@opaque("y", "amax")
def relu_squared_forward(x: Tensor, y: Tensor, amax: Tensor | None) -> None:
    launch_pointwise(relu_squared_forward_kernel, x, y, amax=(amax,))


@opaque("dx", "amax")
def relu_squared_backward(
    saved: Tensor, dy: Tensor, dx: Tensor, amax: Tensor | None, saved_output: bool
) -> None:
    launch_pointwise(relu_squared_backward_kernel, saved, dy, dx, amax=(amax,), SAVED_OUTPUT=saved_output)


class ReLUSquaredFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("ReLU²", "activation")

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = empty_rows(x)
        relu_squared_forward(x, y, None)
        ctx.saved_output = x.dtype != torch.float16
        ctx.save_for_backward(y if ctx.saved_output else x)
        ctx.materialize_grads = False
        return y

    @staticmethod
    @checked_backward("relu_squared")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (saved,) = ctx.saved_tensors
        dx = empty_rows(saved)
        relu_squared_backward(saved, dy, dx, None, ctx.saved_output)
        return (dx,)


def relu_squared(x: Tensor) -> Tensor:
    """max(x, 0)², in the dtype of `x`."""
    if not uses_kernels("relu_squared", x):
        return reference(x)
    if x.ndim == 0:
        return ReLUSquaredFunction.apply(x[None])[0]
    return ReLUSquaredFunction.apply(x)


class ReLUSquared(nn.Module):
    """`relu_squared` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return relu_squared(x)
