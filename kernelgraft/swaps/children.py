"""Children whose work a kernel does, so that they are never called, and parameters that a kernel saves."""

from typing import Any

from torch import Tensor, nn

from ..graft.classes import instance_forward, upstream_class
from ..graft.code import is_stock
from ..graft.fallbacks import Code, Severity, Unsupported
from ..graft.guard import Reader
from ..graft.libraries import accelerate, deepspeed, fsdp, hub

# Their hooks must fire, and need no result.
SHARDING = (fsdp.HOOKS, deepspeed.HOOKS)


def is_sharding_hook(hook: Any) -> bool:
    """For a tensor's hook, which may be a partial of a method."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(SHARDING)


def has_own_forward(child: nn.Module, reader: Reader) -> bool:
    """Whether someone has set a forward on the instance, other than a device hook or a Hub kernel."""
    forwards = [reader.own(child, name) for name in accelerate.FORWARDS]
    return forwards[0] is not None and instance_forward(child) is not None and not hub.has_kernel(child)


def has_stock_forward(child: nn.Module, reader: Reader) -> bool:
    """Whether the child's class has the forward that was written with it."""
    reader.attribute(child, "__class__")
    cls = upstream_class(child)
    return is_stock(reader.attribute(cls, "forward"), cls.__module__)


def check_skippable(child: nn.Module, what: str, reader: Reader) -> None:
    """Raise if someone would notice that `child` is not called."""
    if reader.is_hooked(child, besides=SHARDING):
        raise Unsupported(Code.HOOK, f"its {what} has a hook")
    if has_own_forward(child, reader) or not has_stock_forward(child, reader):
        raise Unsupported(
            Code.REPLACED,
            f"its {what}'s forward has been replaced, and the replacement runs",
            Severity.WARNING,
        )


def linear_children(module: nn.Module) -> dict[str, int]:
    """Their outputs' widths, by name. Adapted and quantised layers count, and GPT-2's, which say `nf`."""
    widths = {
        name: getattr(child, "out_features", getattr(child, "nf", None))
        for name, child in module.named_children()
    }
    return {name: width for name, width in widths.items() if width is not None}


def keeping_values(parameter: Tensor) -> Tensor:
    """A view, which keeps these values if the parameter's `.data` is replaced before the backward pass.

    Upstream saves such a view wherever it transposes or shifts a parameter. It is not for a module with
    hooks: ZeRO-3 replaces the data in order to gather it again.
    """
    return parameter.view_as(parameter)
