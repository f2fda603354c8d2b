"""The experts' MLP, which is internal, and the public gather and sum around a matmul of one's own.

The MLP's parts are a dense one's, where each tensor has the experts as a further, first dimension. Their
adapters have no dropout. It computes in the dtype of its input. A 4-bit weight is dequantised for a group of
experts at a time, or while decoding in registers, for the chosen experts alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.device import uses_kernels
from ...runtime.rows import check_shape
from ...runtime.torch_private import assert_on_device, version_of
from .. import swiglu
from ..linear.four_bit import FourBit
from ..linear.parts import GatedMLP, Linear
from .activation import UNCHANGED
from .autograd import DownFunction, GatherFunction, SumFunction, UpFunction
from .layout import is_decoding
from .reference import down_reference, gather_reference, sum_reference, up_reference
from .routing import route

OP = "a block of experts"
# An attribute of the tensor that `sort_by_expert` returns. Views and results of ops do not inherit it.
SORTED = "kernelgraft_sorted_by_expert"
# The kernels find an element of one expert's matrix in 32 bits.
MOST_ELEMENTS = 2**31 - 1


def gated_experts(x: Tensor, choices: Tensor, weights: Tensor, mlp: GatedMLP) -> Tensor:
    """Run gated experts on `x`, [tokens, width], by `choices` and `weights`, [tokens, k]."""
    if mlp.up is not None:
        raise ValueError(f"{OP}: gate and up must be one layer")
    return _experts(x, choices, weights, mlp.gate, None, mlp.activation, mlp.down)


def ungated_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: Linear,
    activation: Callable[[Tensor], Tensor],
    down: Linear,
) -> Tensor:
    """Run experts with any `activation` that keeps the rows' shape and treats each row alone."""
    return _experts(x, choices, weights, up, activation, UNCHANGED, down)


def _matrices(layer: Linear) -> Any:
    return layer.weight if isinstance(layer.weight, FourBit) else layer.weight.stored


def _checked(layer: Linear, experts: int, outputs: int, width: int, x: Tensor) -> tuple[Any, Any, Any, Any]:
    """Check the layer's shapes, and return its weight, bias, A and B."""
    weight, bias, adapter = _matrices(layer), layer.bias, layer.adapter
    check_shape(OP, "a weight", weight, (experts, outputs, width))
    check_shape(OP, "a bias", bias, (experts, outputs))
    if outputs * width > MOST_ELEMENTS:
        raise ValueError(f"{OP}: an expert's matrix may have at most {MOST_ELEMENTS:,} elements")
    if isinstance(weight, FourBit):
        weight.check_size()
        if (outputs if weight.transposed else width) % weight.block:
            raise ValueError(f"{OP}: a 4-bit weight's rows must be whole blocks of {weight.block}")
        if not weight.stored.device == weight.scales.device == x.device:
            raise ValueError(f"{OP}: a 4-bit weight's codes and scales must be on {x.device}, as x is")
    if adapter is None:
        return weight, bias, None, None
    if adapter.dropout:
        raise ValueError(f"{OP}: an adapter cannot have dropout")
    rank = adapter.b.shape[-1]
    check_shape(OP, "A", adapter.a, (experts, rank, width))
    check_shape(OP, "B", adapter.b, (experts, outputs, rank))
    return weight, bias, adapter.a, adapter.b


def _scale(layer: Linear) -> float:
    return 1.0 if layer.adapter is None else float(layer.adapter.scale)


def _experts(
    x: Tensor, choices: Tensor, weights: Tensor,
    up: Linear, called: Callable[[Tensor], Tensor] | None, fused: swiglu.Activation, down: Linear,
) -> Tensor:  # fmt: skip
    if x.ndim != 2 or len(_matrices(down).shape) != 3:
        raise ValueError(f"{OP}: expected x of shape [tokens, width], and a matrix for each expert")
    experts, outputs, inner = _matrices(down).shape
    first = _checked(up, experts, inner * (1 if fused.packing == swiglu.NO_UP else 2), x.shape[1], x)
    last = _checked(down, experts, outputs, inner, x)
    if (
        choices.ndim != 2
        or choices.shape[0] != x.shape[0]
        or not choices.shape[1]
        or choices.device != x.device
    ):
        raise ValueError(f"{OP}: expected choices of shape [{x.shape[0]}, k], on the device of x")
    check_shape(OP, "weights", weights, choices.shape)
    launches = uses_kernels(OP, x, weights, *[each for each in (*first, *last) if isinstance(each, Tensor)])
    run_up, run_down = (UpFunction.apply, DownFunction.apply) if launches else (up_reference, down_reference)
    # Inside an autograd function, gradients are always off.
    grad_enabled, decoding = torch.is_grad_enabled(), launches and is_decoding(x.shape[0])
    routing = route(OP, choices, experts, decoding)
    rows = run_up(x, *first, _scale(up), *routing, grad_enabled, decoding)
    if called is not None:
        shape, rows = rows.shape, called(rows).to(x.dtype)
        check_shape(OP, "the activation's output", rows, shape)
    return run_down(rows, weights, fused, *last, _scale(down), *routing, grad_enabled, decoding)


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots for `choices`, [tokens, k], and where each expert's rows end, as `F.grouped_mm` wants it.

    A choice outside 0 to `experts` − 1 stands for no expert, as under expert parallelism.
    """
    slots, ends, _ = route("sort_by_expert", choices, experts)
    setattr(slots, SORTED, _edits(slots))
    return slots, ends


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

    On an accelerator and under `torch.compile` the device does the check, so there is no host sync.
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
    run = GatherFunction.apply if uses_kernels("gather_by_expert", x) else gather_reference
    return run(x, slots)


def sum_from_experts(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """[tokens · k, width] back to [tokens, width]: each token's rows, times its `weights`, added up."""
    _check("sum_from_experts", "rows", rows, slots, one_row_per_slot=True)
    check_shape("sum_from_experts", "weights", weights, slots.shape)
    slots = _each_row_once("sum_from_experts", slots)
    run = SumFunction.apply if uses_kernels("sum_from_experts", rows, weights) else sum_reference
    return run(rows, slots, weights)


class GatherByExpert(nn.Module):
    """`gather_by_expert` as a module."""

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        return gather_by_expert(x, slots)


class SumFromExperts(nn.Module):
    """`sum_from_experts` as a module."""

    def forward(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        return sum_from_experts(rows, slots, weights)
