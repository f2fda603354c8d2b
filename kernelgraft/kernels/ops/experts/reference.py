"""The experts in plain PyTorch.

The loops over experts read the rows' ends on the host. They are custom ops, so that a tracer sees one node.
"""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from ...runtime.rows import upcast
from .. import swiglu


def gather_reference(x: Tensor, slots: Tensor) -> Tensor:
    copies = torch.where(slots[..., None] >= 0, x[:, None], 0).flatten(0, 1)
    return copies[torch.where(slots < 0, ~slots, slots).flatten().argsort()]


def sum_reference(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    chosen = torch.where(slots[..., None] >= 0, upcast(rows)[slots.clamp(min=0)], 0)
    return (chosen * weights[..., None]).sum(1).to(rows.dtype)


def _spans(ends: Tensor) -> Iterator[slice]:
    return starmap(slice, pairwise([0, *ends.tolist()]))


@torch.library.custom_op("kernelgraft_reference::matmul", mutates_args=())
def _matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each row times the transpose of its expert's matrix."""
    out = rows.new_zeros((len(rows), matrices.shape[1]))
    for matrix, own in zip(matrices, _spans(ends), strict=True):
        torch.mm(rows[own], matrix.T, out=out[own])
    return out


@torch.library.custom_op("kernelgraft_reference::outer_matmul", mutates_args=())
def _outer_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """leftᵀ · right, over the rows of each expert."""
    out = left.new_empty((len(ends), left.shape[1], right.shape[1]))
    for matrix, own in zip(out, _spans(ends), strict=True):
        torch.mm(left[own].T, right[own], out=matrix)
    return out


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, ends = ctx.saved_tensors
    drows = _matmul(dy, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    return drows, _outer_matmul(dy, rows, ends) if ctx.needs_input_grad[1] else None, None


def _outer_matmul_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return _matmul(right, dy, ends), _matmul(left, dy.mT, ends), None


_matmul.register_fake(lambda rows, matrices, _: rows.new_empty((rows.shape[0], matrices.shape[1])))
_matmul.register_autograd(_matmul_gradients, setup_context=_save_inputs)
_outer_matmul.register_fake(
    lambda left, right, ends: left.new_empty((ends.shape[0], left.shape[1], right.shape[1]))
)
_outer_matmul.register_autograd(_outer_matmul_gradients, setup_context=_save_inputs)


def _layer(rows: Tensor, weight: Any, bias: Any, a: Any, b: Any, scale: float, ends: Tensor) -> Tensor:
    y = _matmul(rows, (weight if isinstance(weight, Tensor) else weight.reference()).to(rows.dtype), ends)
    if bias is not None:
        y = y + _matmul(rows.new_ones((rows.shape[0], 1)), bias.to(rows.dtype)[..., None], ends)
    if a is not None:
        y = y + _matmul(_matmul(rows, a.to(rows.dtype), ends) * scale, b.to(rows.dtype), ends)
    return y


def up_reference(
    x: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, scale: float, slots: Tensor, ends: Tensor, *_: Any
) -> Tensor:
    return _layer(gather_reference(x, slots), weight, bias, a, b, scale, ends)


def down_reference(
    x: Tensor, router_weights: Tensor, how: swiglu.Activation,
    weight: Tensor, bias: Any, a: Any, b: Any, scale: float, slots: Tensor, ends: Tensor, *_: Any,
) -> Tensor:  # fmt: skip
    rows = _layer(swiglu.reference(x, how=how), weight, bias, a, b, scale, ends)
    return sum_reference(rows, slots, router_weights)
