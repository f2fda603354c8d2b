"""The norms' Triton kernels and launchers.

A row that fits one block is read once. For a wider one, a first kernel walks the row for its sums, and the
main kernel then treats each block on its own. The same holds for each group of a row that has several.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.amax import store_amax, update_amax
from ...runtime.device import Device, describe
from ...runtime.jit import load, rounded, sigmoid, store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import Plan, Tuning, ceil_div, plan_tiles
from ...runtime.reduce import sum_partials
from ...runtime.rows import dense, with_row_strides
from ..nonlinearities import silu
from .reference import Kind

FORWARD = Tuning(tile_elements=4096, per_thread=32)
BACKWARD = Tuning(tile_elements=4096, per_thread=32, warps_per_core=8, stages=3)
# For rows as narrow as a head. With no parameter's gradient to sum, a program need not outlive its tile.
NARROW_FORWARD = Tuning(tile_elements=1024, per_thread=16)
NARROW_BACKWARD = Tuning(tile_elements=2048, per_thread=8, warps_per_core=32)
BARE_BACKWARD = Tuning(tile_elements=1024, per_thread=8)
NARROW = 512


@triton.jit
def load_sum(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, scale: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    x = load(x_ptr + rows * x_stride + columns, mask)
    if scale is not None:
        x *= scale
    if residual_ptr is not None:
        x += load(residual_ptr + rows * residual_stride + columns, mask)
        # Normalise the sum as it is stored, which is what the backward pass reads.
        x = rounded(x, sum_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def load_gain(weight_ptr: tl.tensor, columns: tl.tensor, end: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    if weight_ptr is None:
        return tl.full(columns.shape, 1.0, tl.float32)
    else:
        return load(weight_ptr + columns, columns < end) + OFFSET


@triton.jit
def row_mean(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True) / COUNT


@triton.jit
def _locate_columns(
    block: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group and the columns of a row's block, and the column at which that group ends."""
    if GROUPS == 1:
        return 0, block * BLOCK + tl.arange(0, BLOCK)[None, :], WIDTH
    else:
        span: tl.constexpr = WIDTH // GROUPS
        blocks: tl.constexpr = (span + BLOCK - 1) // BLOCK
        group = block // blocks
        return group, group * span + block % blocks * BLOCK + tl.arange(0, BLOCK)[None, :], (group + 1) * span


