"""Accelerate's device hooks, and its mixed precision."""

from typing import Any

from torch import nn

# A device hook keeps the forward that it found under the second name, and puts it back when it is removed.
FORWARDS = ("forward", "_old_forward")
ATTRIBUTES = (*FORWARDS, "_original_forward", "_hf_hook")

HOOKS = "accelerate.hooks"

CAPTURED = "Accelerate's mixed precision has captured its forward; patch before `accelerator.prepare`"


def innermost_forward(module: nn.Module) -> str:
    """The attribute that holds what the module runs, beneath a device hook if it has one."""
    return FORWARDS[1] if FORWARDS[1] in module.__dict__ else FORWARDS[0]


def has_captured(module: nn.Module) -> bool:
    return "_original_forward" in vars(module)


def has_device_hook(module: nn.Module, reader: Any) -> bool:
    return reader.own(module, "_hf_hook") is not None


def calls_device_hook(module: nn.Module, reader: Any) -> bool:
    """Whether its forward is a device hook's, which nobody has wrapped since."""
    return getattr(getattr(reader.own(module, "forward"), "func", None), "__module__", None) == HOOKS


def only_moves_inputs(module: nn.Module, reader: Any) -> bool:
    """Whether it has the hook of a `device_map` that does not offload it."""
    hook = reader.own(module, "_hf_hook")
    is_plain = (type(hook).__module__, type(hook).__name__) == (HOOKS, "AlignDevicesHook")
    return is_plain and not any(reader.attribute(hook, x) for x in ("offload", "io_same_device", "no_grad"))


def device_of(module: nn.Module, reader: Any) -> Any:
    """Where its device hook sends its inputs, or None."""
    return reader.attribute(reader.own(module, "_hf_hook"), "execution_device")
