"""The products of a group's adapters: by our kernels, or by their PyTorch twin where they are not small.

Every tensor is contiguous. Rows have two dimensions, except that outputs may have any leading ones.
A forward pass fills the outputs, and `input_gradient` fills `dx`.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import Device, describe, matmul_into, uses_kernels, without_autocast
from ...runtime.launch import launch
from ...runtime.plan import MIN_DOT, DotTuning, Plan, ceil_div, plan_dot_tiles, power_of_two
from . import kernels
from .parts import LoRA, Saved
from .weights import empty_gradients

FORWARD = DotTuning(rows=64, block=128, warps=4, stages=4, live_tiles=24)
INPUT_GRADIENT = DotTuning(rows=64, block=128, warps=4, stages=4, live_tiles=24)
PARAMETER_GRADIENT = DotTuning(rows=128, block=64, warps=4, stages=5, live_tiles=24)
# The same three with dropout, whose masks take registers.
DROPPING = (
    DotTuning(rows=32, block=128, warps=4, stages=4, live_tiles=32),
    DotTuning(rows=32, block=128, warps=4, stages=4, live_tiles=32),
    DotTuning(rows=128, block=64, warps=8, stages=5, live_tiles=32),
)
OP = "a LoRA layer"
MAX_RANK, MAX_ADAPTERS = 64, 3

Tensors = Sequence[Tensor]
Tunings = tuple[DotTuning, DotTuning, DotTuning]


class Launch(NamedTuple):
    plan: Plan
    # The kernel's compile-time arguments.
    sizes: dict[str, Any]


class Layout(NamedTuple):
    """How the three kernels run for one group's sizes."""

    forward: Launch
    input_gradient: Launch
    parameter_gradient: Launch
    low_width: int
    # The blocks of columns in all the As, and in all the Bs.
    a_blocks: int
    b_blocks: int


