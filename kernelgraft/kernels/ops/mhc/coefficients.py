"""From the projection to pre, post and res, and back. These kernels never touch the streams.

The backward pass runs the Sinkhorn rounds again, saves each round's input, and then undoes them in reverse.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import Plan, Tuning, plan_tiles, power_of_two
from ...runtime.reduce import sum_partials
from ...runtime.rows import dense
from .projection import project
from .reference import Coefficients, Inputs, Settings

TUNING = Tuning(tile_elements=512, per_thread=4, live_tiles=6)


@triton.jit
def _locate_part(
    rows: tl.tensor, n_rows: tl.tensor, PART: tl.constexpr, STREAMS: tl.constexpr, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A [rows, 1 or side, side] tile's places in a projected row and in the part's tensor, with masks."""
    within = tl.arange(0, SIDE)[None, None, :]
    exists = within < STREAMS
    if PART == 2:
        line = tl.arange(0, SIDE)[None, :, None]
        within, exists = line * STREAMS + within, exists & (line < STREAMS)
    size: tl.constexpr = STREAMS * STREAMS if PART == 2 else STREAMS
    return PART * STREAMS + within, exists, rows * size + within, exists & (rows < n_rows)


@triton.jit
def _sum_spans(pointers: tl.tensor, mask: tl.tensor, SPANS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    total = load(pointers, mask)
    for span in tl.static_range(1, SPANS):
        total += load(pointers + span * PADDED, mask)
    return total


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), 1.0 + tl.exp(-x))


@triton.jit
def _softmax(logits: tl.tensor, exists: tl.tensor) -> tl.tensor:
    maximum = tl.max(tl.where(exists, logits, float("-inf")), 2, keep_dims=True)
    return _normalised(tl.where(exists, tl.exp(logits - maximum), 0.0), 0.0, 2)[0]


