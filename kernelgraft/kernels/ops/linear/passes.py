"""The forward and backward pass of a group of layers, outside autograd.

A group's tensors are one flat sequence, a `Linear` after another. This is a small step's hottest host code,
so it makes as few calls to PyTorch as it can.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import matmul_into, without_autocast
from .adapters import adapter_products


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


FIELDS = len(Linear._fields)


def flat_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


class Group:
    """What one call keeps between its passes, apart from tensors."""

    def __init__(self, parameters: Sequence[Any], needed: Sequence[bool], scale: float) -> None:
        self.needed, self.scale = needed, scale
        self.weight_dtypes = [weight.dtype for weight in parameters[::FIELDS]]
        self.adapted = [i for i, a in enumerate(parameters[2::FIELDS]) if a is not None]
        self.trains_weights, self.trains_as = True in needed[::FIELDS], True in needed[2::FIELDS]

    def forward(
        self, x: Tensor, leading: Sequence[int], parameters: Sequence[Any], adapter_input: Tensor
    ) -> tuple[list[Tensor], list[Any], Callable[[], None]]:
        """The outputs, what to save for the backward pass, and the call that completes the outputs."""
        dtype, biases = x.dtype, parameters[1::FIELDS]
        weights = [weight if weight.dtype == dtype else weight.to(dtype) for weight in parameters[::FIELDS]]
        ys = [x.new_empty((*leading, weight.shape[0])) for weight in weights]
        saved: list[Any] = [*weights]
        if self.adapted:
            lora_as = [parameters[i * FIELDS + 2].contiguous() for i in self.adapted]
            lora_bs = [parameters[i * FIELDS + 3].contiguous() for i in self.adapted]
            own = [ys[i] for i in self.adapted]
            self.products = adapter_products(x, own, lora_as, lora_bs)
            # The small products go first, so that the large ones hide the cost of reading them back.
            low = self.products.forward(adapter_input, own, lora_as, lora_bs, self.scale)
            saved += low, *lora_as, *lora_bs

        def complete() -> None:
            for i, y in enumerate(ys):
                rows, bias = y if y.ndim == 2 else y.view(-1, y.shape[-1]), biases[i]
                if i in self.adapted:
                    (rows if bias is None else rows.add_(bias)).addmm_(x, weights[i].t())
                else:
                    torch._C._nn.linear(x, weights[i], bias if bias is None else bias.to(dtype), out=rows)  # type: ignore[call-arg]

        return ys, saved, complete

    def input_gradients(
        self, saved: Sequence[Tensor], dys: Sequence[Tensor], needs_dx: bool, dadapter_input: Any = False
    ) -> tuple[Any, Tensor | None]:
        """The gradients of `x` and of `low`. Adapters with their own input fill `dadapter_input`."""
        dx = dlow = None
        if self.adapted:
            low, *matrices = saved[len(dys) :]
            if dadapter_input is False:
                dx = dadapter_input = low.new_empty((low.shape[0], saved[0].shape[1])) if needs_dx else None
            count, own = len(self.adapted), [dys[i] for i in self.adapted]
            dlow = self.products.input_gradient(
                low, dadapter_input, own, matrices[:count], matrices[count:], self.scale
            )
        if needs_dx:
            for dy, weight in zip(dys, saved, strict=False):
                dx = _product(dy, weight) if dx is None else dx.addmm_(dy, weight)
        return dx, dlow

    def parameter_gradients(
        self, saved: Sequence[Tensor], dys: Sequence[Tensor], dlow: Any, x: Any, adapter_input: Any
    ) -> list[Tensor | None]:
        needed = self.needed
        gradients: list[Tensor | None] = [None] * len(needed)
        for i, dy in enumerate(dys):
            if needed[i * FIELDS] and self.weight_dtypes[i] != torch.float32:
                gradients[i * FIELDS] = _product(dy.t(), x)
            elif needed[i * FIELDS]:
                gradients[i * FIELDS] = wide = dy.new_empty(saved[i].shape, dtype=torch.float32)
                matmul_into(wide, dy.t(), x)
            if needed[i * FIELDS + 1]:
                gradients[i * FIELDS + 1] = dy.sum(0, dtype=torch.float32)
        if self.trains_as or True in needed[3::FIELDS]:
            (low, *matrices), count = saved[len(dys) :], len(self.adapted)
            das = [_gradient_for(a, low) if self.trains_as else None for a in matrices[:count]]
            dbs = [_gradient_for(b, low) for b in matrices[count:]]
            own, adapter_input = [dys[i] for i in self.adapted], adapter_input if self.trains_as else None
            self.products.parameter_gradients(low, dlow, adapter_input, own, das, dbs)
            for i, da, db in zip(self.adapted, das, dbs, strict=True):
                gradients[i * FIELDS + 2] = da if needed[i * FIELDS + 2] else None
                gradients[i * FIELDS + 3] = db if needed[i * FIELDS + 3] else None
        return gradients


def _product(left: Tensor, right: Tensor) -> Tensor:
    # The backward pass may run under an autocast that the forward pass did not.
    if not torch._C._is_any_autocast_enabled():
        return left.mm(right)
    with without_autocast(left):
        return left.mm(right)


def _gradient_for(parameter: Tensor, rows: Tensor) -> Tensor:
    """A float32 parameter's gradient is never rounded to 16 bits."""
    return torch.empty_like(
        parameter, dtype=torch.float32 if parameter.dtype == torch.float32 else rows.dtype
    )
