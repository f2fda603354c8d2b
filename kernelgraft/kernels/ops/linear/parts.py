"""What a linear layer and a gated MLP are made of, and what they save."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..swiglu import NO_UP, Activation
from .weights import Weight

# An MLP's activation that `swiglu`'s kernels do not have.
RELU_SQUARED = Activation("relu_squared", packing=NO_UP)


class LoRA(NamedTuple):
    """An adapter. It knows nothing of the weight beside it."""

    a: Tensor
    b: Tensor
    scale: float = 1.0
    # The share of its input that is dropped, below one. The draws are `F.dropout`'s, in the dtype of `a`.
    dropout: float = 0.0
    # The dtype of its matmuls, if not that of the input.
    dtype: torch.dtype | None = None


class Linear(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    adapter: LoRA | None = None


class GatedMLP(NamedTuple):
    """down(activation(gate(x)) · up(x)). Without `up`, `gate` makes both."""

    gate: Linear
    up: Linear | None
    down: Linear
    activation: Activation


class Saved(NamedTuple):
    """What a group of layers keeps for its backward pass."""

    # The input, or its recipe's inputs. Empty if no gradient needs it.
    sources: list[Tensor]
    # One for each layer.
    operands: list[Any]
    # One for each adapter.
    lora_as: list[Tensor]
    lora_bs: list[Tensor]
    # True where dropout keeps an element. Empty if no adapter has dropout.
    masks: list[Tensor | None]
    # scale · dropout(x) · Aᵀ, laid out as the adapters' matmuls like it.
    lows: list[Tensor]
    # In fp8: each weight's amax, and if one is trained, the input's transpose and its scale.
    weight_amaxes: list[Tensor | None]
    cast_input: list[Tensor]