@triton.jit
def _load_gate(pointers: tl.tensor, mask: tl.tensor, SILU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gate's activation, and its derivative."""
    if SILU:
        return silu(load(pointers, mask))
    else:
        opened = sigmoid(load(pointers, mask))
        return opened, opened * (1.0 - opened)


@triton.jit(do_not_specialize=["n_rows"])
def norm_wide_statistics_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, n_rows: tl.tensor, eps: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor, SILU: tl.constexpr, GATE_FIRST: tl.constexpr,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        for group in range(GROUPS):
            mean = tl.zeros((ROWS, 1), tl.float32)
            for moment in tl.static_range(2 if mean_ptr is None else 1, 3):
                total = tl.zeros((ROWS, BLOCK), tl.float32)
                for block in range(group * BLOCKS, (group + 1) * BLOCKS):
                    _group, columns, end = _locate_columns(block, WIDTH, GROUPS, BLOCK)
                    mask = (rows < n_rows) & (columns < end)
                    x = load_sum(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, columns, mask)
                    if GATE_FIRST:
                        x *= _load_gate(gate_ptr + rows * gate_stride + columns, mask, SILU)[0]
                    x = tl.where(mask, x - mean, 0.0)
                    total += x if moment == 1 else x * x
                if moment == 1:
                    mean = row_mean(total, COUNT)
                    tl.store(mean_ptr + rows * GROUPS + group, mean, rows < n_rows)
                else:
                    rstd = tl.rsqrt(row_mean(total, COUNT) + eps)
                    tl.store(rstd_ptr + rows * GROUPS + group, rstd, rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, n_rows: tl.tensor, eps: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    amax_ptr: tl.tensor, OFFSET: tl.constexpr, SILU: tl.constexpr, GATE_FIRST: tl.constexpr,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        for block in range(GROUPS * BLOCKS):
            group, columns, end = _locate_columns(block, WIDTH, GROUPS, BLOCK)
            mask, places = (rows < n_rows) & (columns < end), rows * GROUPS + group
            x = load_sum(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, columns, mask)
            if gate_ptr is not None:
                gate = _load_gate(gate_ptr + rows * gate_stride + columns, mask, SILU)[0]
            if residual_ptr is not None:
                store(sum_ptr + rows * WIDTH + columns, x, mask)
            if GATE_FIRST:
                x *= gate
            if BLOCKS > 1:
                if mean_ptr is not None:
                    x -= load(mean_ptr + places, rows < n_rows)
                rstd = load(rstd_ptr + places, rows < n_rows)
            else:
                if mean_ptr is not None:
                    mean = row_mean(x, COUNT)
                    tl.store(mean_ptr + places, mean, rows < n_rows)
                    x = tl.where(columns < end, x - mean, 0.0)
                rstd = tl.rsqrt(row_mean(x * x, COUNT) + eps)
                tl.store(rstd_ptr + places, rstd, rows < n_rows)
            y = x * rstd * load_gain(weight_ptr, columns, end, OFFSET)
            if gate_ptr is not None and not GATE_FIRST:
                y *= gate
            if bias_ptr is not None:
                y += load(bias_ptr + columns, columns < end)
            store(y_ptr + rows * WIDTH + columns, y, mask)
            if amax_ptr is not None:
                amax = update_amax(amax, y, mask)
    if amax_ptr is not None:
        store_amax(amax_ptr, amax, y_ptr.dtype.element_ty)


@triton.jit
def _normalised(
    x: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, places: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    rstd = load(rstd_ptr + places, exists)
    if mean_ptr is not None:
        x -= load(mean_ptr + places, exists)
    return x * rstd, rstd


@triton.jit(do_not_specialize=["n_rows"])
def norm_wide_gradient_means_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, means_ptr: tl.tensor, n_rows: tl.tensor,
    OFFSET: tl.constexpr, SILU: tl.constexpr, GATE_FIRST: tl.constexpr,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        for group in range(GROUPS):
            places = rows * GROUPS + group
            along = tl.zeros((ROWS, BLOCK), tl.float32)
            shift = tl.zeros((ROWS, BLOCK), tl.float32)
            for block in range(group * BLOCKS, (group + 1) * BLOCKS):
                _group, columns, end = _locate_columns(block, WIDTH, GROUPS, BLOCK)
                mask = (rows < n_rows) & (columns < end)
                x = load(x_ptr + rows * x_stride + columns, mask)
                g = load(dy_ptr + rows * dy_stride + columns, mask)
                g *= load_gain(weight_ptr, columns, end, OFFSET)
                if gate_ptr is not None:
                    gate = _load_gate(gate_ptr + rows * gate_stride + columns, mask, SILU)[0]
                    if GATE_FIRST:
                        x *= gate
                    else:
                        g *= gate
                along += g * _normalised(x, mean_ptr, rstd_ptr, places, rows < n_rows)[0]
                shift += g
            tl.store(means_ptr + 2 * places, row_mean(along, COUNT), rows < n_rows)
            tl.store(means_ptr + 2 * places + 1, row_mean(shift, COUNT), rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def norm_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, means_ptr: tl.tensor, n_rows: tl.tensor,
    dsum_ptr: tl.tensor, dsum_stride: tl.tensor, dx_ptr: tl.tensor, dgate_ptr: tl.tensor,
    partials_ptr: tl.tensor, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr, STAGES: tl.constexpr,
    OFFSET: tl.constexpr, SILU: tl.constexpr, GATE_FIRST: tl.constexpr,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    for block in range(GROUPS * BLOCKS):
        group, columns, end = _locate_columns(block, WIDTH, GROUPS, BLOCK)
        gain = load_gain(weight_ptr, columns, end, OFFSET)
        dweight = tl.zeros((ROWS, BLOCK), tl.float32)
        dbias = tl.zeros((ROWS, BLOCK), tl.float32)
        for tile in tl.range(program, tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
            rows = tile_rows(tile, ROWS)[:, None]
            mask, places = (rows < n_rows) & (columns < end), rows * GROUPS + group
            x = load(x_ptr + rows * x_stride + columns, mask)
            if gate_ptr is not None:
                gate, slope = _load_gate(gate_ptr + rows * gate_stride + columns, mask, SILU)
            n, rstd = _normalised(x * gate if GATE_FIRST else x, mean_ptr, rstd_ptr, places, rows < n_rows)
            dy = load(dy_ptr + rows * dy_stride + columns, mask)
            if gate_ptr is not None and not GATE_FIRST:
                if dgate_ptr is not None:
                    store(dgate_ptr + rows * WIDTH + columns, dy * n * gain * slope, mask)
                dy *= gate
            if DWEIGHT:
                dweight += dy * n
            if DBIAS:
                dbias += dy
            if dx_ptr is not None or (dgate_ptr is not None and GATE_FIRST):
                g = dy * gain
                if BLOCKS > 1:
                    along = load(means_ptr + 2 * places, rows < n_rows)
                    shift = load(means_ptr + 2 * places + 1, rows < n_rows)
                else:
                    along = row_mean(g * n, COUNT)
                    shift = row_mean(g, COUNT)
                if mean_ptr is not None:
                    g -= shift
                dx = (g - n * along) * rstd
                if GATE_FIRST:
                    if dgate_ptr is not None:
                        store(dgate_ptr + rows * WIDTH + columns, dx * x * slope, mask)
                    dx *= gate
                if dsum_ptr is not None:
                    dx += load(dsum_ptr + rows * dsum_stride + columns, mask)
                if dx_ptr is not None:
                    store(dx_ptr + rows * WIDTH + columns, dx, mask)
        if DWEIGHT:
            own = partials_ptr + program.to(tl.int64) * (1 + DBIAS) * WIDTH
            tl.store(own + columns, tl.sum(dweight, 0, keep_dims=True), columns < end)
        if DBIAS:
            own = partials_ptr + (program.to(tl.int64) * (1 + DWEIGHT) + DWEIGHT) * WIDTH
            tl.store(own + columns, tl.sum(dbias, 0, keep_dims=True), columns < end)


@functools.lru_cache(maxsize=1024)
def _plan(device: Device, tuning: Tuning, width: int, kind: Kind, loaded: int) -> tuple[Plan, dict[str, int]]:
    """The plan, for `loaded` bytes read per element, and what all the kernels take at compile time."""
    span = width // kind.groups
    plan = plan_tiles(device, tuning, span, loaded)
    return plan, {
        "SILU": kind.silu,
        "GATE_FIRST": kind.gate_first,
        # What the sums over each group are divided by.
        "COUNT": span if kind.averages else 1,
        "WIDTH": width,
        "GROUPS": kind.groups,
        "BLOCKS": ceil_div(span, plan.block),
        "ROWS": plan.rows,
        "BLOCK": plan.block,
    }


@opaque("y", "summed", "mean", "rstd", "amax")
def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    y: Tensor,
    summed: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    amax: Tensor | None,
    kind: Kind,
) -> None:
    if x.numel() == 0:
        return
    width = x.shape[-1]
    tuning, n_rows = NARROW_FORWARD if width <= NARROW * kind.groups else FORWARD, x.numel() // width
    plan, named = _plan(describe(x.device), tuning, width, kind, 0)
    eps, offset = float(kind.eps), int(kind.zero_centered)
    grid = plan.programs_for_rows(n_rows) if amax is None else len(amax), plan.warps
    shared = (*with_row_strides(x, residual), summed, mean, rstd, n_rows, eps, *with_row_strides(gate))
    if named["BLOCKS"] > 1:
        launch(norm_wide_statistics_kernel, *grid, *shared, **named)
    bias = bias if bias is None else bias.contiguous()
    launch(norm_forward_kernel, *grid, *shared, dense(weight), bias, y, amax, OFFSET=offset, **named)


@opaque("dx", "dweight", "dbias", "dgate")
def norm_backward(
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    dgate: Tensor | None,
    kind: Kind,
) -> None:
    reduced = [] if dweight is None else [dweight]
    if dbias is not None:
        reduced.append(dbias)
    if x.numel() == 0:
        for gradient in reduced:
            gradient.zero_()
        return
    width, loaded_bytes = x.shape[-1], 0
    for loaded in (x, dy, dsum, gate):
        loaded_bytes += 0 if loaded is None else loaded.element_size()
    tuning = BACKWARD if width > NARROW * kind.groups else NARROW_BACKWARD if reduced else BARE_BACKWARD
    plan, sizes = _plan(describe(x.device), tuning, width, kind, loaded_bytes)
    n_rows = x.numel() // width
    grid = plan.programs_for_rows(n_rows), plan.warps
    through_the_norm = dx is not None or (kind.gate_first and dgate is not None)
    means = rstd.new_empty((n_rows, kind.groups, 2)) if sizes["BLOCKS"] > 1 and through_the_norm else None
    partials = rstd.new_empty((grid[0], len(reduced), width)) if reduced else None

    shared = (*with_row_strides(x, dy, gate), dense(weight), mean, rstd, means, n_rows)
    named = {"OFFSET": int(kind.zero_centered), **sizes}
    if means is not None:
        launch(norm_wide_gradient_means_kernel, *grid, *shared, **named)
    launch(
        norm_backward_kernel, *grid, *shared, *with_row_strides(dsum), dx, dgate, partials,
        DWEIGHT=int(dweight is not None), DBIAS=int(dbias is not None), STAGES=plan.stages, **named,
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, *reduced)
