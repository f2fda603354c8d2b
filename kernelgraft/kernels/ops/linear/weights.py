"""The formats in which a layer's weight is stored. Each knows the three matmuls with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...runtime.amax import measure_amax
from ...runtime.device import matmul_into
from ...runtime.torch_private import STOCK_LINEAR


class Weight(Protocol):
    """W, of shape [outputs, inputs]. Rows have two dimensions, and autocast has no say in a matmul."""

    @property
    def stored(self) -> Tensor:
        """The tensor that the model holds, and that may be trained."""

    @property
    def outputs(self) -> int: ...

    def operand(self, dtype: torch.dtype | None) -> Any:
        """What the methods below read, and so what is kept for the backward pass. None keeps its dtype."""

    def matrix(self, operand: Any) -> Tensor:
        """W itself."""

    def amax(self, operand: Any) -> Tensor:
        """Its largest magnitude. The device must run the kernels."""

    def output(self, operand: Any, x: Tensor, bias: Tensor | None, y: Tensor, accumulate: bool) -> None:
        """y = x · Wᵀ + bias, or y += the same."""

    def input_gradient(self, operand: Any, dy: Tensor, dx: Tensor | None) -> Tensor:
        """dy · W, added onto `dx` if there is one."""

    def gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        """dyᵀ · x."""


class Dense(NamedTuple):
    """A matrix in float32 or 16 bits. Its matmuls are PyTorch's. Experts have a stack of them."""

    stored: Tensor

    @property
    def outputs(self) -> int:
        return self.stored.shape[-2]

    def operand(self, dtype: torch.dtype | None) -> Tensor:
        return self.stored if dtype in (None, self.stored.dtype) else self.stored.to(dtype)

    def matrix(self, operand: Tensor) -> Tensor:
        return operand.contiguous()

    def amax(self, operand: Tensor) -> Tensor:
        return measure_amax(operand.contiguous())

    def output(self, operand: Tensor, x: Tensor, bias: Tensor | None, y: Tensor, accumulate: bool) -> None:
        if accumulate:
            (y if bias is None else y.add_(bias)).addmm_(x, operand.t())
        else:
            STOCK_LINEAR(x, operand, None if bias is None else bias.to(y.dtype), out=y)  # type: ignore[call-arg]

    def input_gradient(self, operand: Tensor, dy: Tensor, dx: Tensor | None) -> Tensor:
        return dy.mm(operand) if dx is None else dx.addmm_(dy, operand)

    def gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        if self.stored.dtype != torch.float32 or dy.dtype == torch.float32:
            return dy.t().mm(x)
        (gradient,) = empty_gradients([self.stored], dy.dtype)
        matmul_into(gradient, dy.t(), x)
        return gradient


def empty_gradients(parameters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Allocate gradients for matmuls in `dtype`. A float32 parameter's is never rounded to 16 bits."""
    gradients: tuple[Tensor, ...] = ()
    for parameter in parameters:
        own = torch.float32 if parameter.dtype == torch.float32 else dtype
        gradients += (torch.empty_like(parameter, dtype=own, memory_format=torch.contiguous_format),)
    return gradients
