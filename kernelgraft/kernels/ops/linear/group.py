"""A group's configuration, which any number of calls may share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.amax import empty_amax
from .parts import Linear, LoRA
from .weights import Dense

# A layer's position in its group, and "weight", "bias", "a" or "b".
Place = tuple[int, str]


class Group:
    """Linear layers that read one input, and which of their tensors are trained."""

    def __init__(self, layers: Sequence[Linear], fp8: bool) -> None:
        self.layers, self.fp8 = layers, fp8
        # Inside an autograd function, gradients are always off.
        self.grad_enabled = torch.is_grad_enabled()
        self.widths: list[int] = []
        self.adapters: dict[int, LoRA] = {}
        self.trained: dict[Place, Tensor] = {}
        self.reads_input = self.trains_adapters = self.drops = False
        for position, (weight, bias, adapter) in enumerate(layers):
            self.widths.append(weight.outputs)
            tensors = {"weight": weight.stored, "bias": bias}
            if adapter is not None:
                self.adapters[position] = adapter
                self.drops |= adapter.dropout > 0
                tensors["a"], tensors["b"] = adapter.a, adapter.b
            for name, tensor in tensors.items():
                if tensor is not None and tensor.requires_grad:
                    self.trained[position, name] = tensor
                    # In fp8, a weight's gradient reads the input's cast instead.
                    self.reads_input |= name == "a" or (name == "weight" and not fp8)
                    self.trains_adapters |= name in ("a", "b")

    def is_bare(self) -> bool:
        """Whether it is nothing but one matmul, which an epilogue may then follow."""
        weight, bias, adapter = self.layers[0]
        return not self.fp8 and type(weight) is Dense and bias is None and adapter is None

    def empty_amax(self, like: Tensor, *leading: int) -> Tensor | None:
        """In fp8, an amax for the kernel that makes this group's input or its outputs' gradients."""
        return empty_amax(like, *leading) if self.fp8 and like.numel() else None
