"""Permute and unpermute: the kernels that copy tokens to their rows, and add rows up for their tokens."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, locate_block, store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import Tuning, plan_tiles, power_of_two
from ...runtime.rows import as_rows, dense

SPREAD = Tuning(tile_elements=512, per_thread=16, max_block=512)
COLLECT = Tuning(tile_elements=1024, per_thread=8, max_block=1024)


@triton.jit(do_not_specialize=["n_tokens"])
def experts_spread_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, slots_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    rows_ptr: tl.tensor, rows_stride: tl.tensor, dweights_ptr: tl.tensor, n_tokens: tl.tensor,
    PADDED: tl.constexpr, WIDTH: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    choices = tl.arange(0, PADDED)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(n_tokens, ROWS), tl.num_programs(0)):
        tokens = tile_rows(tile, ROWS)[:, None]
        in_range = tokens < n_tokens
        dweights = tl.zeros((ROWS, PADDED), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = in_range & (columns < WIDTH)
            x = load(x_ptr + tokens * x_stride + columns, mask)
            for k in tl.static_range(CHOICES):
                slot = tl.load(slots_ptr + tokens * CHOICES + k, mask=in_range, other=-1).to(tl.int64)
                if dweights_ptr is not None:
                    row = load(rows_ptr + slot * rows_stride + columns, mask & (slot >= 0))
                    dweights += tl.where(choices == k, tl.sum(x * row, 1, keep_dims=True), 0.0)
                if out_ptr is not None:
                    out = x if weights_ptr is None else x * load(weights_ptr + tokens * CHOICES + k, in_range)
                    place = tl.where(slot < 0, -1 - slot, slot)
                    store(out_ptr + place * WIDTH + columns, tl.where(slot < 0, 0.0, out), mask)
        if dweights_ptr is not None:
            store(dweights_ptr + tokens * CHOICES + choices, dweights, in_range & (choices < CHOICES))


@triton.jit(do_not_specialize=["n_tokens", "n_tiles"])
def experts_collect_kernel(
    rows_ptr: tl.tensor, rows_stride: tl.tensor, slots_ptr: tl.tensor, weights_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tokens: tl.tensor, n_tiles: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        tokens, columns, mask = locate_block(tile, n_tokens, WIDTH, ROWS, BLOCK)
        y = tl.zeros((ROWS, BLOCK), tl.float32)
        for k in tl.static_range(CHOICES):
            slot = tl.load(slots_ptr + tokens * CHOICES + k, mask=tokens < n_tokens, other=-1).to(tl.int64)
            row = load(rows_ptr + slot * rows_stride + columns, mask & (slot >= 0))
            y += row if weights_ptr is None else row * load(weights_ptr + tokens * CHOICES + k, slot >= 0)
        store(y_ptr + tokens * WIDTH + columns, y, mask)


@opaque("out", "dweights")
def experts_spread(
    x: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    out: Tensor | None,
    rows: Tensor | None,
    dweights: Tensor | None,
) -> None:
    (n_tokens, choices), width = slots.shape, x.shape[1]
    plan = plan_tiles(describe(x.device), SPREAD, width)
    launch(
        experts_spread_kernel, plan.programs_for_rows(n_tokens), plan.warps, *as_rows(x),
        slots.contiguous(), dense(weights), out, *as_rows(rows), dweights, n_tokens,
        PADDED=power_of_two(choices), WIDTH=width, CHOICES=choices, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip


@opaque("y")
def experts_collect(rows: Tensor, slots: Tensor, weights: Tensor | None, y: Tensor) -> None:
    (n_tokens, choices), width = slots.shape, y.shape[1]
    plan = plan_tiles(describe(y.device), COLLECT, width)
    tiles = plan.tiles(n_tokens, width)
    launch(
        experts_collect_kernel, plan.programs(tiles), plan.warps, *as_rows(rows), slots.contiguous(),
        dense(weights), y, n_tokens, tiles, WIDTH=width, CHOICES=choices, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip
