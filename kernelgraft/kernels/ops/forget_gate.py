"""KDA's forget gate, which gives the log of each channel's decay in float32. It is internal.

z = x + bias
g = −rate · softplus(z)              or, with a lowest value,
g = lowest · sigmoid(rate · z)
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import describe, uses_kernels
from ..runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ..runtime.jit import load, locate_block, sigmoid, store, tile_rows
from ..runtime.launch import launch, opaque
from ..runtime.plan import Tuning, ceil_div, plan_tiles
from ..runtime.reduce import sum_partials
from ..runtime.rows import as_rows, check_shape, dense, empty_rows, row_count, upcast

OP = "forget_gate"
TUNING = Tuning(tile_elements=1024, per_thread=8, max_block=512, live_tiles=16)
# So many rows share one partial sum of the parameters' gradients.
RUN = 32


def reference(x: Tensor, bias: Tensor, rate: Tensor, lowest: float | None) -> Tensor:
    z = upcast(x) + bias
    return -rate * F.softplus(z) if lowest is None else lowest * (rate * z).sigmoid()


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    # The second term gives back what rounding took from the sum, which for a slow decay is all of it.
    summed = 1.0 + small
    return tl.maximum(z, 0.0) + (tl.log(summed) + (small - (summed - 1.0)) / summed)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def forget_gate_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, bias_ptr: tl.tensor, rate_ptr: tl.tensor, lowest: tl.tensor,
    n_rows: tl.tensor, n_tiles: tl.tensor, g_ptr: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, WIDTH, ROWS, BLOCK)
        rate = load(rate_ptr + columns, columns < WIDTH)
        z = load(x_ptr + rows * x_stride + columns, mask) + load(bias_ptr + columns, columns < WIDTH)
        g = -rate * _softplus(z) if lowest is None else lowest * sigmoid(rate * z)
        store(g_ptr + rows * WIDTH + columns, g, mask)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def forget_gate_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, bias_ptr: tl.tensor, rate_ptr: tl.tensor, lowest: tl.tensor,
    n_rows: tl.tensor, n_tiles: tl.tensor, dg_ptr: tl.tensor, dg_stride: tl.tensor, dx_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        run = tl.cast(tile // blocks, tl.int64)
        columns = (tile % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
        bias, rate = load(bias_ptr + columns, columns < WIDTH), load(rate_ptr + columns, columns < WIDTH)
        dbias, drate = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
        for step in range(STEPS):
            rows = tile_rows(run * STEPS + step, ROWS)[:, None]
            mask = (rows < n_rows) & (columns < WIDTH)
            z = load(x_ptr + rows * x_stride + columns, mask) + bias
            dg = load(dg_ptr + rows * dg_stride + columns, mask)
            if lowest is None:
                dz, along_rate = -dg * rate * sigmoid(z), -dg * _softplus(z)
            else:
                # The slope is even. On this side, 1 − sigmoid does not cancel.
                opened = sigmoid(-tl.abs(rate * z))
                dg *= lowest * opened * (1.0 - opened)
                dz, along_rate = dg * rate, dg * z
            dbias += dz
            drate += along_rate
            if dx_ptr is not None:
                store(dx_ptr + rows * WIDTH + columns, dz, mask)
        if partials_ptr is not None:
            own = partials_ptr + run * 2 * WIDTH + columns
            tl.store(own, tl.sum(dbias, 0, keep_dims=True), columns < WIDTH)
            tl.store(own + WIDTH, tl.sum(drate, 0, keep_dims=True), columns < WIDTH)


@opaque("g")
def forget_gate_forward(x: Tensor, bias: Tensor, rate: Tensor, g: Tensor, lowest: float | None) -> None:
    n_rows, width = row_count(x), x.shape[-1]
    plan = plan_tiles(describe(x.device), TUNING, width)
    tiles = plan.tiles(n_rows, width)
    launch(
        forget_gate_forward_kernel, plan.programs(tiles), plan.warps, *as_rows(x), dense(bias), dense(rate),
        lowest, n_rows, tiles, g, WIDTH=width, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip


@opaque("dx", "dbias", "drate")
def forget_gate_backward(
    x: Tensor,
    bias: Tensor,
    rate: Tensor,
    dg: Tensor,
    dx: Tensor | None,
    dbias: Tensor | None,
    drate: Tensor | None,
    lowest: float | None,
) -> None:
    """Fill the gradients that are given. `dbias` and `drate` come together, or not at all."""
    n_rows, width = row_count(x), x.shape[-1]
    plan = plan_tiles(describe(x.device), TUNING, width)
    steps = ceil_div(RUN, plan.rows)
    runs = ceil_div(n_rows, steps * plan.rows)
    tiles = runs * ceil_div(width, plan.block)
    partials = None if dbias is None else x.new_empty((runs, 2, width), dtype=torch.float32)
    launch(
        forget_gate_backward_kernel, plan.programs(tiles), plan.warps, *as_rows(x), dense(bias), dense(rate),
        lowest, n_rows, tiles, *as_rows(dg), dx, partials,
        STEPS=steps, WIDTH=width, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip
    if partials is not None and dbias is not None:
        sum_partials(partials, dbias, drate)


class ForgetGateFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("the forget gate", "linear_attention")

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, rate: Tensor, lowest: float | None) -> Tensor:
        g = empty_rows(x, torch.float32)
        forget_gate_forward(x, bias, rate, g, lowest)
        ctx.save_for_backward(x, bias, rate)
        ctx.lowest = lowest
        ctx.materialize_grads = False
        return g

    @staticmethod
    @checked_backward(OP)
    def backward(ctx: Any, dg: Tensor) -> Gradients:
        x, bias, rate = ctx.saved_tensors
        needs_dx, needs_dbias, needs_drate = ctx.needs_input_grad[:3]
        dx = empty_rows(x) if needs_dx else None
        dbias, drate = (empty_rows(bias), empty_rows(rate)) if needs_dbias or needs_drate else (None, None)
        forget_gate_backward(x, bias, rate, dg, dx, dbias, drate, ctx.lowest)
        return dx, dbias if needs_dbias else None, drate if needs_drate else None


def forget_gate(x: Tensor, bias: Tensor, rate: Tensor, lowest: float | None = None) -> Tensor:
    """The log of the decay. `bias` and `rate` have a value for each column of `x`."""
    check_shape(OP, "bias", bias, x.shape[-1:])
    check_shape(OP, "rate", rate, x.shape[-1:])
    run = ForgetGateFunction.apply if uses_kernels(OP, x, bias, rate) else reference
    return run(x, bias, rate, None if lowest is None else float(lowest))
