"""The two passes over the streams that use tensor cores: the projection, and the streams' whole gradient.

The projection divides by the RMS afterwards, so it reads x once, as it is stored. A token's projected values
sit in a padded row, followed by one value that belongs to the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import allows_tf32, describe
from ...runtime.dot import TERMS_OF, awaited, dot, terms_on
from ...runtime.jit import load, store, tile_rows, zero_tiles
from ...runtime.launch import launch, opaque
from ...runtime.plan import MIN_DOT, DotTuning, ceil_div, plan_dot_tiles, power_of_two
from ...runtime.rows import as_rows, as_token_rows
from .mixing import mix_offsets
from .reference import EntryOptions

FORWARD = DotTuning(rows=64, block=128, warps=4, stages=3)
BACKWARD = DotTuning(rows=32, block=64, warps=4, stages=2, programs_per_core=2, live_tiles=48)
# A row is cut into this many spans, so that a few hundred tokens still fill the device.
MAX_SPANS = 8
# Streams times padded outputs, for which BACKWARD's block is meant.
TUNED_ACCUMULATORS = 4 * 32


def padded_outputs(weight: Tensor) -> int:
    return max(power_of_two(weight.shape[0] + 1), MIN_DOT)


@triton.jit(do_not_specialize=["n_rows"])
def mhc_project_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, weight_ptr: tl.tensor, sums_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr,
    TERMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    outputs = tl.arange(0, PADDED)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * SPANS, tl.num_programs(0)):
        rows, span = tile_rows(tile // SPANS, ROWS)[:, None], tile % SPANS
        total = tl.zeros((ROWS, PADDED), tl.float32)
        squares = tl.zeros((ROWS,), tl.float32)
        for start in tl.range(0, SPAN, BLOCK, num_stages=STAGES):
            columns = span * SPAN + start + tl.arange(0, BLOCK)
            mask = (rows < n_rows) & (columns < WIDTH)[None, :]
            x = tl.load(x_ptr + rows * x_stride + columns[None, :], mask=mask, other=0.0)
            weight_mask = (outputs < OUTPUTS) & (columns < WIDTH)[:, None]
            weight = tl.load(weight_ptr + outputs * WIDTH + columns[:, None], mask=weight_mask, other=0.0)
            total = awaited(dot(x, weight, total, TERMS))
            squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
        total = tl.where(outputs == OUTPUTS, squares[:, None], total)
        tl.store(sums_ptr + (rows * SPANS + span) * PADDED + outputs, total, rows < n_rows)


@triton.jit(do_not_specialize=["n_rows", "n_groups"])
def mhc_stream_gradient_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.tensor,
    dh_ptr: tl.tensor, dh_stride: tl.tensor, weight_ptr: tl.tensor, dz_ptr: tl.tensor,
    pre_ptr: tl.tensor, res_ptr: tl.tensor, dx_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_rows: tl.tensor, n_groups: tl.tensor,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, OUTPUTS: tl.constexpr, PADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr, DX_TERMS: tl.constexpr, DWEIGHT_TERMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # A program keeps one block of columns in every stream, and walks its group's share of the tokens.
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    outputs = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), blocks * n_groups, tl.num_programs(0)):
        group, columns = item // blocks, (item % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
        weight_offsets = outputs[:, None] * (STREAMS * WIDTH) + columns
        weight_mask = (outputs < OUTPUTS)[:, None] & (columns < WIDTH)
        weights: tl.tuple = ()
        for i in tl.static_range(STREAMS):
            weights += (tl.load(weight_ptr + weight_offsets + i * WIDTH, mask=weight_mask, other=0.0),)
        dweights = zero_tiles(STREAMS, PADDED, BLOCK)
        for tile in tl.range(group, tl.cdiv(n_rows, ROWS), n_groups, num_stages=STAGES):
            rows = tile_rows(tile, ROWS)[:, None]
            in_range = rows < n_rows
            mask = in_range & (columns < WIDTH)
            dz = load(dz_ptr + rows * PADDED + outputs[None, :], in_range & (outputs < OUTPUTS)[None, :])
            through_norm = load(dz_ptr + rows * PADDED + OUTPUTS, in_range)
            xs: tl.tuple = ()
            dys: tl.tuple = ()
            for i in tl.static_range(STREAMS):
                xs += (tl.load(x_ptr + rows * x_stride + i * WIDTH + columns, mask=mask, other=0.0),)
                if dy_ptr is not None:
                    dys += (load(dy_ptr + rows * dy_stride + i * WIDTH + columns, mask),)
            if dh_ptr is not None:
                dh = load(dh_ptr + rows * dh_stride + columns, mask)
            summed: tl.tuple = ()
            for i in tl.static_range(STREAMS):
                if partials_ptr is not None:
                    summed += (dot(tl.trans(dz), xs[i], dweights[i], DWEIGHT_TERMS),)
                if dx_ptr is not None:
                    dx = through_norm * xs[i].to(tl.float32)
                    if dh_ptr is not None:
                        dx += load(pre_ptr + rows * STREAMS + i, in_range) * dh
                    if dy_ptr is not None:
                        if res_ptr is None:
                            dx += dys[i]
                        else:
                            for j in tl.static_range(STREAMS):
                                entry = res_ptr + mix_offsets(rows, j, i, STREAMS, STREAMS, TRANSPOSED)
                                dx += load(entry, in_range) * dys[j]
                    dx = dot(dz, weights[i], dx, DX_TERMS)
                    store(dx_ptr + (rows * STREAMS + i) * WIDTH + columns, dx, mask)
            if partials_ptr is not None:
                dweights = summed
        if partials_ptr is not None:
            own = partials_ptr + tl.cast(group, tl.int64) * (OUTPUTS * STREAMS * WIDTH) + weight_offsets
            for i in tl.static_range(STREAMS):
                tl.store(own + i * WIDTH, dweights[i], weight_mask)


def _terms(x: Tensor, exact: bool, result: torch.dtype = torch.float32) -> int:
    """How many bf16 terms `dot` gives a float32 operand."""
    return terms_on(x.device, min(3 if exact and not allows_tf32(x.device) else 2, TERMS_OF[result]))


def project(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    """[tokens, spans, padded outputs]: each span's share of weight · x, and then of the sum of squares."""
    n_rows, width, padded = x.shape[:-2].numel(), weight.shape[1], padded_outputs(weight)
    plan = plan_dot_tiles(
        describe(x.device), FORWARD, width, x.element_size(), padded * weight.element_size()
    )
    span = ceil_div(width, MAX_SPANS * plan.block) * plan.block
    spans = ceil_div(width, span)
    sums = x.new_empty((n_rows, spans, padded), dtype=torch.float32)
    launch(
        mhc_project_kernel, plan.programs(plan.row_tiles(n_rows) * spans), plan.warps,
        *as_token_rows(x), weight.contiguous(), sums, n_rows,
        WIDTH=width, OUTPUTS=weight.shape[0], PADDED=padded, SPAN=span, SPANS=spans,
        TERMS=_terms(x, exact), ROWS=plan.rows, BLOCK=plan.block, STAGES=plan.stages,
    )  # fmt: skip
    return sums


