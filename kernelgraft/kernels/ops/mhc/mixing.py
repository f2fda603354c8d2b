"""Weighted sums of streams: yⱼ = Σᵢ mixⱼᵢ · xᵢ + postⱼ · f.

Pre-aggregation is the case of one output and no f. Without `mix`, each stream passes through.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, locate_block, store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import Tuning, plan_tiles, power_of_two
from ...runtime.rows import as_rows, as_token_rows, dense

FORWARD = Tuning(tile_elements=1024, per_thread=8, max_block=1024)
BACKWARD = Tuning(tile_elements=1024, per_thread=16, max_block=1024)


@triton.jit
def mix_offsets(
    rows: tl.tensor, output: tl.tensor, stream: tl.tensor,
    OUTPUTS: tl.constexpr, STREAMS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    within = stream * OUTPUTS + output if TRANSPOSED else output * STREAMS + stream
    return rows * (OUTPUTS * STREAMS) + within


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def mhc_mix_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, f_ptr: tl.tensor, f_stride: tl.tensor,
    mix_ptr: tl.tensor, post_ptr: tl.tensor, y_ptr: tl.tensor, n_rows: tl.tensor, n_tiles: tl.tensor,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, OUTPUTS: tl.constexpr, OUTPUTS_PADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.arange(0, OUTPUTS_PADDED)[None, :, None]
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, WIDTH, ROWS, BLOCK)
        rows, columns, mask = rows[:, None, :], columns[:, None, :], mask[:, None, :]
        wanted = (rows < n_rows) & (output < OUTPUTS)
        source = x_ptr + rows * x_stride + columns
        if mix_ptr is None:
            y = load(source + output * WIDTH, mask & wanted)
        else:
            y = tl.zeros((ROWS, OUTPUTS_PADDED, BLOCK), tl.float32)
            for stream in tl.static_range(STREAMS):
                share = load(
                    mix_ptr + mix_offsets(rows, output, stream, OUTPUTS, STREAMS, TRANSPOSED), wanted
                )
                y += share * load(source + stream * WIDTH, mask)
        if f_ptr is not None:
            y += load(post_ptr + rows * OUTPUTS + output, wanted) * load(
                f_ptr + rows * f_stride + columns, mask
            )
        store(y_ptr + (rows * OUTPUTS + output) * WIDTH + columns, y, mask & wanted)


@triton.jit(do_not_specialize=["n_rows"])
def mhc_mix_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, f_ptr: tl.tensor, f_stride: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor, mix_ptr: tl.tensor, post_ptr: tl.tensor,
    dx_ptr: tl.tensor, df_ptr: tl.tensor, dmix_ptr: tl.tensor, dpost_ptr: tl.tensor, n_rows: tl.tensor,
    STREAMS_PADDED: tl.constexpr,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, OUTPUTS: tl.constexpr, OUTPUTS_PADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Every tile is [rows, outputs, streams, columns], with a one where it does not vary.
    output = tl.arange(0, OUTPUTS_PADDED)[None, :, None, None]
    stream = tl.arange(0, STREAMS_PADDED)[None, None, :, None]
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None, None, None]
        is_output = (rows < n_rows) & (output < OUTPUTS)
        entries = mix_offsets(rows, output, stream, OUTPUTS, STREAMS, TRANSPOSED)
        if dx_ptr is not None:
            mix = load(mix_ptr + entries, is_output & (stream < STREAMS))
        if df_ptr is not None:
            post = load(post_ptr + rows * OUTPUTS + output, is_output)
        dmix = tl.zeros((ROWS, OUTPUTS_PADDED, STREAMS_PADDED, 1), tl.float32)
        dpost = tl.zeros((ROWS, OUTPUTS_PADDED, 1, 1), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, None, None, :]
            mask = (rows < n_rows) & (columns < WIDTH)
            dy = load(dy_ptr + rows * dy_stride + output * WIDTH + columns, mask & is_output)
            if dpost_ptr is not None:
                f = load(f_ptr + rows * f_stride + columns, mask)
            if dmix_ptr is not None:
                x = load(x_ptr + rows * x_stride + stream * WIDTH + columns, mask & (stream < STREAMS))
                dmix += tl.sum(dy * x, 3, keep_dims=True)
            if dpost_ptr is not None:
                dpost += tl.sum(dy * f, 3, keep_dims=True)
            if df_ptr is not None:
                store(df_ptr + rows * WIDTH + columns, tl.sum(post * dy, 1, keep_dims=True), mask)
            if dx_ptr is not None:
                dx = tl.sum(mix * dy, 1, keep_dims=True)
                store(dx_ptr + (rows * STREAMS + stream) * WIDTH + columns, dx, mask & (stream < STREAMS))
        if dmix_ptr is not None:
            store(dmix_ptr + entries, dmix, is_output & (stream < STREAMS))
        if dpost_ptr is not None:
            store(dpost_ptr + rows * OUTPUTS + output, dpost, is_output)


def _shape(x: Tensor, y: Tensor, transposed: bool) -> dict[str, int]:
    outputs = y.numel() * x.shape[-2] // x.numel()
    return {
        "WIDTH": x.shape[-1],
        "STREAMS": x.shape[-2],
        "OUTPUTS": outputs,
        "OUTPUTS_PADDED": power_of_two(outputs),
        "TRANSPOSED": transposed,
    }


@opaque("y")
def mhc_mix_forward(
    x: Tensor, f: Tensor | None, mix: Tensor | None, post: Tensor | None, y: Tensor, transposed: bool
) -> None:
    if x.numel() == 0:
        return
    shape, n_rows = _shape(x, y, transposed), x.shape[:-2].numel()
    plan = plan_tiles(describe(x.device), FORWARD, x.shape[-1], layers=shape["OUTPUTS_PADDED"])
    tiles = plan.tiles(n_rows, x.shape[-1])
    launch(
        mhc_mix_forward_kernel, plan.programs(tiles), plan.warps, *as_token_rows(x), *as_rows(f),
        dense(mix), dense(post), y, n_rows, tiles, ROWS=plan.rows, BLOCK=plan.block, **shape,
    )  # fmt: skip


class MixGradients(NamedTuple):
    dx: Tensor | None = None
    df: Tensor | None = None
    dmix: Tensor | None = None
    dpost: Tensor | None = None


@opaque("out")
def mhc_mix_backward(
    x: Tensor, f: Tensor | None, mix: Tensor | None, post: Tensor | None, dy: Tensor, out: MixGradients,
    transposed: bool,
) -> None:  # fmt: skip
    if x.numel() == 0:
        return
    shape, n_rows, padded = _shape(x, dy, transposed), x.shape[:-2].numel(), power_of_two(x.shape[-2])
    plan = plan_tiles(describe(x.device), BACKWARD, x.shape[-1], layers=padded * shape["OUTPUTS_PADDED"])
    launch(
        mhc_mix_backward_kernel, plan.programs_for_rows(n_rows), plan.warps, *as_token_rows(x),
        *as_rows(f), *(as_rows(dy) if post is None else as_token_rows(dy)), dense(mix), dense(post),
        *out, n_rows, STREAMS_PADDED=padded, ROWS=plan.rows, BLOCK=plan.block, **shape,
    )  # fmt: skip
