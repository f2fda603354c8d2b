"""The matmuls of a group's adapters: by our kernels, or by PyTorch where those would not gain.

Every tensor is contiguous. Rows have two dimensions, except that outputs may have any leading ones.
A matmul fills its output, or with `accumulate` adds onto it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import Device, describe, matmul_into, uses_kernels, without_autocast
from ...runtime.launch import launch
from . import kernels
from .group import Group
from .layout import LoRALayout, layout_of, tunings
from .parts import Saved
from .weights import empty_gradients

OP = "a LoRA layer"
MAX_RANK, MAX_ADAPTERS = 64, 3

Tensors = Sequence[Tensor]


class ByKernels(NamedTuple):
    layout: LoRALayout
    scales: tuple[float, ...]

    def down(self, saved: Saved, x: Tensor) -> list[Tensor]:
        """scale · dropout(x) · Aᵀ."""
        layout, n_rows = self.layout, x.shape[0]
        plan, sizes, blocks, _ = layout.down
        tiles = -(-n_rows // plan.rows)
        splits = layout.down.splits(tiles, blocks)
        low = x.new_empty((layout.adapters, n_rows, layout.rank))
        parts = x.new_empty((splits, *low.shape), dtype=torch.float32)
        tensors = x, parts, tuple(saved.lora_as), tuple(saved.masks) or None
        programs = min(tiles * splits, plan.max_programs)
        launch(kernels.lora_down_kernel, programs, plan.warps, *tensors, self.scales, n_rows, splits, **sizes)
        plan, sizes, _, _ = layout.down_sum
        programs = min(-(-low.numel() // plan.block), plan.max_programs)
        launch(kernels.lora_down_sum_kernel, programs, plan.warps, low, parts, n_rows, splits, **sizes)
        return [low]

    def up(self, saved: Saved, ys: Tensors, accumulate: bool) -> None:
        """low · Bᵀ."""
        (plan, sizes, blocks, _), (low,) = self.layout.up, saved.lows
        items = -(-low.shape[1] // plan.rows) * blocks
        launch(
            kernels.lora_up_kernel, min(items, plan.max_programs), plan.warps,
            low, tuple(ys), tuple(saved.lora_bs), low.shape[1], items, ACCUMULATE=accumulate, **sizes,
        )  # fmt: skip

    def up_gradients(self, saved: Saved, dys: Tensors, trains: bool) -> tuple[Tensors, Tensors]:
        """The gradients of the `lows`, and if the adapters are trained, of the Bs."""
        layout, (low,) = self.layout, saved.lows
        (plan, sizes, blocks, _), n_rows = layout.up_gradient, low.shape[1]
        splits = layout.up_gradient.splits(blocks, -(-n_rows // plan.rows))
        parts = (
            low.new_empty((blocks, n_rows, layout.rank), dtype=torch.float32),
            low.new_empty(splits * layout.b_size, dtype=torch.float32) if trains else None,
        )
        items = blocks * splits
        launch(
            kernels.lora_up_gradient_kernel, min(items, plan.max_programs), plan.warps,
            low, *parts, tuple(dys), tuple(saved.lora_bs), self.scales, n_rows, splits, items, **sizes,
        )  # fmt: skip
        dlow, dbs = torch.empty_like(low), empty_gradients(saved.lora_bs, low.dtype) if trains else ()
        plan, sizes, blocks, _ = layout.up_gradient_sum
        items = layout.adapters * -(-n_rows * layout.rank // plan.block) + trains * blocks
        launch(
            kernels.lora_up_gradient_sum_kernel, min(items, plan.max_programs), plan.warps,
            dlow, *parts, dbs or None, n_rows, splits, items, **sizes,
        )  # fmt: skip
        return [dlow], dbs

    def input_gradient(self, saved: Saved, dlows: Tensors, dx: Tensor, accumulate: bool) -> None:
        (plan, sizes, blocks, _), n_rows = self.layout.input_gradient, dx.shape[0]
        programs = min(-(-n_rows // plan.rows) * blocks, plan.max_programs)
        launch(
            kernels.lora_input_gradient_kernel, programs, plan.warps, dlows[0], dx, tuple(saved.lora_as),
            tuple(saved.masks) or None, n_rows, ACCUMULATE=accumulate, **sizes,
        )  # fmt: skip

    def down_gradients(self, saved: Saved, dlows: Tensors, x: Tensor) -> Tensors:
        """The gradients of the As."""
        layout, das = self.layout, empty_gradients(saved.lora_as, x.dtype)
        (plan, sizes, blocks, _), n_rows = layout.down_gradient, x.shape[0]
        splits = layout.down_gradient.splits(blocks, -(-n_rows // plan.rows))
        parts = x.new_empty(splits * layout.a_size, dtype=torch.float32)
        launch(
            kernels.lora_down_gradient_kernel, min(blocks * splits, plan.max_programs), plan.warps,
            dlows[0], x, parts, tuple(saved.masks) or None, n_rows, splits, **sizes,
        )  # fmt: skip
        plan, sizes, blocks, _ = layout.down_gradient_sum
        kernel, programs = kernels.lora_down_gradient_sum_kernel, min(blocks, plan.max_programs)
        launch(kernel, programs, plan.warps, parts, das, splits, blocks, **sizes)
        return das


class ByPyTorch(NamedTuple):
    scales: tuple[float, ...]
    dtypes: tuple[torch.dtype, ...]

    def _input(self, saved: Saved, index: int, x: Tensor) -> Tensor:
        mask, x = _mask(saved, index), x.to(self.dtypes[index])
        return x if mask is None else x * mask

    def _scaled(self, index: int, left: Tensor, right: Tensor) -> Tensor:
        term = left.new_empty((left.shape[0], right.shape[1]))
        return term.addmm_(left, right.to(left.dtype), beta=0, alpha=self.scales[index])

    def down(self, saved: Saved, x: Tensor) -> list[Tensor]:
        return [self._scaled(i, self._input(saved, i, x), a.t()) for i, a in enumerate(saved.lora_as)]

    def up(self, saved: Saved, ys: Tensors, accumulate: bool) -> None:
        for y, low, b in zip(ys, saved.lows, saved.lora_bs, strict=True):
            _matmul_into(y.view(-1, y.shape[-1]), low, b.to(low.dtype).t(), None, accumulate)

    def up_gradients(self, saved: Saved, dys: Tensors, trains: bool) -> tuple[Tensors, Tensors]:
        dlows: list[Tensor] = []
        dbs: list[Tensor] = []
        for index, (dtype, b) in enumerate(zip(self.dtypes, saved.lora_bs, strict=True)):
            dy = dys[index].to(dtype)
            dlows.append(self._scaled(index, dy, b))
            if trains:
                dbs += empty_gradients([b], dtype)
                matmul_into(dbs[-1], dy.t(), saved.lows[index])
        return dlows, dbs

    def input_gradient(self, saved: Saved, dlows: Tensors, dx: Tensor, accumulate: bool) -> None:
        for index, (dlow, a) in enumerate(zip(dlows, saved.lora_as, strict=True)):
            _matmul_into(dx, dlow, a.to(dlow.dtype), _mask(saved, index), accumulate or index > 0)

    def down_gradients(self, saved: Saved, dlows: Tensors, x: Tensor) -> Tensors:
        das: list[Tensor] = []
        for index, (dlow, a) in enumerate(zip(dlows, saved.lora_as, strict=True)):
            das += empty_gradients([a], dlow.dtype)
            matmul_into(das[-1], dlow.t(), self._input(saved, index, x))
        return das


def _mask(saved: Saved, index: int) -> Tensor | None:
    return saved.masks[index] if saved.masks else None


def _matmul_into(out: Tensor, left: Tensor, right: Tensor, mask: Tensor | None, accumulate: bool) -> None:
    if mask is None and out.dtype == left.dtype:
        return matmul_into(out, left, right, accumulate=accumulate)
    with without_autocast(left):
        term = left @ right if mask is None else (left @ right).mul_(mask)
    (out.add_ if accumulate else out.copy_)(term)


def matmuls_for(group: Group, x: Tensor, saved: Saved) -> ByKernels | ByPyTorch:
    signatures = []
    for position, (a, b, scale, dropout, dtype) in group.adapters.items():
        signatures.append((a.shape, b.shape, group.widths[position], scale, dropout, dtype or x.dtype))
    device = describe(x.device) if uses_kernels(OP, x, *saved.lora_as, *saved.lora_bs) else None
    return _matmuls(device, tunings(), x.dtype, x.shape[-1], *signatures)


@functools.lru_cache(maxsize=1024)
def _matmuls(
    device: Device | None, tunings: object, dtype: torch.dtype, width: int, *signatures: tuple[Any, ...]
) -> ByKernels | ByPyTorch:
    """Choose our kernels for 16-bit matmuls of a small rank, with dropout on all adapters or on none.

    They gain only on tensor cores. `tunings` only keys the cache, for whoever tries others.
    """
    a_shapes, b_shapes, outputs, scales, dropouts, dtypes = zip(*signatures, strict=True)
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
    if device is None or not device.fast_dots or not alike or not small:
        return ByPyTorch(scales, dtypes)
    return ByKernels(layout_of(device, width, outputs, ranks, any(dropouts)), scales)
