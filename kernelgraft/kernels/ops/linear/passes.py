"""The forward and backward pass of a group of layers, outside autograd."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import matmul_into
from ...runtime.recompute import Recipe
from ...runtime.torch_private import STOCK_LINEAR
from .adapters import ByKernels, ByPyTorch, matmuls_for
from .group import Group, Place
from .parts import LoRA, Saved
from .weights import Dense

# What the input's gradient leaves for the parameters': the gradients of the `lows`, and those already made.
Halfway = tuple[Sequence[Tensor], dict[Place, Tensor]]


def flat_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


class GroupCall:
    """One call of a group, on the contiguous rows `x`. Between its passes it holds no activation."""

    def __init__(self, group: Group, x: Tensor) -> None:
        self.group, self.dtype, self.device, self.n_rows = group, x.dtype, x.device, x.shape[0]

    def start(
        self, x: Tensor, leading: Sequence[int], amax: Tensor | None, recipe: Recipe | None = None,
        saves_input: bool = True,
    ) -> tuple[list[Tensor], Saved]:  # fmt: skip
        """The forward pass's first half: empty outputs with the `leading` dimensions, and what to save."""
        group, ys, saved = self.group, [], Saved([], [], [], [], [], [], [], [])
        for (weight, _, _), width in zip(group.layers, group.widths, strict=True):
            ys.append(x.new_empty((*leading, width)))
            saved.operands.append(weight.operand(None if group.fp8 else self.dtype))

        self.remake = None if recipe is None else recipe.op
        if saves_input and group.reads_input:
            saved.sources.extend([x] if recipe is None else recipe.inputs.tensors)

        if group.adapters:
            for adapter in group.adapters.values():
                saved.lora_as.append(adapter.a.contiguous())
                saved.lora_bs.append(adapter.b.contiguous())
                if group.drops:
                    saved.masks.append(_draw_mask(x, adapter) if adapter.dropout else None)
            self.lora: ByKernels | ByPyTorch = matmuls_for(group, x, saved)
            saved.lows.extend(self.lora.down(saved, x))
        return ys, saved

    def finish(self, x: Tensor, ys: Sequence[Tensor], saved: Saved) -> None:
        """The second half: the large matmuls, which add onto the adapters' terms as they write."""
        if self.group.adapters:
            self.lora.up(saved, list(map(ys.__getitem__, self.group.adapters)), False)
        for (weight, bias, adapter), operand, y in zip(self.group.layers, saved.operands, ys, strict=True):
            rows = y if y.ndim == 2 else y.view(-1, y.shape[-1])
            matrix = operand if type(weight) is Dense else weight.matrix(operand, self.dtype)
            if adapter is not None:
                (rows if bias is None else rows.add_(bias)).addmm_(x, matrix.t())
            else:
                STOCK_LINEAR(x, matrix, None if bias is None else bias.to(y.dtype), out=rows)  # type: ignore[call-arg]
            # The next dequantised matrix then gets this one's memory.
            del matrix

    def as_rows(self, incoming: Sequence[Tensor | None]) -> list[Tensor]:
        """The outputs' gradients. An output that no loss used has zeros, and is missing from `used`."""
        dys, self.used = [], []
        for position, (dy, width) in enumerate(zip(incoming, self.group.widths, strict=True)):
            if dy is None:
                dy = torch.zeros((self.n_rows, width), dtype=self.dtype, device=self.device)
            else:
                self.used.append(position)
            dys.append(dy.contiguous() if dy.ndim == 2 else dy.contiguous().view(-1, width))
        return dys

    def through_adapters(self, saved: Saved, dys: Sequence[Tensor]) -> Halfway:
        adapters = self.group.adapters
        if not adapters:
            return (), {}
        own = list(map(dys.__getitem__, adapters))
        dlows, dbs = self.lora.up_gradients(saved, own, self.group.trains_adapters)
        return dlows, dict(zip(zip(adapters, repeat("b")), dbs, strict=False))

    def input_gradient(
        self, saved: Saved, dys: Sequence[Tensor], needed: bool, amax: Tensor | None = None
    ) -> tuple[Any, Halfway]:
        """The input's gradient, or None unless it is `needed`. `amax` has a row for each of `dys`."""
        dx, layers, (dlows, found) = None, self.group.layers, self.through_adapters(saved, dys)
        if needed and dlows:
            dx = dys[0].new_empty((self.n_rows, saved.lora_as[0].shape[1]))
            self.lora.input_gradient(saved, dlows, dx, False)
        for position in self.used if needed else ():
            matrix = layers[position].weight.matrix(saved.operands[position], self.dtype)
            dx = dys[position].mm(matrix) if dx is None else dx.addmm_(dys[position], matrix)
            # The next dequantised matrix then gets this one's memory.
            del matrix
        return dx, (dlows, found)

    def parameter_gradients(
        self, saved: Saved, dys: Sequence[Tensor], halfway: Halfway, x: Any = None
    ) -> list[Tensor | None]:
        """A gradient for each of the group's `trained` tensors. Give `x` if it was not saved."""
        if saved.sources:
            x = saved.sources[0] if self.remake is None else flat_rows(self.remake(*saved.sources))
        group, (dlows, found) = self.group, halfway
        if group.trains_adapters and x is not None:
            das = self.lora.down_gradients(saved, dlows, x)
            found = found | dict(zip(zip(group.adapters, repeat("a")), das, strict=True))
        gradients: list[Tensor | None] = []
        for position, name in group.trained:
            if position not in self.used:
                gradients.append(None)
            elif name == "weight" and (position, name) not in found:
                gradients.append(_weight_gradient(group.trained[position, name], dys[position], x))
            elif name == "bias":
                gradients.append(dys[position].sum(0, dtype=torch.float32))
            else:
                gradients.append(found[position, name])
        return gradients


def _weight_gradient(weight: Tensor, dy: Tensor, x: Tensor) -> Tensor:
    if weight.dtype != torch.float32 or dy.dtype == torch.float32:
        return dy.t().mm(x)
    gradient = weight.new_empty(weight.shape)
    matmul_into(gradient, dy.t(), x)
    return gradient


def _draw_mask(x: Tensor, adapter: LoRA) -> Tensor:
    """True where `F.dropout` would keep an element. That depends on the dtype, and not on the values."""
    like = x if x.dtype == adapter.a.dtype else torch.empty_like(x, dtype=adapter.a.dtype)
    return torch.native_dropout(like, adapter.dropout, True)[1]
