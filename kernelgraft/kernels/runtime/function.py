"""What the ops' autograd functions share: a reference in plain PyTorch, and the checks of a backward pass."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .launch import refuse_double_backward

Gradients = tuple[Tensor | None, ...]
Backward = Callable[..., Gradients]

# A reference whose intermediates are large runs on blocks of so many tokens, each of them `checkpointed`.
REFERENCE_BLOCK = 512
checkpointed = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class OpInfo(NamedTuple):
    """How `verify` names a call of an op, and what it must allow for."""

    name: str
    # The user's switch that turns the op off.
    switch: str
    # An output that is not compared has None. The inputs are named as the reference's parameters are.
    outputs: tuple[str | None, ...] = ("output",)
    # The inputs that the kernels round to 16 bits, or whose matmuls they do. Others work in float32.
    rounded: Container[str] = ()
    # The names of the reference's `*args`, and the keywords that it needs for this call.
    variadic: tuple[str, ...] = ()
    keywords: Mapping[str, Any] = {}
    # If so, the reference takes `through_adapters=False`, and no gradient then passes them.
    has_adapters: bool = False
    # If so, the backward pass reads the rounded output, and the reference takes a function `rounded` for it.
    reads_output: bool = False
    fp8: bool = False
    is_loss: bool = False


class OpFunction(torch.autograd.Function):
    """An op's autograd function. `reference` computes the same from the same arguments, in plain PyTorch.

    A reference works in the dtype of the tensors that it is given, so it serves in higher precision too.
    """

    reference: ClassVar[Callable[..., Any]]
    info: ClassVar[OpInfo]

    @classmethod
    def info_for(cls, *args: Any) -> OpInfo:
        """`info`, unless that depends on the call's arguments."""
        return cls.info


def checked_backward(op: str) -> Callable[[Backward], Backward]:
    """Make a backward pass refuse a double backward, and skip it when no output has a gradient.

    The pass may leave out the gradients of its last inputs, which are then None.
    """

    def decorate(backward: Backward) -> Backward:
        def checked(ctx: Any, *incoming: Tensor | None) -> Gradients:
            refuse_double_backward(op)
            gradients: Gradients = ()
            for gradient in incoming:
                if gradient is not None:
                    gradients = backward(ctx, *incoming)
                    break
            return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))

        return checked

    return decorate
