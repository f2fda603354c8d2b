"""The glue around a mixture of experts' grouped matmuls, with no wait for the device and no atomics.

Token t's k-th choice has the row slots[t, k] among the rows sorted by expert.

gather:  rows[slots[t, k]] = x[t]
sum:     y[t] = Σₖ weights[t, k] · rows[slots[t, k]]

Each is the other's gradient. A choice of no expert has a negative slot: its row, ~slot, holds zeros and is
never read.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.device import describe, uses_kernels
from ..runtime.jit import load, locate_block, store, tile_rows
from ..runtime.launch import launch, opaque, refuse_double_backward
from ..runtime.plan import Tuning, ceil_div, plan_tiles, power_of_two
from ..runtime.rows import as_rows, check_shape, dense, empty_rows, widened
from ..runtime.torch_private import assert_on_device, version_of

SPREAD = Tuning(tile_elements=512, per_thread=16, max_block=512)
COLLECT = Tuning(tile_elements=1024, per_thread=8, max_block=1024)

# An attribute of the tensor that `sort_by_expert` returns. Views and results of ops do not inherit it.
SORTED = "kernelgraft_sorted_by_expert"


def gather_reference(x: Tensor, slots: Tensor) -> Tensor:
    copies = torch.where(slots[..., None] >= 0, x[:, None], 0).flatten(0, 1)
    return copies[torch.where(slots < 0, ~slots, slots).flatten().argsort()]


def sum_reference(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    chosen = torch.where(slots[..., None] >= 0, widened(rows)[slots.clamp(min=0)], 0)
    return (chosen * weights[..., None]).sum(1).to(rows.dtype)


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
        experts_spread_kernel, plan.programs(plan.row_tiles(n_tokens)), plan.warps, *as_rows(x),
        slots.contiguous(), dense(weights), out, *as_rows(rows), dweights, n_tokens,
        PADDED=power_of_two(choices), WIDTH=width, CHOICES=choices, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip


@opaque("y")
def experts_collect(rows: Tensor, slots: Tensor, weights: Tensor | None, y: Tensor) -> None:
    (n_tokens, choices), width = slots.shape, y.shape[1]
    plan = plan_tiles(describe(y.device), COLLECT, width)
    tiles = plan.row_tiles(n_tokens) * ceil_div(width, plan.block)
    launch(
        experts_collect_kernel, plan.programs(tiles), plan.warps, *as_rows(rows), slots.contiguous(),
        dense(weights), y, n_tokens, tiles, WIDTH=width, CHOICES=choices, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip


class GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor) -> Tensor:
        rows = x.new_empty((slots.numel(), x.shape[1]))
        experts_spread(x, slots, None, rows, None, None)
        ctx.save_for_backward(slots)
        ctx.materialize_grads = False
        return rows

    @staticmethod
    def backward(ctx: Any, drows: Tensor | None) -> tuple[Tensor | None, None]:
        refuse_double_backward("gather_by_expert")
        if drows is None:
            return None, None
        (slots,) = ctx.saved_tensors
        dx = drows.new_empty((slots.shape[0], drows.shape[1]))
        experts_collect(drows, slots, None, dx)
        return dx, None


class SumFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        y = rows.new_empty((slots.shape[0], rows.shape[1]))
        experts_collect(rows, slots, weights, y)
        ctx.save_for_backward(rows if weights.requires_grad else None, slots, weights)
        ctx.materialize_grads = False
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None, Tensor | None]:
        refuse_double_backward("sum_from_experts")
        if dy is None:
            return None, None, None
        rows, slots, weights = ctx.saved_tensors
        drows = dy.new_empty((slots.numel(), dy.shape[1])) if ctx.needs_input_grad[0] else None
        dweights = empty_rows(weights) if ctx.needs_input_grad[2] else None
        experts_spread(dy, slots, weights, drows, rows, dweights)
        return drows, None, dweights


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots for `choices`, [tokens, k], and where each expert's rows end, as `F.grouped_mm` wants it.

    A choice outside 0 to `experts` − 1 stands for no expert, as under expert parallelism.
    """
    if choices.ndim != 2 or choices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"sort_by_expert: expected integers of shape [tokens, k], but got {choices.dtype} "
            f"of shape {tuple(choices.shape)}"
        )
    # A radix sort's passes grow with the width of its keys.
    dtype = torch.int16 if experts < 2**15 else torch.int32
    flat = choices.flatten()
    keys, order = torch.where(flat < 0, experts, flat.clamp(max=experts)).to(dtype).sort(stable=True)
    places = torch.arange(flat.shape[0], dtype=torch.int32, device=flat.device)
    slots = torch.empty_like(places).scatter_(0, order, torch.where(keys < experts, places, ~places))
    names = torch.arange(experts, dtype=dtype, device=flat.device)
    slots = slots.view(choices.shape)
    setattr(slots, SORTED, _edits(slots))
    return slots, torch.searchsorted(keys, names, right=True, out_int32=True)


