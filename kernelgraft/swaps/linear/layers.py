"""Recognise linear layers that nobody watches, whose products may be made without calling them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_internals

from ...graft.stand_in import StandIn
from ...kernels.ops.linear.passes import Linear
from ...kernels.runtime.device import KERNEL_DTYPES, autocast_dtype, has_kernels
from ...patching.table import Forward
from ..loss.head import STOCK_LINEAR

_LINEAR_FORWARD = nn.Linear.forward
_PLAIN = nn.Parameter, Tensor

HOOKED = "a linear layer has a hook, or is sharded or offloaded on its own"


class Unfusable(Exception):
    """The layers must be called as modules. The message is the reason in the report."""


class Shadow(StandIn):
    """What a forward finds under a child's name during one call."""

    def __init__(self, child: Any, call: Callable[..., Any]) -> None:
        self._module, self._call = child, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class AdaptedShadow(Shadow):
    """A LoRA layer that may be fused. `call` is given the shadow first."""

    def __init__(
        self, child: Any, call: Callable[..., Any], linear: Linear, scale: float, dropout: Any
    ) -> None:
        self._module, self._call, self.linear, self.scale, self.dropout = child, call, linear, scale, dropout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self, *args, **kwargs)


def call_with_shadows(
    shadows: Mapping[str, Shadow], forward: Forward, module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    # An instance's own attributes come before its children. A shadow is right for any caller on any thread.
    own = vars(module)
    own.update(shadows)
    try:
        return forward(module, *args, **kwargs)
    finally:
        for name in shadows:
            own.pop(name, None)


def check_unwatched(*modules: nn.Module) -> None:
    for module in modules:
        state = module.__dict__
        hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
        if hooked or state["_backward_hooks"] or state["_backward_pre_hooks"] or "forward" in state:
            raise Unfusable(HOOKED)


def plain_parameters(module: Any) -> tuple[Tensor, Tensor | None]:
    """A stock linear layer's weight and bias."""
    if type(module) is not nn.Linear or nn.Linear.forward is not _LINEAR_FORWARD:
        raise Unfusable(f"a linear layer is a {type(module).__module__}.{type(module).__name__}")
    parameters: Any = module._parameters
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    if (
        type(weight) not in _PLAIN
        or weight.dtype not in KERNEL_DTYPES
        or (bias is not None and type(bias) not in _PLAIN)
    ):
        raise Unfusable("a linear layer's weight is quantised, sharded or in float64")
    return weight, bias


def common_form(children: Sequence[Any]) -> tuple[list[Linear], float]:
    """The layers, and the scale that their adapters share."""
    layers, scales = [], set()
    for child in children:
        if type(child) is AdaptedShadow:
            if child.dropout is not None:
                raise Unfusable("its adapters have dropout")
            scales.add(child.scale)
            layers.append(child.linear)
        else:
            layers.append(Linear(*plain_parameters(child)))
            check_unwatched(child)
    if len(scales) > 1:
        raise Unfusable("its adapters differ in their scale")
    return layers, scales.pop() if scales else 1.0


def as_operand(x: Any, layers: Sequence[Linear]) -> Tensor:
    """`x` in the dtype in which the layers would multiply it."""
    if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES or x.ndim < 2:
        raise Unfusable("its input is no ordinary tensor of rows")
    if module_internals._has_any_global_hook() or F.linear is not STOCK_LINEAR:
        raise Unfusable("F.linear has been replaced, or a hook is set on every module")
    dtype = autocast_dtype(x)
    if dtype is None and any(t is not None and t.dtype != x.dtype for layer in layers for t in layer):
        raise Unfusable("outside autocast, its adapters or weights have another dtype than their input")
    return x if dtype is None or dtype == x.dtype else x.to(dtype)


def worth_grouping(x: Any) -> bool:
    """The gain is in the backward pass, and the compiler finds it by itself."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return isinstance(x, Tensor) and has_kernels(x.device)