@opaque("dx", "dweight")
def mhc_stream_gradient(
    x: Tensor,
    weight: Tensor,
    dz: Tensor,
    pre: Tensor,
    dh: Tensor | None,
    res: Tensor | None,
    dy: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
    options: EntryOptions,
) -> None:
    """Write `dx` once, from the projection's `dz`, the collapsed input's `dh` and the output's `dy`."""
    if len(dz) == 0:
        if dweight is not None:
            dweight.zero_()
        return
    device = describe(x.device)
    n_rows, (streams, width), padded = len(dz), x.shape[-2:], dz.shape[1]
    if dx is None:
        dh = dy = None
    loaded_bytes = sum(t.nbytes for t in (x, dh, dy) if t is not None) // (n_rows * width)
    narrowed = max(power_of_two(streams) * padded // TUNED_ACCUMULATORS, 1)
    plan = plan_dot_tiles(
        device, BACKWARD, min(width, device.tile_elements or BACKWARD.block // narrowed), loaded_bytes
    )
    blocks = ceil_div(width, plan.block)
    enough = (device.matrix_cores or device.cores) * BACKWARD.programs_per_core // blocks
    groups = max(min(enough, plan.row_tiles(n_rows)), 1)
    partials = None if dweight is None else dz.new_empty((groups, *weight.shape))
    launch(
        mhc_stream_gradient_kernel, plan.programs(blocks * groups), plan.warps,
        *as_token_rows(x), *as_token_rows(dy), *as_rows(dh), weight.contiguous(), dz, pre, res, dx, partials,
        n_rows, groups, WIDTH=width, STREAMS=streams, OUTPUTS=weight.shape[0], PADDED=padded,
        TRANSPOSED=options.transposed, DX_TERMS=_terms(x, options.exact, x.dtype),
        DWEIGHT_TERMS=_terms(x, options.exact, weight.dtype),
        ROWS=plan.rows, BLOCK=plan.block, STAGES=plan.stages,
    )  # fmt: skip
    if partials is not None:
        torch.sum(partials, 0, out=dweight)
