"""The convolution's Triton kernels and launchers.

The batch's tokens are one list, cut into runs. A row of a tile walks along one run and keeps the last few
tokens in registers, so each is read once. A token's age is the number of its document's tokens before it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, store, tile_rows, zero_tiles
from ...runtime.launch import launch, opaque
from ...runtime.plan import Tuning, ceil_div, plan_tiles
from ...runtime.rows import as_rows, dense
from ..nonlinearities import silu


@dataclass(frozen=True, eq=False)
class RunTuning(Tuning):
    run: int = 64
    unroll: int = 1


FORWARD = RunTuning(tile_elements=256, per_thread=8, max_block=256, stages=6, run=64, unroll=4, live_tiles=24)
BACKWARD = RunTuning(
    tile_elements=128, per_thread=4, max_block=128, stages=4, run=128, unroll=4, live_tiles=48
)
# Where the device sets the tile's size, it pays for each step of a loop.
SHORT_RUN = 2


@triton.jit
def _load_filters(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The weights from the newest token's to the oldest's, and the bias."""
    taps: tl.tuple = ()
    for j in tl.static_range(TAPS):
        taps += (load(weight_ptr + (TAPS - 1 - j) * WIDTH + columns, columns < WIDTH),)
    if bias_ptr is None:
        return taps, tl.zeros(columns.shape, tl.float32)
    else:
        return taps, load(bias_ptr + columns, columns < WIDTH)