def _check(op: str, name: str, tensor: Tensor, slots: Tensor, one_row_per_slot: bool) -> None:
    if slots.ndim != 2 or slots.shape[1] == 0 or slots.dtype != torch.int32 or slots.device != tensor.device:
        raise ValueError(f"{op}: the slots must come from sort_by_expert, on the device of {name}")
    rows = slots.numel() if one_row_per_slot else slots.shape[0]
    if tensor.ndim != 2 or tensor.shape[0] != rows:
        raise ValueError(f"{op}: expected {name} of shape [{rows}, width], but got {tuple(tensor.shape)}")


def _edits(slots: Tensor) -> int:
    """How often `slots` has been changed in place, where PyTorch counts that."""
    return 0 if torch.compiler.is_compiling() or slots.is_inference() else version_of(slots)


def _each_row_once(op: str, slots: Tensor) -> Tensor:
    """`slots`, if they name every row once. Others would leave rows unwritten, or reach beyond them.

    On an accelerator and under `torch.compile` the device does the check, so the host never waits.
    """
    if getattr(slots, SORTED, None) == _edits(slots):
        return slots
    n_rows = slots.numel()
    places = torch.where(slots < 0, ~slots, slots).flatten().long().clamp(max=n_rows)
    # There are as many slots as rows, so no row is named twice if none is left out.
    valid = slots.new_zeros(n_rows + 1).index_fill(0, places, 1)[:n_rows].all()
    message = (
        f"{op}: the slots must name each of the rows once. "
        "Pass what sort_by_expert returns, not the experts' indices"
    )
    if not slots.is_cpu or torch.compiler.is_compiling():
        assert_on_device(valid, message)
    elif not valid:
        raise ValueError(message)
    return slots


def gather_by_expert(x: Tensor, slots: Tensor) -> Tensor:
    """[tokens, width] to [tokens · k, width]: a copy of each token for each choice, sorted by expert."""
    _check("gather_by_expert", "x", x, slots, one_row_per_slot=False)
    slots = _each_row_once("gather_by_expert", slots)
    if uses_kernels("gather_by_expert", x):
        return GatherFunction.apply(x, slots)
    return gather_reference(x, slots)


def sum_from_experts(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """[tokens · k, width] back to [tokens, width]: each token's rows, times its `weights`, added up."""
    _check("sum_from_experts", "rows", rows, slots, one_row_per_slot=True)
    check_shape("sum_from_experts", "weights", weights, slots.shape)
    slots = _each_row_once("sum_from_experts", slots)
    if uses_kernels("sum_from_experts", rows, weights):
        return SumFunction.apply(rows, slots, weights)
    return sum_reference(rows, slots, weights)


class GatherByExpert(nn.Module):
    """`gather_by_expert` as a module."""

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        return gather_by_expert(x, slots)


class SumFromExperts(nn.Module):
    """`sum_from_experts` as a module."""

    def forward(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        return sum_from_experts(rows, slots, weights)
