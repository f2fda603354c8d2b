"""Children whose work a kernel does, so that they are never called, and parameters that a kernel saves."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.classes import instance_forward, upstream_class
from ..graft.code import has_stock_forward
from ..graft.fallbacks import Code, Unsupported, warning
from ..graft.guard import Reader
from ..graft.libraries import accelerate, deepspeed, fsdp, hub
from ..kernels.runtime.torch_private import STOCK_LINEAR

# Their hooks must fire, and need no result.
SHARDING = (fsdp.HOOKS, deepspeed.HOOKS)


def is_sharding_hook(hook: Any) -> bool:
    """Whether a tensor's hook, which may be a partial of a method, is FSDP's or DeepSpeed's."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(SHARDING)


def interception(module: nn.Module, reader: Reader, besides: tuple[str, ...] = ()) -> Code | None:
    """`HOOK` if a call of `module` fires a hook, `REPLACED` if its instance has a forward, and else None.

    `besides` names packages whose hooks read no result. With it, device hooks and Hub kernels pass too.
    """
    if reader.is_hooked(module, besides):
        return Code.HOOK
    if reader.own(module, "forward") is None:
        return None
    reader.own(module, accelerate.FORWARDS[1])
    if instance_forward(module) is not None and not hub.has_kernel(module):
        return Code.REPLACED
    return None if besides else Code.HOOK


def check_skippable(child: nn.Module, what: str, reader: Reader) -> None:
    """Raise if someone would notice that `child` is not called."""
    code = interception(child, reader, SHARDING)
    if code is Code.HOOK:
        raise Unsupported(code, f"its {what} has a hook")
    reader.attribute(child, "__class__")
    if code or not has_stock_forward(upstream_class(child), reader):
        raise warning(Code.REPLACED, f"its {what}'s forward has been replaced, and the replacement runs")


def has_stock_linear(reader: Reader) -> bool:
    """Whether `F.linear` is PyTorch's, or ZeRO-3's with the same formula."""
    function = reader.attribute(F, "linear")
    return function is STOCK_LINEAR or deepspeed.is_its_linear(function)


def is_clipped(layer: nn.Module) -> bool:
    """Whether it is a linear layer between two clamps, as in Gemma 4's towers."""
    return type(layer).__name__.endswith("ClippableLinear")


def linear_children(module: nn.Module) -> dict[str, int]:
    """The output width of each linear child. Adapted and quantized layers count, and GPT-2's `Conv1D`."""
    layers = {name: child.linear if is_clipped(child) else child for name, child in module.named_children()}
    widths = {name: getattr(x, "out_features", getattr(x, "nf", None)) for name, x in layers.items()}
    return {name: width for name, width in widths.items() if width is not None}


def view_for_backward(parameter: Tensor) -> Tensor:
    """A view, which keeps these values if the parameter's `.data` is replaced before the backward pass.

    Upstream saves such a view wherever it transposes or shifts a parameter. It is not for a module with
    hooks: ZeRO-3 replaces the data in order to gather it again.
    """
    return parameter.view_as(parameter)
