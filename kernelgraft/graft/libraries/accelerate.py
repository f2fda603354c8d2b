"""Accelerate's device hooks, and its mixed precision."""

from typing import Any

from torch import nn

from ..code import homes_of

# A device hook keeps the forward that it found under the second name, and puts it back when it is removed.
FORWARDS = ("forward", "_old_forward")
ATTRIBUTES = (*FORWARDS, "_original_forward", "_hf_hook")

CAPTURED = "Accelerate's mixed precision has captured its forward; patch before `accelerator.prepare`"


def innermost_forward(module: nn.Module) -> str:
    """The attribute that holds what the module runs, beneath a device hook if it has one."""
    return FORWARDS[1] if FORWARDS[1] in module.__dict__ else FORWARDS[0]


def has_captured(module: nn.Module) -> bool:
    return "_original_forward" in vars(module)


def only_autocasts(module: nn.Module) -> bool:
    """Whether the forward on the instance is the class's, inside Accelerate's mixed precision."""
    original = getattr(vars(module).get("_original_forward"), "__func__", None)
    homes = homes_of(getattr(module.forward, "__func__", module.forward))
    return original is type(module).forward and homes[0].startswith(("accelerate.", "torch.amp."))


def has_device_hook(module: nn.Module, reader: Any) -> bool:
    return reader.own(module, "_hf_hook") is not None
