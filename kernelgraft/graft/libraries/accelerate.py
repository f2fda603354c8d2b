"""Accelerate's device hooks, and its mixed precision."""

from typing import Any

from torch import nn

# A device hook keeps the forward that it found under the second name, and puts it back when it is removed.
FORWARDS = ("forward", "_old_forward")
ATTRIBUTES = (*FORWARDS, "_original_forward", "_hf_hook")

CAPTURED = "Accelerate's mixed precision has captured its forward; patch before `accelerator.prepare`"


def innermost_forward(module: nn.Module) -> str:
    """The attribute that holds what the module runs, beneath a device hook if it has one."""
    return FORWARDS[1] if FORWARDS[1] in module.__dict__ else FORWARDS[0]


def has_captured(module: nn.Module) -> bool:
    return "_original_forward" in vars(module)


def has_device_hook(module: nn.Module, reader: Any) -> bool:
    return reader.own(module, "_hf_hook") is not None
