"""A group of layers whose three large products run in fp8, over weights of any format.

The group's input is cast once, and each weight as it is needed. No cast outlives its pass, but for the
input's transpose, from which the weights' gradients are made. PyTorch's fp8 matmul cannot add onto its
output, so here the adapters' terms come second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...runtime.amax import empty_amax
from ...runtime.device import has_kernels
from .casts import Cast, cast, product
from .parts import Saved
from .passes import Group, Halfway
from .weights import empty_gradients


@dataclass(frozen=True)
class FastSums:
    """Which products keep their whole sum in the tensor cores, whose adders have fewer bits."""

    output: bool = True
    input_gradient: bool = False
    gradient: bool = False


FAST = FastSums()


class FP8Group(Group):
    INPUT_READERS = ("a",)

    def empty_amax(self, like: Tensor, *leading: int) -> Tensor | None:
        return empty_amax(like, *leading) if like.numel() else None

    def _keep_operands(self, x: Tensor, amax: Tensor | None, saved: Saved) -> None:
        for weight, _, _ in self.layers:
            saved.operands.append(operand := weight.operand(None))
            saved.weight_amax.append(weight.amax(operand) if has_kernels(x.device) else None)
        # Otherwise the cast waits, since a recomputation may stop before the product.
        self.amax: Tensor | None = amax
        self.cast_input: Cast | None = None
        if self.grad_enabled and any(name == "weight" for _, name in self.trained):
            self.cast_input = cast(x, amax, True, True)
            saved.cast_input.extend(self.cast_input[1:])

    def _cast_weight(self, saved: Saved, position: int, transposed: bool) -> Cast:
        matrix = self.layers[position].weight.matrix(saved.operands[position])
        return cast(matrix, saved.weight_amax[position], not transposed, transposed)

    def finish(self, x: Tensor, ys: Sequence[Tensor], saved: Saved) -> None:
        rows = self.cast_input or cast(x, self.amax, True, False)
        self.cast_input = self.amax = None
        for position, y in enumerate(ys):
            weight, bias = self._cast_weight(saved, position, False), self.layers[position].bias
            scales = rows.scale, weight.scale
            product(y.view(-1, y.shape[-1]), rows.straight, weight.straight, scales, FAST.output, bias)
        if self.adapters:
            self.products.up(saved, list(map(ys.__getitem__, self.adapters)), True)

    def input_gradient(
        self, saved: Saved, dys: Sequence[Tensor], needed: bool, amax: Tensor | None = None
    ) -> tuple[Any, Halfway]:
        """One cast of each of `dys` serves two products, so the weights' gradients are made here too."""
        dx, halfway = None, self.through_adapters(saved, dys)
        for position in self.used:
            trained = self.trained.get((position, "weight"))
            if not needed and trained is None:
                continue
            dy = cast(dys[position], None if amax is None else amax[position], needed, trained is not None)
            if needed:
                weight = self._cast_weight(saved, position, True)
                term = dys[position].new_empty((self.n_rows, len(weight.transposed)))
                product(term, dy.straight, weight.transposed, (dy.scale, weight.scale), FAST.input_gradient)
                dx = term if dx is None else dx.add_(term)
            if trained is not None:
                (gradient,), (transposed, scale) = empty_gradients([trained], self.dtype), saved.cast_input
                product(gradient, dy.transposed, transposed, (dy.scale, scale), FAST.gradient)
                halfway.gradients[position, "weight"] = gradient
        if dx is not None and self.adapters:
            self.products.input_gradient(saved, halfway.dlows, dx, True)
        return dx, halfway
