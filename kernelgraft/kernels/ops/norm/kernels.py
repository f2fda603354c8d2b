"""The norms' Triton kernels and launchers.

A row that fits one block is read once. For a wider one, a first kernel walks the row for its sums, and the
main kernel then treats each block on its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, rounded, sigmoid, store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.peaks import raised, store_peak
from ...runtime.plan import Tuning
from ...runtime.reduce import sum_partials
from ...runtime.rows import dense
from .layout import layout_of, with_row_strides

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
def load_gain(
    weight_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tensor:
    if weight_ptr is None:
        return tl.full(columns.shape, 1.0, tl.float32)
    else:
        return load(weight_ptr + columns, columns < WIDTH) + OFFSET


@triton.jit
def row_mean(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True) / COUNT


@triton.jit(do_not_specialize=["n_rows"])
def norm_wide_statistics_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, n_rows: tl.tensor, eps: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        mean = tl.zeros((ROWS, 1), tl.float32)
        for moment in tl.static_range(2 if mean_ptr is None else 1, 3):
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            for start in range(0, WIDTH, BLOCK):
                columns = start + tl.arange(0, BLOCK)[None, :]
                mask = (rows < n_rows) & (columns < WIDTH)
                x = load_sum(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, columns, mask)
                x = tl.where(mask, x - mean, 0.0)
                total += x if moment == 1 else x * x
            if moment == 1:
                mean = row_mean(total, COUNT)
                tl.store(mean_ptr + rows, mean, rows < n_rows)
            else:
                tl.store(rstd_ptr + rows, tl.rsqrt(row_mean(total, COUNT) + eps), rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, residual_ptr: tl.tensor, residual_stride: tl.tensor,
    sum_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, n_rows: tl.tensor, eps: tl.tensor,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, gate_ptr: tl.tensor, gate_stride: tl.tensor, y_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    OFFSET: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    peak = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = (rows < n_rows) & (columns < WIDTH)
            x = load_sum(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, rows, columns, mask)
            if gate_ptr is not None:
                gate = load(gate_ptr + rows * gate_stride + columns, mask)
            if residual_ptr is not None:
                store(sum_ptr + rows * WIDTH + columns, x, mask)
            if WIDTH > BLOCK:
                if mean_ptr is not None:
                    x -= load(mean_ptr + rows, rows < n_rows)
                rstd = load(rstd_ptr + rows, rows < n_rows)
            else:
                if mean_ptr is not None:
                    mean = row_mean(x, COUNT)
                    tl.store(mean_ptr + rows, mean, rows < n_rows)
                    x = tl.where(columns < WIDTH, x - mean, 0.0)
                rstd = tl.rsqrt(row_mean(x * x, COUNT) + eps)
                tl.store(rstd_ptr + rows, rstd, rows < n_rows)
            y = x * rstd * load_gain(weight_ptr, columns, WIDTH, OFFSET)
            if gate_ptr is not None:
                y *= gate * sigmoid(gate)
            if bias_ptr is not None:
                y += load(bias_ptr + columns, columns < WIDTH)
            store(y_ptr + rows * WIDTH + columns, y, mask)
            if peaks_ptr is not None:
                peak = raised(peak, y, mask)
    if peaks_ptr is not None:
        store_peak(peaks_ptr, peak, y_ptr.dtype.element_ty)


@triton.jit
def _load_normalised(
    x_ptr: tl.tensor, x_stride: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, n_rows: tl.tensor, mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    x = load(x_ptr + rows * x_stride + columns, mask)
    rstd = load(rstd_ptr + rows, rows < n_rows)
    if mean_ptr is not None:
        x -= load(mean_ptr + rows, rows < n_rows)
    return x * rstd, rstd


@triton.jit(do_not_specialize=["n_rows"])
def norm_wide_gradient_means_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, means_ptr: tl.tensor, n_rows: tl.tensor,
    OFFSET: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        along = tl.zeros((ROWS, BLOCK), tl.float32)
        shift = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = (rows < n_rows) & (columns < WIDTH)
            n, _ = _load_normalised(x_ptr, x_stride, mean_ptr, rstd_ptr, rows, columns, n_rows, mask)
            g = load(dy_ptr + rows * dy_stride + columns, mask) * load_gain(
                weight_ptr, columns, WIDTH, OFFSET
            )
            if gate_ptr is not None:
                gate = load(gate_ptr + rows * gate_stride + columns, mask)
                g *= gate * sigmoid(gate)
            along += g * n
            shift += g
        tl.store(means_ptr + 2 * rows, row_mean(along, COUNT), rows < n_rows)
        tl.store(means_ptr + 2 * rows + 1, row_mean(shift, COUNT), rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def norm_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.tensor,
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, means_ptr: tl.tensor, n_rows: tl.tensor,
    dsum_ptr: tl.tensor, dsum_stride: tl.tensor, dx_ptr: tl.tensor, dgate_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    DWEIGHT: tl.constexpr, DBIAS: tl.constexpr, STAGES: tl.constexpr,
    OFFSET: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        gain = load_gain(weight_ptr, columns, WIDTH, OFFSET)
        dweight = tl.zeros((ROWS, BLOCK), tl.float32)
        dbias = tl.zeros((ROWS, BLOCK), tl.float32)
        for tile in tl.range(program, tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
            rows = tile_rows(tile, ROWS)[:, None]
            mask = (rows < n_rows) & (columns < WIDTH)
            n, rstd = _load_normalised(x_ptr, x_stride, mean_ptr, rstd_ptr, rows, columns, n_rows, mask)
            dy = load(dy_ptr + rows * dy_stride + columns, mask)
            if gate_ptr is not None:
                gate = load(gate_ptr + rows * gate_stride + columns, mask)
                sigmoid_of_gate = sigmoid(gate)
                dy *= sigmoid_of_gate
                if dgate_ptr is not None:
                    store(
                        dgate_ptr + rows * WIDTH + columns,
                        dy * n * gain * (1.0 + gate * (1.0 - sigmoid_of_gate)),
                        mask,
                    )
                dy *= gate
            if DWEIGHT:
                dweight += dy * n
            if DBIAS:
                dbias += dy
            if dx_ptr is not None:
                g = dy * gain
                if WIDTH > BLOCK:
                    along = load(means_ptr + 2 * rows, rows < n_rows)
                    shift = load(means_ptr + 2 * rows + 1, rows < n_rows)
                else:
                    along = row_mean(g * n, COUNT)
                    shift = row_mean(g, COUNT)
                if mean_ptr is not None:
                    g -= shift
                dx = (g - n * along) * rstd
                if dsum_ptr is not None:
                    dx += load(dsum_ptr + rows * dsum_stride + columns, mask)
                store(dx_ptr + rows * WIDTH + columns, dx, mask)
        if DWEIGHT:
            own = partials_ptr + program.to(tl.int64) * (1 + DBIAS) * WIDTH
            tl.store(own + columns, tl.sum(dweight, 0, keep_dims=True), columns < WIDTH)
        if DBIAS:
            own = partials_ptr + (program.to(tl.int64) * (1 + DWEIGHT) + DWEIGHT) * WIDTH
            tl.store(own + columns, tl.sum(dbias, 0, keep_dims=True), columns < WIDTH)


@opaque("y", "summed", "mean", "rstd", "peaks")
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
    peaks: Tensor | None,
    eps: float,
    offset: int,
    count: int,
) -> None:
    if x.numel() == 0:
        return
    tuning = NARROW_FORWARD if x.shape[-1] <= NARROW else FORWARD
    layout = layout_of(describe(x.device), tuning, x.shape, count)
    grid = layout.programs if peaks is None else len(peaks), layout.warps
    shared = (*with_row_strides(x, residual), summed, mean, rstd, layout.n_rows, eps)
    if layout.wide:
        launch(norm_wide_statistics_kernel, *grid, *shared, **layout.sizes)
    launch(
        norm_forward_kernel, *grid, *shared, dense(weight), dense(bias), *with_row_strides(gate), y, peaks,
        OFFSET=offset, **layout.sizes,
    )  # fmt: skip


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
    offset: int,
    count: int,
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
    tuning = BACKWARD if width > NARROW else NARROW_BACKWARD if reduced else BARE_BACKWARD
    layout = layout_of(describe(x.device), tuning, x.shape, count, loaded_bytes)
    means = rstd.new_empty((layout.n_rows, 2)) if layout.wide and dx is not None else None
    partials = rstd.new_empty((layout.programs, len(reduced), width)) if reduced else None
    grid = layout.programs, layout.warps
    shared = (*with_row_strides(x, dy, gate), dense(weight), mean, rstd, means, layout.n_rows)
    if means is not None:
        launch(norm_wide_gradient_means_kernel, *grid, *shared, OFFSET=offset, **layout.sizes)
    launch(
        norm_backward_kernel, *grid, *shared, *with_row_strides(dsum), dx, dgate, partials,
        DWEIGHT=int(dweight is not None), DBIAS=int(dbias is not None), STAGES=layout.stages,
        OFFSET=offset, **layout.sizes,
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, *reduced)