class ByKernels(NamedTuple):
    layout: Layout
    scales: tuple[float, ...]

    def forward(self, saved: Saved, x: Tensor, ys: Tensors) -> list[Tensor]:
        (plan, sizes), n_rows = self.layout.forward, x.shape[0]
        low = x.new_empty((n_rows, self.layout.low_width))
        tensors = x, low, tuple(ys), tuple(saved.lora_as), tuple(saved.lora_bs), tuple(saved.masks) or None
        programs = plan.programs_for_rows(n_rows)
        launch(kernels.lora_forward_kernel, programs, plan.warps, *tensors, self.scales, n_rows, **sizes)
        return [low]

    def input_gradient(self, saved: Saved, dys: Tensors, dx: Tensor | None) -> list[Tensor]:
        (plan, sizes), dlow = self.layout.input_gradient, torch.empty_like(saved.lows[0])
        tensors = dlow, dx, tuple(dys), tuple(saved.lora_as), tuple(saved.lora_bs), tuple(saved.masks) or None
        kernel, n_rows = kernels.lora_input_gradient_kernel, dlow.shape[0]
        launch(kernel, plan.programs_for_rows(n_rows), plan.warps, *tensors, self.scales, n_rows, **sizes)
        return [dlow]

    def parameter_gradients(
        self, saved: Saved, x: Tensor | None, dys: Tensors, dlows: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradients of the As, if there is an `x`, and of the Bs."""
        (plan, sizes), (low,) = self.layout.parameter_gradient, saved.lows
        gradients = empty_gradients([*saved.lora_bs, *(() if x is None else saved.lora_as)], low.dtype)
        dbs, das = gradients[: len(dys)], gradients[len(dys) :]
        items = self.layout.b_blocks + (0 if x is None else self.layout.a_blocks)
        tensors = low, dlows[0], x, tuple(dys), das or None, dbs, tuple(saved.masks) or None
        kernel, programs = kernels.lora_parameter_gradient_kernel, min(items, plan.max_programs)
        launch(kernel, programs, plan.warps, *tensors, low.shape[0], items, **sizes)
        return das, dbs


class ByPyTorch(NamedTuple):
    scales: tuple[float, ...]
    dtypes: tuple[torch.dtype, ...]

    def _input(self, saved: Saved, index: int, x: Tensor) -> Tensor:
        mask, x = _mask(saved, index), x.to(self.dtypes[index])
        return x if mask is None else x * mask

    def _scaled(self, index: int, left: Tensor, right: Tensor) -> Tensor:
        product = left.new_empty((left.shape[0], right.shape[1]))
        return product.addmm_(left, right.to(left.dtype), beta=0, alpha=self.scales[index])

    def forward(self, saved: Saved, x: Tensor, ys: Tensors) -> list[Tensor]:
        lows = []
        for index, (y, a, b) in enumerate(zip(ys, saved.lora_as, saved.lora_bs, strict=True)):
            lows.append(low := self._scaled(index, self._input(saved, index, x), a.t()))
            _product_into(y.view(-1, y.shape[-1]), low, b.to(low.dtype).t())
        return lows

    def input_gradient(self, saved: Saved, dys: Tensors, dx: Tensor | None) -> list[Tensor]:
        dlows = []
        for index, (dy, a, b) in enumerate(zip(dys, saved.lora_as, saved.lora_bs, strict=True)):
            dlows.append(dlow := self._scaled(index, dy.to(self.dtypes[index]), b))
            if dx is not None:
                _product_into(dx, dlow, a.to(dlow.dtype), _mask(saved, index), accumulate=index > 0)
        return dlows

    def parameter_gradients(
        self, saved: Saved, x: Tensor | None, dys: Tensors, dlows: Tensors
    ) -> tuple[Tensors, Tensors]:
        das: list[Tensor] = []
        dbs: list[Tensor] = []
        for index, dtype in enumerate(self.dtypes):
            da, db = empty_gradients((saved.lora_as[index], saved.lora_bs[index]), dtype)
            matmul_into(db, dys[index].to(dtype).t(), saved.lows[index])
            dbs.append(db)
            if x is not None:
                matmul_into(da, dlows[index].t(), self._input(saved, index, x))
                das.append(da)
        return das, dbs


def _mask(saved: Saved, index: int) -> Tensor | None:
    return saved.masks[index] if saved.masks else None


def _product_into(
    out: Tensor, left: Tensor, right: Tensor, mask: Tensor | None = None, accumulate: bool = False
) -> None:
    if mask is None and out.dtype == left.dtype:
        return matmul_into(out, left, right, accumulate=accumulate)
    with without_autocast(left):
        product = left @ right if mask is None else (left @ right).mul_(mask)
    (out.add_ if accumulate else out.copy_)(product)


def products_for(x: Tensor, saved: Saved, adapters: Iterable[LoRA], ys: Tensors) -> ByKernels | ByPyTorch:
    forms = []
    for (a, b, scale, dropout, dtype), y in zip(adapters, ys, strict=True):
        forms.append((a.shape, b.shape, y.shape[-1], scale, dropout, dtype or x.dtype))
    device = describe(x.device) if uses_kernels(OP, x, *saved.lora_as, *saved.lora_bs) else None
    tunings = DROPPING if saved.masks else (FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENT)
    return _products(device, tunings, x.dtype, x.shape[-1], *forms)


@functools.lru_cache(maxsize=1024)
def _products(
    device: Device | None, tunings: Tunings, dtype: torch.dtype, width: int, *forms: tuple[Any, ...]
) -> ByKernels | ByPyTorch:
    """The kernels take 16-bit products of a small rank, with dropout on all adapters or on none."""
    a_shapes, b_shapes, outputs, scales, dropouts, dtypes = zip(*forms, strict=True)
    ranks = tuple(shape[-1] for shape in b_shapes)
    for a, b, height, rank in zip(a_shapes, b_shapes, outputs, ranks, strict=True):
        if a != (rank, width) or b != (height, rank):
            raise ValueError(
                f"{OP}: expected A of shape {(rank, width)} and B of shape {(height, rank)}, "
                f"but got {tuple(a)} and {tuple(b)}"
            )
    # Dropout's factor joins the scale, so a mask only has to zero elements.
    scales = tuple(scale / (1.0 - dropout) for scale, dropout in zip(scales, dropouts, strict=True))
    alike = all(dropouts) == any(dropouts) and set(dtypes) == {dtype}
    small = dtype.itemsize == 2 and max(ranks) <= MAX_RANK and len(ranks) <= MAX_ADAPTERS
    if device is None or not alike or not small:
        return ByPyTorch(scales, dtypes)
    return ByKernels(_layout(device, tunings, width, outputs, ranks, any(dropouts)), scales)


def _layout(
    device: Device,
    tunings: Tunings,
    width: int,
    outputs: tuple[int, ...],
    ranks: tuple[int, ...],
    dropped: bool,
) -> Layout:
    rank, count = max(power_of_two(max(ranks)), MIN_DOT), len(ranks)
    # A parameter's tile is staged in float32, and again once it is rounded. Narrower blocks make room.
    widest = max(width, *outputs) if rank == MIN_DOT else 64

    def planned(tuning: DotTuning, element_bytes: int, column_bytes: int) -> Launch:
        plan = plan_dot_tiles(device, tuning, widest, element_bytes, column_bytes)
        sizes = {"WIDTH": width, "OUTPUTS": outputs, "RANKS": ranks, "RANK": rank}
        return Launch(plan, sizes | {"ROWS": plan.rows, "BLOCK": plan.block, "STAGES": plan.stages})

    # The first two kernels stage every adapter's mask and parameters, and the third one mask.
    forward, input_gradient = (planned(t, 2 + dropped * count, 4 * rank * count) for t in tunings[:2])
    parameter_gradient = planned(tunings[2], 4 + dropped, 0)
    block = parameter_gradient.plan.block
    blocks = count * ceil_div(width, block), sum(ceil_div(height, block) for height in outputs)
    return Layout(forward, input_gradient, parameter_gradient, count * rank, *blocks)
