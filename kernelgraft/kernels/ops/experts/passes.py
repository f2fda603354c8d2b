"""The matmuls of one layer of the experts, outside autograd: by our kernels, or by PyTorch's if it wins."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.plan import MIN_DOT
from ..linear.four_bit import FourBit
from . import layout
from .matmul import experts_gradient, experts_matmul, is_transposed, launch_matmul
from .permute import experts_spread
from .routing import Routing

# What PyTorch's kernel asks of addresses and strides, in bytes, and the fewest experts that it refuses.
ALIGNMENT, TOO_MANY_EXPERTS = 16, 1024


class Operands(NamedTuple):
    """Something for each of a layer's tensors, or None."""

    weight: Any
    bias: Any
    a: Any
    b: Any


def operands_of(dtype: torch.dtype, weight: Any, bias: Tensor | None, *factors: Tensor | None) -> Operands:
    """The matrices in `dtype`, each contiguous or the transpose of that. A 4-bit weight stays as it is."""

    def packed(matrices: Any) -> Any:
        if not isinstance(matrices, Tensor):
            return matrices
        if is_transposed(matrices):
            return matrices.to(dtype)
        return matrices.to(dtype, memory_format=torch.contiguous_format).contiguous()

    return Operands(packed(weight), bias, *map(packed, factors))


def gradient_dtypes(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    """The dtype into which each tensor's gradient is summed, or None if it is not trained."""
    return tuple(x.dtype if x is not None and x.requires_grad else None for x in tensors)


class Rows:
    """A contiguous tensor with the rows. Given a routing it has the tokens, and stands for their rows."""

    def __init__(self, tensor: Any, routing: Routing | None = None) -> None:
        self.tensor, self.routing = tensor, routing

    @property
    def order(self) -> Tensor | None:
        return None if self.routing is None else self.routing.order

    def gathered(self) -> Tensor:
        """The rows themselves, which later matmuls then read too."""
        if self.routing is not None:
            rows = self.tensor.new_empty((self.routing.order.shape[0], self.tensor.shape[1]))
            experts_spread(self.tensor, self.routing.slots, None, rows, None, None)
            self.tensor, self.routing = rows, None
        return self.tensor


def _is_aligned(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.data_ptr() % ALIGNMENT == 0


def _pytorch_takes(weight: Tensor) -> bool:
    experts, *sides = weight.shape
    return (
        weight.dtype == torch.bfloat16
        and experts < TOO_MANY_EXPERTS
        and all(side >= layout.BY_PYTORCH.narrowest and 2 * side % ALIGNMENT == 0 for side in sides)
        and _is_aligned(weight)
    )


class GroupedLayer:
    """y = x · Wᵀ + low · Bᵀ + bias, where low = scale · x · Aᵀ, with the tensors of each row's expert."""

    def __init__(self, operands: Operands, scale: float, routing: Routing, decoding: bool = False) -> None:
        self.weight, self.bias, self.a, self.b = operands
        self.scale, self.routing, self.decoding = scale, routing, decoding
        self.n_rows, self.choices = routing.order.shape[0], routing.slots.shape[1]
        is_bare = self.bias is None and self.a is None and isinstance(self.weight, Tensor)
        self.pytorch_takes = is_bare and not self.decoding and self.n_rows > 0 and _pytorch_takes(self.weight)

    def _by_pytorch(self, which: str, *operands: Rows) -> bool:
        wins = self.pytorch_takes and layout.prefers_pytorch(self.weight.device, which)
        return wins and all(rows.routing is not None or _is_aligned(rows.tensor) for rows in operands)

    def _matmul(
        self, x: Rows, matrices: Any, low: Tensor | None = None, factors: Tensor | None = None,
        bias: Tensor | None = None, scale: float | None = None, dtype: torch.dtype | None = None,
    ) -> Tensor:  # fmt: skip
        ends = self.routing.ends
        if self._by_pytorch("from_rows" if x.routing is None else "from_tokens", x):
            with without_autocast(matrices):
                return F.grouped_mm(x.gathered(), matrices.mT, offs=ends)
        out = x.tensor.new_empty((self.n_rows, matrices.shape[1]), dtype=dtype)
        rest = ends, x.order, self.choices, low, factors, bias, scale, self.decoding
        if not isinstance(matrices, FourBit):
            experts_matmul(out, x.tensor, matrices, *rest)
        elif self.decoding and matrices.block <= layout.WIDEST_SCALED:
            launch_matmul(out, x.tensor, matrices, *rest)
        elif self.n_rows:
            for group in layout.groups_of(matrices.shape):
                experts_matmul(out, x.tensor, matrices.matrix(None, out.dtype, group), *rest, group.start)
        return out

    def _gradient(self, like: Tensor, dtype: torch.dtype, dy: Rows, x: Rows) -> Tensor:
        """dyᵀ · x, laid out as `like` is, so that autograd keeps it without a copy."""
        ends = self.routing.ends
        if self._by_pytorch("weight_gradient", dy, x):
            with without_autocast(like):
                if is_transposed(like):
                    return F.grouped_mm(x.gathered().T, dy.gathered(), offs=ends).mT.to(dtype)
                return F.grouped_mm(dy.gathered().T, x.gathered(), offs=ends).to(dtype)
        out = torch.empty_like(like, dtype=dtype)
        experts_gradient(out, dy.tensor, x.tensor, ends, dy.order, x.order, self.choices)
        return out

    def low(self, x: Rows) -> Tensor | None:
        return None if self.a is None else self._matmul(x, self.a, scale=self.scale)

    def output(self, x: Rows, low: Tensor | None) -> Tensor:
        return self._matmul(x, self.weight, low, self.b, self.bias)

    def low_gradient(self, dy: Rows) -> Tensor | None:
        """The gradient of low, times the scale, which the gradients that follow from it need."""
        return None if self.b is None else self._matmul(dy, self.b.mT, scale=self.scale)

    def input_gradient(self, dy: Rows, dlow: Tensor | None) -> Tensor:
        return self._matmul(dy, self.weight.mT, dlow, None if self.a is None else self.a.mT)

    def dots_with_bias(self, dy: Rows) -> Tensor | None:
        if self.bias is None:
            return None
        return self._matmul(dy, self.bias.to(dy.tensor.dtype)[:, None], dtype=torch.float32)

    def _bias_gradient(self, dtype: torch.dtype, dy: Rows, weights: Tensor | None) -> Tensor:
        """A matmul with a column of the rows' weights, repeated to the width that the kernel loads fast."""
        column = dy.tensor.new_ones(self.n_rows) if weights is None else weights.flatten()[self.routing.order]
        columns = column.to(dy.tensor.dtype)[:, None].repeat(1, MIN_DOT)
        like = self.bias.new_empty((*self.bias.shape, MIN_DOT))
        return self._gradient(like, dtype, dy, Rows(columns))[..., 0].contiguous()

    def parameter_gradients(
        self, dtypes: tuple[Any, ...], x: Rows, low: Tensor | None, dy: Rows, dlow: Tensor | None,
        weights: Tensor | None = None,
    ) -> Operands:  # fmt: skip
        """The gradients that have a dtype. If `dy` lacks the rows' `weights`, `x` and `low` have them."""
        weight, bias, a, b = dtypes
        return Operands(
            None if weight is None else self._gradient(self.weight, weight, dy, x),
            None if bias is None else self._bias_gradient(bias, dy, weights),
            None if a is None else self._gradient(self.a, a, Rows(dlow), x),
            None if b is None else self._gradient(self.b, b, dy, Rows(low)),
        )
