"""The matrix products of a group of layers, on rows and outside autograd.

All of them write to a given tensor, which also keeps autocast from changing their dtypes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import matmul_into


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


FIELDS = len(Linear._fields)


class Operands(NamedTuple):
    """What the backward pass multiplies, in the dtype of the input."""

    stacked_a: Tensor | None
    low: Tensor | None
    weights: Sequence[Tensor]
    lora_bs: Sequence[Tensor | None]

    def flat(self) -> tuple[Tensor | None, ...]:
        return self.stacked_a, self.low, *self.weights, *self.lora_bs

    @classmethod
    def from_flat(cls, tensors: Sequence[Any]) -> "Operands":
        middle = 1 + len(tensors) // 2
        return cls(tensors[0], tensors[1], tensors[2:middle], tensors[middle:])


def layers_in(tensors: Sequence[Any]) -> list[Linear]:
    return [Linear(*tensors[start : start + FIELDS]) for start in range(0, len(tensors), FIELDS)]


def gradient_dtypes(tensors: Sequence[Tensor | None], needed: Sequence[bool]) -> list[torch.dtype | None]:
    return [
        tensor.dtype if need and tensor is not None else None
        for tensor, need in zip(tensors, needed, strict=True)
    ]


def needs_input(dtypes: Sequence[torch.dtype | None], adapters_read_it: bool = True) -> bool:
    """Whether the parameters' gradients are made from the layers' input."""
    return any(dtypes[0::FIELDS]) or (adapters_read_it and any(dtypes[2::FIELDS]))


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _by_layer(stacked: Tensor | None, lora_bs: Sequence[Tensor | None], dim: int) -> Sequence[Any]:
    """Each layer's part of a tensor that spans all the adapters' ranks, or None."""
    if stacked is None or len(lora_bs) == 1:
        return [stacked] * len(lora_bs)
    parts = iter(stacked.split_with_sizes([b.shape[1] for b in lora_bs if b is not None], dim))
    return [None if b is None else next(parts) for b in lora_bs]


def start_products(
    x: Tensor, layers: Sequence[Linear], scale: float, adapter_input: Tensor | None = None
) -> tuple[list[Tensor], Operands, Callable[[], None]]:
    """The outputs, what the backward pass needs, and the call that fills the outputs."""
    dtype, n_rows = x.dtype, x.shape[0]
    lora_as = [layer.lora_a for layer in layers if layer.lora_a is not None]
    stacked_a = low = None
    if lora_as:
        stacked_a = _cast(torch.cat(lora_as) if len(lora_as) > 1 else lora_as[0], dtype)
        low = x.new_empty((n_rows, stacked_a.shape[0]))
        low.addmm_(x if adapter_input is None else adapter_input, stacked_a.t(), beta=0, alpha=scale)
    weights = [_cast(layer.weight, dtype) for layer in layers]
    lora_bs = [_cast(layer.lora_b, dtype) for layer in layers]
    outputs = [x.new_empty((n_rows, weight.shape[0])) for weight in weights]

    def fill() -> None:
        for y, layer, weight, b, own_low in zip(
            outputs, layers, weights, lora_bs, _by_layer(low, lora_bs, 1), strict=True
        ):
            # The small product goes first, so that the large one hides the cost of reading it back.
            left, right = (x, weight) if b is None else (own_low, b)
            if layer.bias is None:
                torch.mm(left, right.t(), out=y)
            else:
                torch.addmm(_cast(layer.bias, dtype), left, right.t(), out=y)
            if b is not None:
                y.addmm_(x, weight.t())

    return outputs, Operands(stacked_a, low, weights, lora_bs), fill


def low_gradient(operands: Operands, dys: Sequence[Tensor], scale: float) -> Tensor | None:
    """The gradient of x · Aᵀ."""
    if operands.low is None:
        return None
    dlow = torch.empty_like(operands.low)
    for dy, b, part in zip(dys, operands.lora_bs, _by_layer(dlow, operands.lora_bs, 1), strict=True):
        if b is not None:
            part.addmm_(dy, b, beta=0, alpha=scale)
    return dlow


def sum_of_products(pairs: Sequence[tuple[Any, Any]]) -> Tensor:
    """Pairs that hold None are left out."""
    (left, right), *others = (pair for pair in pairs if pair[0] is not None)
    total = torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))
    for left, right in others:
        total.addmm_(left, right)
    return total


def _over_rows(left: Tensor, right: Any, dtype: torch.dtype) -> Tensor:
    """leftᵀ · right. For a float32 parameter it is never rounded to 16 bits."""
    shape = left.shape[1], right.shape[1]
    result = left.new_empty(shape, dtype=dtype if dtype == torch.float32 else left.dtype)
    matmul_into(result, left.t(), right)
    return result


def parameter_gradients(
    operands: Operands, dtypes: Sequence[torch.dtype | None], dys: Sequence[Tensor], dlow: Any,
    x: Tensor | None, adapter_input: Tensor | None,
) -> list[Tensor | None]:  # fmt: skip
    """One for each field of each layer, where `dtypes` has one."""
    a_dtype = next(filter(None, dtypes[2::FIELDS]), None)
    stacked: Any = a_dtype and _over_rows(dlow, x if adapter_input is None else adapter_input, a_dtype)
    das, lows = _by_layer(stacked, operands.lora_bs, 0), _by_layer(operands.low, operands.lora_bs, 1)
    gradients: list[Any] = []
    for position, dy in enumerate(dys):
        weight, bias, a, b = dtypes[position * FIELDS : (position + 1) * FIELDS]
        gradients += (
            weight and _over_rows(dy, x, weight),
            bias and dy.sum(0, dtype=torch.float32),
            a and das[position],
            b and _over_rows(dy, lows[position], b),
        )
    return gradients


def shaped_like(rows: Tensor, like: Tensor) -> Tensor:
    # Detached, since a view made inside an autograd function may not be edited in place.
    return rows.view(*like.shape[:-1], rows.shape[1]).detach()


def flat_rows(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def apply_then_fill(function: Any, *arguments: Any) -> Any:
    """`function.apply`, whose forward leaves its last products to be done once its tensors are saved.

    Gradient checkpointing stops recomputing a layer at the last tensor saved, and so skips them.
    """
    pending: list[Callable[[], None]] = []
    result = function.apply(pending, *arguments)
    with torch.no_grad():
        pending.pop()()
    return result
