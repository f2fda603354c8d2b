"""Which row each choice of each token gets."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.launch import launch, opaque
from ...runtime.plan import Tuning, plan_tiles

COUNT = Tuning(tile_elements=4096, per_thread=32, max_block=512)
# The kernel's work is the square of the choices and the experts. Beyond so many, a sort is faster.
MOST_COUNTED = 4096


class Routing(NamedTuple):
    # [tokens, k]: each choice's row, or its complement for a choice of no expert.
    slots: Tensor
    # [experts]: where each expert's rows end.
    ends: Tensor
    # [tokens · k]: each row's choice, as token · k + which.
    order: Tensor


@triton.jit
def _keys(choices_ptr: tl.tensor, places: tl.tensor, n_rows: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The choices, with `EXPERTS` for no expert."""
    chosen = tl.load(choices_ptr + places, mask=places < n_rows, other=EXPERTS)
    return tl.where((chosen < 0) | (chosen > EXPERTS), EXPERTS, chosen).to(tl.int32)


@triton.jit(do_not_specialize=["n_rows"])
def experts_route_kernel(
    choices_ptr: tl.tensor, slots_ptr: tl.tensor, ends_ptr: tl.tensor, order_ptr: tl.tensor,
    n_rows: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A choice's row is the count of those that sort before it. An expert's end is a further choice of it."""
    n_items = n_rows + EXPERTS
    for tile in range(tl.program_id(0), tl.cdiv(n_items, ROWS), tl.num_programs(0)):
        items = tile * ROWS + tl.arange(0, ROWS)
        is_choice = items < n_rows
        keys = tl.where(is_choice, _keys(choices_ptr, items, n_rows, EXPERTS), items - n_rows)
        before = tl.zeros((ROWS, BLOCK), tl.int32)
        for start in range(0, n_rows, BLOCK):
            places = start + tl.arange(0, BLOCK)
            others = _keys(choices_ptr, places, n_rows, EXPERTS) * n_items + places
            before += (others[None, :] < (keys * n_items + items)[:, None]).to(tl.int32)
        rows = tl.sum(before, 1)
        tl.store(slots_ptr + items, tl.where(keys < EXPERTS, rows, -1 - rows), mask=is_choice)
        tl.store(order_ptr + rows, items, mask=is_choice)
        tl.store(ends_ptr + keys, rows, mask=(items >= n_rows) & (items < n_items))


@opaque("routing")
def experts_route(choices: Tensor, routing: Routing) -> None:
    n_rows, experts = choices.numel(), len(routing.ends)
    plan = plan_tiles(describe(choices.device), COUNT, COUNT.max_block)
    launch(
        experts_route_kernel, plan.programs_for_rows(n_rows + experts), plan.warps,
        choices.contiguous(), *routing, n_rows, EXPERTS=experts, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip


def route(op: str, choices: Tensor, experts: int, decoding: bool = False) -> Routing:
    """Sort the choices by expert, stably. While `decoding`, one launch stands for the sort's dozen."""
    if choices.ndim != 2 or choices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{op}: expected integers of shape [tokens, k], but got {choices.dtype} "
            f"of shape {tuple(choices.shape)}"
        )
    if decoding and choices.numel() + experts <= MOST_COUNTED:
        slots, ends = (choices.new_empty(shape, dtype=torch.int32) for shape in (choices.shape, experts))
        routing = Routing(slots, ends, choices.new_empty(choices.numel(), dtype=torch.int64))
        experts_route(choices, routing)
        return routing
    # A radix sort's passes grow with the width of its keys.
    dtype = torch.int16 if experts < 2**15 else torch.int32
    flat = choices.flatten()
    keys, order = torch.where(flat < 0, experts, flat.clamp(max=experts)).to(dtype).sort(stable=True)
    places = torch.arange(flat.shape[0], dtype=torch.int32, device=flat.device)
    slots = torch.empty_like(places).scatter_(0, order, torch.where(keys < experts, places, ~places))
    names = torch.arange(experts, dtype=dtype, device=flat.device)
    ends = torch.searchsorted(keys, names, right=True, out_int32=True)
    return Routing(slots.view(choices.shape), ends, order)
