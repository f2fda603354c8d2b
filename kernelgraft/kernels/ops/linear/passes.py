"""The forward and backward pass of a group of layers, outside autograd."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.recompute import Recipe
from .adapters import ByKernels, ByPyTorch, products_for
from .parts import Linear, LoRA, Saved
from .weights import Dense

# A layer's position in its group, and "weight", "bias", "a" or "b".
Place = tuple[int, str]


class Halfway(NamedTuple):
    """What the input's gradient leaves for the parameters'."""

    dlows: Sequence[Tensor]
    # Those that it has made on the way.
    gradients: dict[Place, Tensor]


def flat_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


class Group:
    """One call of layers that read one input. Between its passes it holds no activation."""

    # The tensors whose gradients read the input.
    INPUT_READERS: tuple[str, ...] = ("weight", "a")

    def __init__(self, layers: Sequence[Linear], recipe: Recipe | None = None) -> None:
        self.layers, self.recipe = layers, recipe
        # Inside an autograd function, gradients are always off.
        self.grad_enabled = torch.is_grad_enabled()
        self.adapters: dict[int, LoRA] = {}
        self.trained: dict[Place, Tensor] = {}
        self.reads_input = self.trains_adapters = self.drops = False
        for position, (weight, bias, adapter) in enumerate(layers):
            tensors = {"weight": weight.stored, "bias": bias}
            if adapter is not None:
                self.adapters[position] = adapter
                self.drops |= adapter.dropout > 0
                tensors["a"], tensors["b"] = adapter.a, adapter.b
            for name, tensor in tensors.items():
                if tensor is not None and tensor.requires_grad:
                    self.trained[position, name] = tensor
                    self.reads_input |= name in self.INPUT_READERS
                    self.trains_adapters |= name in ("a", "b")

    def is_bare(self) -> bool:
        """Whether it is nothing but one product with a matrix, which an epilogue may then follow."""
        weight, bias, adapter = self.layers[0]
        return type(self) is Group and type(weight) is Dense and bias is None and adapter is None

    def empty_amax(self, like: Tensor, *leading: int) -> Tensor | None:
        """For the kernel that makes this group's input or its outputs' gradients, if it needs any."""
        return None

    def _keep_operands(self, x: Tensor, amax: Tensor | None, saved: Saved) -> None:
        for weight, _, _ in self.layers:
            saved.operands.append(weight.operand(self.dtype))

    def start(
        self, x: Tensor, leading: Sequence[int], amax: Tensor | None, saves_input: bool = True
    ) -> tuple[list[Tensor], Saved]:
        """The first half of the forward pass: the outputs, still empty, and what to save.

        `x` is contiguous rows, as in all that follows. The outputs have the `leading` dimensions.
        """
        self.dtype, self.device, self.n_rows = x.dtype, x.device, x.shape[0]
        self.widths: list[int] = []
        ys, saved = [], Saved([], [], [], [], [], [], [], [])
        for weight, _, _ in self.layers:
            self.widths.append(weight.outputs)
            ys.append(x.new_empty((*leading, self.widths[-1])))
        self._keep_operands(x, amax, saved)

        recipe, self.recipe = self.recipe, None
        self.remake: Callable[..., Tensor] | None = None if recipe is None else recipe.op
        if saves_input and self.reads_input:
            saved.sources.extend([x] if recipe is None else recipe.inputs.tensors)

        if self.adapters:
            for adapter in self.adapters.values():
                saved.lora_as.append(adapter.a.contiguous())
                saved.lora_bs.append(adapter.b.contiguous())
                if self.drops:
                    saved.masks.append(_draw_mask(x, adapter) if adapter.dropout else None)
            own = list(map(ys.__getitem__, self.adapters))
            self.products: ByKernels | ByPyTorch = products_for(x, saved, self.adapters.values(), own)
            saved.lows.extend(self.products.down(saved, x))
        return ys, saved

    def finish(self, x: Tensor, ys: Sequence[Tensor], saved: Saved) -> None:
        """The second half: the large products, which add onto the adapters' terms as they write."""
        if self.adapters:
            self.products.up(saved, list(map(ys.__getitem__, self.adapters)), False)
        for (weight, bias, adapter), operand, y in zip(self.layers, saved.operands, ys, strict=True):
            weight.output(
                operand, x, bias, y if y.ndim == 2 else y.view(-1, y.shape[-1]), adapter is not None
            )

    def as_rows(self, incoming: Sequence[Tensor | None]) -> list[Tensor]:
        """The outputs' gradients. An output that no loss used has zeros, and is missing from `used`."""
        dys, self.used = [], []
        for position, (dy, width) in enumerate(zip(incoming, self.widths, strict=True)):
            if dy is None:
                dy = torch.zeros((self.n_rows, width), dtype=self.dtype, device=self.device)
            else:
                self.used.append(position)
            dys.append(dy.contiguous() if dy.ndim == 2 else dy.contiguous().view(-1, width))
        return dys

    def through_adapters(self, saved: Saved, dys: Sequence[Tensor]) -> Halfway:
        if not self.adapters:
            return Halfway((), {})
        own = list(map(dys.__getitem__, self.adapters))
        dlows, dbs = self.products.up_gradients(saved, own, self.trains_adapters)
        return Halfway(dlows, dict(zip(zip(self.adapters, repeat("b")), dbs, strict=False)))

    def input_gradient(
        self, saved: Saved, dys: Sequence[Tensor], needed: bool, amax: Tensor | None = None
    ) -> tuple[Any, Halfway]:
        """None unless it is `needed`. `amax` has a row for each of `dys`."""
        dx, halfway = None, self.through_adapters(saved, dys)
        if needed and self.adapters:
            dx = dys[0].new_empty((self.n_rows, saved.lora_as[0].shape[1]))
            self.products.input_gradient(saved, halfway.dlows, dx, False)
        for position in self.used if needed else ():
            dx = self.layers[position].weight.input_gradient(saved.operands[position], dys[position], dx)
        return dx, halfway

    def parameter_gradients(
        self, saved: Saved, dys: Sequence[Tensor], halfway: Halfway, x: Any = None
    ) -> list[Tensor | None]:
        """One for each tensor in `trained`. Give `x` if it was not saved."""
        if saved.sources:
            x = saved.sources[0] if self.remake is None else flat_rows(self.remake(*saved.sources))
        dlows, found = halfway
        if self.trains_adapters and x is not None:
            das = self.products.down_gradients(saved, dlows, x)
            found = found | dict(zip(zip(self.adapters, repeat("a")), das, strict=True))
        gradients: list[Tensor | None] = []
        for position, name in self.trained:
            if position not in self.used:
                gradients.append(None)
            elif name == "weight" and (position, name) not in found:
                gradients.append(self.layers[position].weight.gradient(dys[position], x))
            elif name == "bias":
                gradients.append(dys[position].sum(0, dtype=torch.float32))
            else:
                gradients.append(found[position, name])
        return gradients


def _draw_mask(x: Tensor, adapter: LoRA) -> Tensor:
    """True where `F.dropout` would keep an element. That depends on the dtype, and not on the values."""
    like = x if x.dtype == adapter.a.dtype else torch.empty_like(x, dtype=adapter.a.dtype)
    return torch.native_dropout(like, adapter.dropout, True)[1]