@triton.jit
def _normalised(matrix: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The matrix over its sums, and the sums. A line of padding is all zeros, and stays so."""
    sums = tl.sum(matrix, AXIS, keep_dims=True) + eps
    sums = tl.where(sums == 0.0, 1.0, sums)
    return tl.div_rn(matrix, sums), sums


@triton.jit
def _through_normalised(dy: tl.tensor, y: tl.tensor, sums: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.div_rn(dy - tl.sum(dy * y, AXIS, keep_dims=True), sums)


@triton.jit
def _sinkhorn(logits: tl.tensor, exists: tl.tensor, eps: tl.tensor, iterations: tl.tensor) -> tl.tensor:
    matrix = _normalised(tl.where(exists, _softmax(logits, exists) + eps, 0.0), eps, 1)[0]
    for _ in range(1, iterations):
        matrix = _normalised(_normalised(matrix, eps, 2)[0], eps, 1)[0]
    return matrix


@triton.jit
def _through_sinkhorn(
    gradient: tl.tensor, logits: tl.tensor, exists: tl.tensor, eps: tl.tensor, iterations: tl.tensor,
    saved: tl.tensor, saved_stride: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    shares = _softmax(logits, exists)
    first, first_sums = _normalised(tl.where(exists, shares + eps, 0.0), eps, 1)
    matrix = first
    for _ in range(1, iterations):
        tl.store(saved, matrix, mask)
        saved += saved_stride
        matrix = _normalised(_normalised(matrix, eps, 2)[0], eps, 1)[0]
    # A saved round may be read by another thread than the one that wrote it.
    tl.debug_barrier()
    for _ in range(1, iterations):
        saved -= saved_stride
        by_rows, row_sums = _normalised(load(saved, mask), eps, 2)
        by_columns, column_sums = _normalised(by_rows, eps, 1)
        gradient = tl.where(mask, _through_normalised(gradient, by_columns, column_sums, 1), 0.0)
        gradient = tl.where(mask, _through_normalised(gradient, by_rows, row_sums, 2), 0.0)
    gradient = _through_normalised(gradient, first, first_sums, 1)
    return shares * (gradient - tl.sum(gradient * shares, 2, keep_dims=True))


@triton.jit(do_not_specialize=["n_rows", "iterations"])
def mhc_coefficients_forward_kernel(
    sums_ptr: tl.tensor, bias_ptr: tl.tensor, scale_ptr: tl.tensor, z_ptr: tl.tensor,
    pre_ptr: tl.tensor, post_ptr: tl.tensor, res_ptr: tl.tensor, n_rows: tl.tensor,
    norm_eps: tl.tensor, pre_eps: tl.tensor, post_mult: tl.tensor, post_eps: tl.tensor,
    sinkhorn_eps: tl.tensor, iterations: tl.tensor, SPANS: tl.constexpr,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None, None]
        sums = sums_ptr + rows * (SPANS * PADDED)
        rms = tl.sqrt_rn(_sum_spans(sums + OUTPUTS, rows < n_rows, SPANS, PADDED) / WIDTH + norm_eps)
        tl.store(z_ptr + rows * PADDED + OUTPUTS, rms, rows < n_rows)
        for part in tl.static_range(PARTS):
            places, exists, offsets, mask = _locate_part(rows, n_rows, part, STREAMS, SIDE)
            z = tl.div_rn(_sum_spans(sums + places, mask, SPANS, PADDED), rms)
            tl.store(z_ptr + rows * PADDED + places, z, mask)
            logits = z * tl.load(scale_ptr + part).to(tl.float32) + load(bias_ptr + places, exists)
            if part == 0:
                tl.store(pre_ptr + offsets, _sigmoid(logits) + pre_eps, mask)
            elif part == 1:
                tl.store(post_ptr + offsets, post_mult * _sigmoid(logits) + post_eps, mask)
            else:
                tl.store(res_ptr + offsets, _sinkhorn(logits, exists, sinkhorn_eps, iterations), mask)


@triton.jit(do_not_specialize=["n_rows", "iterations"])
def mhc_coefficients_backward_kernel(
    z_ptr: tl.tensor, bias_ptr: tl.tensor, scale_ptr: tl.tensor,
    dpre_ptr: tl.tensor, dpost_ptr: tl.tensor, dres_ptr: tl.tensor,
    dz_ptr: tl.tensor, partials_ptr: tl.tensor, saved_ptr: tl.tensor, n_rows: tl.tensor,
    post_mult: tl.tensor, sinkhorn_eps: tl.tensor, iterations: tl.tensor,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None, None]
        rms = tl.load(z_ptr + rows * PADDED + OUTPUTS, mask=rows < n_rows, other=1.0)
        along = tl.zeros((ROWS, 1, 1), tl.float32)
        for part in tl.static_range(PARTS):
            places, exists, offsets, mask = _locate_part(rows, n_rows, part, STREAMS, SIDE)
            z = load(z_ptr + rows * PADDED + places, mask)
            scale = tl.load(scale_ptr + part).to(tl.float32)
            logits = z * scale + load(bias_ptr + places, exists)
            if part == 0:
                dlogits = load(dpre_ptr + offsets, mask) * _sigmoid(logits) * _sigmoid(-logits)
            elif part == 1:
                dlogits = load(dpost_ptr + offsets, mask) * post_mult * _sigmoid(logits) * _sigmoid(-logits)
            else:
                dlogits = _through_sinkhorn(
                    load(dres_ptr + offsets, mask), logits, exists, sinkhorn_eps, iterations,
                    saved_ptr + offsets, tl.cast(n_rows, tl.int64) * (STREAMS * STREAMS), mask,
                )  # fmt: skip
            dlogits = tl.where(mask, dlogits, 0.0)
            tl.store(dz_ptr + rows * PADDED + places, tl.div_rn(dlogits * scale, rms), mask)
            dscale = tl.sum(tl.sum(dlogits * z, 2, keep_dims=True), 1, keep_dims=True)
            along += dscale * scale
            if partials_ptr is not None:
                own = partials_ptr + tl.cast(tile, tl.int64) * (OUTPUTS + PARTS)
                tl.store(own + places, tl.sum(dlogits, 0, keep_dims=True), exists)
                tl.store(own + OUTPUTS + part, tl.sum(dscale))
        tl.store(dz_ptr + rows * PADDED + OUTPUTS, tl.div_rn(-along, rms * rms * WIDTH), rows < n_rows)


def _plan(inputs: Inputs, z: Tensor) -> tuple[Plan, dict[str, int]]:
    """The plan and the compile-time sizes."""
    streams, (outputs, width) = inputs.x.shape[-2], inputs.weight.shape
    side = power_of_two(streams)
    plan = plan_tiles(describe(z.device), TUNING, 1, layers=side * side, max_rows=512)
    return plan, {
        "WIDTH": width,
        "STREAMS": streams,
        "SIDE": side,
        "PARTS": len(inputs.scale),
        "OUTPUTS": outputs,
        "PADDED": z.shape[1],
        "ROWS": plan.rows,
    }


@opaque("z", "out")
def mhc_coefficients_forward(
    inputs: Inputs, settings: Settings, exact: bool, z: Tensor, out: Coefficients
) -> None:
    """Fill the coefficients, and `z` with each token's normalised projection and RMS for backward."""
    if len(z) == 0:
        return
    sums = project(inputs.x, inputs.weight, exact)
    plan, sizes = _plan(inputs, z)
    launch(
        mhc_coefficients_forward_kernel, plan.programs_for_rows(len(z)), plan.warps,
        sums, inputs.bias.contiguous(), inputs.scale.contiguous(), z, *out, len(z),
        *map(float, settings[:-1]), settings.iterations, SPANS=sums.shape[1], **sizes,
    )  # fmt: skip


@opaque("dz", "sums")
def mhc_coefficients_backward(
    inputs: Inputs, settings: Settings, z: Tensor, incoming: Coefficients, dz: Tensor, sums: Tensor | None
) -> None:
    """Fill `dz`, for `mhc_stream_gradient`, and `sums` with the gradients of the bias and the scale."""
    plan, sizes = _plan(inputs, z)
    tiles = plan.row_tiles(len(z))
    partials = None if sums is None else z.new_empty((tiles, 1, len(sums)))
    saved = None if incoming.res is None else z.new_empty((settings.iterations, incoming.res.numel()))
    launch(
        mhc_coefficients_backward_kernel, plan.programs(tiles), plan.warps,
        z, inputs.bias.contiguous(), inputs.scale.contiguous(), *map(dense, incoming),
        dz, partials, saved, len(z), float(settings.post_mult), float(settings.sinkhorn_eps),
        settings.iterations, **sizes,
    )  # fmt: skip
    if partials is not None and sums is not None:
        sum_partials(partials, sums)
