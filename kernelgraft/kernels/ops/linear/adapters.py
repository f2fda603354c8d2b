"""The small products of a group's adapters: by our kernels, or by PyTorch where they are not small.

Rows are contiguous and two-dimensional, except that `ys` and `dx` may have any leading dimensions.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import Device, describe, matmul_into, uses_kernels
from ...runtime.launch import launch
from ...runtime.plan import MIN_DOT, DotTuning, Plan, ceil_div, plan_dot_tiles, power_of_two
from ...runtime.rows import check_shape
from . import kernels

FORWARD = DotTuning(rows=64, block=128, warps=4, stages=4, live_tiles=24)
INPUT_GRADIENT = DotTuning(rows=64, block=128, warps=4, stages=4, live_tiles=24)
PARAMETER_GRADIENT = DotTuning(rows=128, block=64, warps=4, stages=5, live_tiles=24)
OP = "a LoRA layer"
MAX_RANK, SLOTS = 64, 3

Tensors = Sequence[Tensor]


class ByKernels(NamedTuple):
    device: Device
    width: int
    outputs: tuple[int, ...]
    ranks: tuple[int, ...]
    rank: int

    def _launch(self, kernel: Any, tuning: DotTuning, items: int | None, *arguments: Any) -> None:
        plan, sizes = _plan(self, tuning)
        programs = plan.programs(plan.row_tiles(arguments[0].shape[0]) if items is None else items)
        launch(kernel, programs, plan.warps, *arguments, **sizes)

    def forward(self, x: Tensor, ys: Tensors, lora_as: Tensors, lora_bs: Tensors, scale: float) -> Tensor:
        n_rows = x.shape[0]
        low = x.new_empty((n_rows, len(ys) * self.rank))
        self._launch(
            kernels.lora_forward_kernel, FORWARD, None, x, low, n_rows, scale, *_slots(ys, lora_as, lora_bs)
        )
        return low

    def input_gradient(
        self, low: Tensor, dx: Tensor | None, dys: Tensors, lora_as: Tensors, lora_bs: Tensors, scale: float
    ) -> Tensor:
        dlow = torch.empty_like(low)
        self._launch(
            kernels.lora_input_gradient_kernel, INPUT_GRADIENT, None, dlow, dx, low.shape[0], scale,
            *_slots(dys, lora_as, lora_bs),
        )  # fmt: skip
        return dlow

    def parameter_gradients(
        self, low: Tensor, dlow: Tensor, x: Tensor | None, dys: Tensors, das: Any, dbs: Tensors
    ) -> None:
        block = _plan(self, PARAMETER_GRADIENT)[0].block
        items = sum(ceil_div(n, block) + (x is not None) * ceil_div(self.width, block) for n in self.outputs)
        self._launch(
            kernels.lora_parameter_gradient_kernel, PARAMETER_GRADIENT, items, low, dlow, x,
            low.shape[0], items,
            *_slots(dys, das, dbs),
        )  # fmt: skip


def _slots(*columns: Sequence[Any]) -> list[Any]:
    filled = [tensor for slot in zip(*columns, strict=True) for tensor in slot]
    return filled + [None] * (3 * SLOTS - len(filled))


@functools.lru_cache(maxsize=1024)
def _plan(form: ByKernels, tuning: DotTuning) -> tuple[Plan, dict[str, Any]]:
    parameter_bytes = 0 if tuning is PARAMETER_GRADIENT else 4 * form.rank * len(form.ranks)
    # A parameter's tile is staged in float32, and again once it is rounded. Narrower blocks make room.
    widest = max(form.width, *form.outputs) if form.rank == MIN_DOT else 64
    plan = plan_dot_tiles(
        form.device, tuning, widest, 4 if tuning is PARAMETER_GRADIENT else 2, parameter_bytes
    )
    sizes = {"WIDTH": form.width, "OUTPUTS": form.outputs, "RANKS": form.ranks, "RANK": form.rank}
    return plan, sizes | {"ROWS": plan.rows, "BLOCK": plan.block, "STAGES": plan.stages}


class ByPyTorch(NamedTuple):
    ranks: tuple[int, ...]

    def forward(self, x: Tensor, ys: Tensors, lora_as: Tensors, lora_bs: Tensors, scale: float) -> Tensor:
        low = x.new_empty((x.shape[0], sum(self.ranks)))
        for own, y, a, b in zip(low.split(self.ranks, 1), ys, lora_as, lora_bs, strict=True):
            own.addmm_(x, a.to(x.dtype).t(), beta=0, alpha=scale)
            torch.mm(own, b.to(x.dtype).t(), out=y.view(-1, y.shape[-1]))
        return low

    def input_gradient(
        self, low: Tensor, dx: Tensor | None, dys: Tensors, lora_as: Tensors, lora_bs: Tensors, scale: float
    ) -> Tensor:
        dlow = torch.empty_like(low)
        for i, (own, dy, a, b) in enumerate(
            zip(dlow.split(self.ranks, 1), dys, lora_as, lora_bs, strict=True)
        ):
            own.addmm_(dy, b.to(dy.dtype), beta=0, alpha=scale)
            if dx is not None:
                dx.view(-1, dx.shape[-1]).addmm_(own, a.to(dy.dtype), beta=min(i, 1))
        return dlow

    def parameter_gradients(
        self, low: Tensor, dlow: Tensor, x: Tensor | None, dys: Tensors, das: Any, dbs: Tensors
    ) -> None:
        for own, down, dy, da, db in zip(
            low.split(self.ranks, 1), dlow.split(self.ranks, 1), dys, das, dbs, strict=True
        ):
            matmul_into(db, dy.t(), own)
            if x is not None:
                matmul_into(da, down.t(), x)


def adapter_products(x: Tensor, ys: Tensors, lora_as: Tensors, lora_bs: Tensors) -> ByKernels | ByPyTorch:
    outputs, ranks = zip(*[b.shape for b in lora_bs], strict=True)
    for y, a, b, rank in zip(ys, lora_as, lora_bs, ranks, strict=True):
        check_shape(OP, "A", a, (rank, x.shape[1]))
        check_shape(OP, "B", b, (y.shape[-1], rank))
    if not uses_kernels(OP, x, *lora_as, *lora_bs) or x.dtype == torch.float32 or max(ranks) > MAX_RANK:
        return ByPyTorch(ranks)
    return ByKernels(describe(x.device), x.shape[1], outputs, ranks, max(power_of_two(max(ranks)), MIN_DOT))
