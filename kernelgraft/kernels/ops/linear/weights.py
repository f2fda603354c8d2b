"""The formats in which a layer's weight is stored. Each can give it as a matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...runtime.amax import measure_amax


class Weight(Protocol):
    """W, of shape [outputs, inputs]."""

    @property
    def stored(self) -> Tensor:
        """The tensor that the model holds, and that may be trained."""

    @property
    def outputs(self) -> int: ...

    def operand(self, dtype: torch.dtype | None) -> Any:
        """What the methods below read, and so what is kept for the backward pass. None keeps its dtype."""

    def matrix(self, operand: Any, dtype: torch.dtype | None = None) -> Tensor:
        """W itself, in the `dtype` for which the operand was made."""

    def amax(self, operand: Any) -> Tensor:
        """Its largest magnitude. The device must run the kernels."""


class Dense(NamedTuple):
    """A matrix in float32 or 16 bits. Experts have a stack of them."""

    stored: Tensor

    @property
    def outputs(self) -> int:
        return self.stored.shape[-2]

    def operand(self, dtype: torch.dtype | None) -> Tensor:
        return self.stored if dtype in (None, self.stored.dtype) else self.stored.to(dtype)

    def matrix(self, operand: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return operand

    def amax(self, operand: Tensor) -> Tensor:
        return measure_amax(operand.contiguous())


def empty_gradients(parameters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Allocate gradients for matmuls in `dtype`. A float32 parameter's is never rounded to 16 bits."""
    gradients: tuple[Tensor, ...] = ()
    for parameter in parameters:
        own = torch.float32 if parameter.dtype == torch.float32 else dtype
        gradients += (torch.empty_like(parameter, dtype=own, memory_format=torch.contiguous_format),)
    return gradients
