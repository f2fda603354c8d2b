"""A group of layers whose three large matmuls run in fp8, over weights of any format.

The group's input is cast once, and each weight as it is needed. No cast outlives its pass, but for the
input's transpose, from which the weights' gradients are made. PyTorch's fp8 matmul cannot add onto its
output, so here the adapters' terms come second.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...runtime.device import has_kernels
from .casts import Cast, cast, matmul
from .parts import Saved
from .passes import GroupCall, Halfway
from .weights import empty_gradients


class FP8Call(GroupCall):
    def start(
        self, x: Tensor, leading: Sequence[int], amax: Tensor | None, *args: Any, **kwargs: Any
    ) -> tuple[list[Tensor], Saved]:
        group, (ys, saved) = self.group, super().start(x, leading, amax, *args, **kwargs)
        for (weight, _, _), operand in zip(group.layers, saved.operands, strict=True):
            saved.weight_amaxes.append(weight.amax(operand) if has_kernels(x.device) else None)
        self.amax: Tensor | None = amax
        self.cast_input: Cast | None = None
        # Otherwise the cast is put off, since a recomputation may stop before the matmul.
        if group.grad_enabled and any(name == "weight" for _, name in group.trained):
            self.cast_input = cast(x, amax, True, True)
            saved.cast_input.extend(self.cast_input[1:])
        return ys, saved

    def _cast_weight(self, saved: Saved, position: int, transposed: bool) -> Cast:
        matrix = self.group.layers[position].weight.matrix(saved.operands[position])
        return cast(matrix.contiguous(), saved.weight_amaxes[position], not transposed, transposed)

    def finish(self, x: Tensor, ys: Sequence[Tensor], saved: Saved) -> None:
        rows = self.cast_input or cast(x, self.amax, True, False)
        self.cast_input = self.amax = None
        for position, y in enumerate(ys):
            weight, bias = self._cast_weight(saved, position, False), self.group.layers[position].bias
            scales = rows.scale, weight.scale
            matmul(y.view(-1, y.shape[-1]), rows.straight, weight.straight, scales, bias, fast=True)
        if self.group.adapters:
            self.lora.up(saved, list(map(ys.__getitem__, self.group.adapters)), True)

    def input_gradient(
        self, saved: Saved, dys: Sequence[Tensor], needed: bool, amax: Tensor | None = None
    ) -> tuple[Any, Halfway]:
        """The input's gradient, and the weights' too, since one cast of each of `dys` serves both."""
        dx, (dlows, found) = None, self.through_adapters(saved, dys)
        for position in self.used:
            trained = self.group.trained.get((position, "weight"))
            if not needed and trained is None:
                continue
            dy = cast(dys[position], None if amax is None else amax[position], needed, trained is not None)
            if needed:
                weight = self._cast_weight(saved, position, True)
                term = dys[position].new_empty((self.n_rows, len(weight.transposed)))
                matmul(term, dy.straight, weight.transposed, (dy.scale, weight.scale))
                dx = term if dx is None else dx.add_(term)
            if trained is not None:
                (gradient,), (transposed, scale) = empty_gradients([trained], self.dtype), saved.cast_input
                matmul(gradient, dy.transposed, transposed, (dy.scale, scale))
                found[position, "weight"] = gradient
        if dx is not None and self.group.adapters:
            self.lora.input_gradient(saved, dlows, dx, True)
        return dx, (dlows, found)