@triton.jit
def _advance(
    window: tl.tuple, age: tl.tensor, place: tl.tensor, x: tl.tensor,
    starts_ptr: tl.tensor, rows: tl.tensor, exists: tl.tensor, n_tokens: tl.tensor,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:  # fmt: skip
    """Take in the token `x`, whose `place` in its sequence follows the one given."""
    place = tl.where(place + 1 >= n_tokens, 0, place + 1)
    continues = place != 0
    if starts_ptr is not None:
        continues &= tl.load(starts_ptr + rows, mask=exists, other=0) == 0
    moved: tl.tuple = (x,)
    for j in tl.static_range(len(window) - 1):
        moved += (tl.where(continues, window[j], 0.0),)
    return moved, tl.where(continues, age + 1, 0), place


@triton.jit
def _filtered(window: tl.tuple, taps: tl.tuple, bias: tl.tensor) -> tl.tensor:
    total = bias + taps[0] * window[0]
    for j in tl.static_range(1, len(window)):
        total += taps[j] * window[j]
    return total


@triton.jit
def _locate_runs(
    tile: tl.tensor, n_rows: tl.tensor, n_tokens: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each run's first token, the columns, the steps whose tokens exist, and the place before the first step.

    Steps count from a run's first token, so that the loop's arithmetic fits 32 bits.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = tile_rows(tile // blocks, ROWS)[:, None] * RUN
    columns = (tile % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    begin, end = (-tl.minimum(first, TAPS)).to(tl.int32), tl.minimum(n_rows - first, RUN + TAPS).to(tl.int32)
    place = ((first + tl.cast(n_tokens - 1, tl.int64) * TAPS) % n_tokens).to(tl.int32)
    return first, columns, begin, end, place


@triton.jit(do_not_specialize=["n_rows", "n_tokens", "n_tiles"])
def conv_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, starts_ptr: tl.tensor,
    n_rows: tl.tensor, n_tokens: tl.tensor, n_tiles: tl.tensor, y_ptr: tl.tensor,
    SILU: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        first, columns, begin, end, place = _locate_runs(
            tile, n_rows, n_tokens, WIDTH, TAPS, RUN, ROWS, BLOCK
        )
        taps, bias = _load_filters(weight_ptr, bias_ptr, columns, WIDTH, TAPS)
        window, age = zero_tiles(TAPS, ROWS, BLOCK), tl.zeros((ROWS, 1), tl.int32)
        x_run, y_run = x_ptr + first * x_stride + columns, y_ptr + first * WIDTH + columns
        for step in tl.range(1 - TAPS, RUN, num_stages=STAGES, loop_unroll_factor=UNROLL):
            exists = (step >= begin) & (step < end)
            mask = exists & (columns < WIDTH)
            x = load(x_run + tl.cast(step, tl.int64) * x_stride, mask)
            window, age, place = _advance(window, age, place, x, starts_ptr, first + step, exists, n_tokens)
            y = _filtered(window, taps, bias)
            store(y_run + step * WIDTH, silu(y)[0] if SILU else y, mask & (step >= 0))


@triton.jit(do_not_specialize=["n_rows", "n_tokens", "n_tiles"])
def conv_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, starts_ptr: tl.tensor,
    n_rows: tl.tensor, n_tokens: tl.tensor, n_tiles: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor, dx_ptr: tl.tensor, partials_ptr: tl.tensor, SUMS: tl.constexpr,
    SILU: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        first, columns, begin, end, place = _locate_runs(
            tile, n_rows, n_tokens, WIDTH, TAPS, RUN, ROWS, BLOCK
        )
        taps, bias = _load_filters(weight_ptr, bias_ptr, columns, WIDTH, TAPS)
        window, age = zero_tiles(TAPS, ROWS, BLOCK), tl.zeros((ROWS, 1), tl.int32)
        # The window's gradients so far, and the sums for each tap and then for the bias.
        pending, sums = zero_tiles(TAPS, ROWS, BLOCK), zero_tiles(SUMS, ROWS, BLOCK)
        x_run, dy_run = x_ptr + first * x_stride + columns, dy_ptr + first * dy_stride + columns
        # A token's gradient is complete once it leaves the window, so the walk goes on past the run's end.
        for step in tl.range(1 - TAPS, RUN + TAPS - 1, num_stages=STAGES, loop_unroll_factor=UNROLL):
            exists = (step >= begin) & (step < end)
            mask = exists & (columns < WIDTH)
            x = load(x_run + tl.cast(step, tl.int64) * x_stride, mask)
            gradient = load(dy_run + tl.cast(step, tl.int64) * dy_stride, mask & (step >= 0))
            window, age, place = _advance(window, age, place, x, starts_ptr, first + step, exists, n_tokens)
            if SILU:
                gradient *= silu(_filtered(window, taps, bias))[1]
            if SUMS > 0:
                own = tl.where(step < RUN, gradient, 0.0)
                added: tl.tuple = ()
                for j in tl.static_range(TAPS):
                    added += (sums[j] + own * window[j],)
                if SUMS > TAPS:
                    added += (sums[TAPS] + own,)
                sums = added
            if dx_ptr is not None:
                moved: tl.tuple = (taps[0] * gradient,)
                for j in tl.static_range(1, TAPS):
                    moved += (tl.where(age >= j, pending[j - 1] + taps[j] * gradient, pending[j - 1]),)
                pending = moved
                done = step - (TAPS - 1)
                target = dx_ptr + first * WIDTH + columns + done * WIDTH
                store(target, pending[TAPS - 1], (done < end) & (columns < WIDTH) & (step >= TAPS - 1))
        for j in tl.static_range(SUMS):
            part = tl.cast(tile // ((WIDTH + BLOCK - 1) // BLOCK), tl.int64)
            place_of_sum = partials_ptr + (part * SUMS + (TAPS - 1 - j if j < TAPS else j)) * WIDTH + columns
            tl.store(place_of_sum, tl.sum(sums[j], 0, keep_dims=True), columns < WIDTH)


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    starts: Tensor | None


class _Walk:
    """A kernel's plan for one call."""

    def __init__(self, tuning: RunTuning, inputs: Inputs) -> None:
        device, (batch, n_tokens, width) = describe(inputs.x.device), inputs.x.shape
        self.tuning, self.inputs = tuning, inputs
        self.plan = plan_tiles(device, tuning, width, 2 * inputs.x.element_size())
        self.run = SHORT_RUN if device.tile_elements else tuning.run
        self.parts = self.plan.row_tiles(ceil_div(batch * n_tokens, self.run))

    def launch(self, kernel: Any, *arguments: Any, **named: Any) -> None:
        """Launch `kernel`, whose own `arguments` follow those that both kernels take."""
        (x, weight, bias, starts), plan = self.inputs, self.plan
        batch, n_tokens, width = x.shape
        tiles = self.parts * ceil_div(width, plan.block)
        # Only loads of four bytes or more are fetched ahead.
        flags = None if starts is None else starts.to(torch.int32).contiguous()
        # A strided load of the weights would set the whole loop's register layout.
        filters = weight.T.contiguous()
        launch(
            kernel, plan.programs(tiles), plan.warps, *as_rows(x), filters, dense(bias), flags,
            batch * n_tokens, n_tokens, tiles, *arguments, WIDTH=width, TAPS=len(filters), RUN=self.run,
            ROWS=plan.rows, BLOCK=plan.block, STAGES=plan.stages, UNROLL=self.tuning.unroll, **named,
        )  # fmt: skip


@opaque("y")
def conv_forward(inputs: Inputs, y: Tensor, use_silu: bool) -> None:
    _Walk(FORWARD, inputs).launch(conv_forward_kernel, y, SILU=use_silu)


@opaque("dx", "sums")
def conv_backward(inputs: Inputs, dy: Tensor, dx: Tensor | None, sums: Tensor | None, use_silu: bool) -> None:
    """Fill `dx`, and the float32 `sums`: a row for each tap's gradient, and perhaps one for the bias's."""
    walk, count = _Walk(BACKWARD, inputs), 0 if sums is None else len(sums)
    partials = None if sums is None else sums.new_empty((walk.parts, *sums.shape))
    walk.launch(conv_backward_kernel, *as_rows(dy), dx, partials, SUMS=count, SILU=use_silu)
    if partials is not None:
        torch.sum(partials, 0, out=sums)
