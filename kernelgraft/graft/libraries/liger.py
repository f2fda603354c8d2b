"""Liger Kernel. What it has taken stays Liger's, and the report names it."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

_ADVICE = "to use ours, drop that Liger switch, or its call or use_liger_kernel"


def is_ligers(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith("liger_kernel.")


def hides(forward: Any) -> str | None:
    if is_ligers(inspect.unwrap(forward, stop=is_ligers)):
        return f"Liger has replaced its forward; {_ADVICE}"
    return None


def has_replaced(functions: Mapping[str, Any]) -> str | None:
    for name, function in functions.items():
        if is_ligers(function):
            return f"Liger has replaced {name} for the whole process; {_ADVICE}"
    return None


def has_classes_in(model: nn.Module) -> str | None:
    names = sorted({type(module).__name__ for module in model.modules() if is_ligers(type(module))})
    return f"it has Liger's {', '.join(names)}; {_ADVICE}" if names else None
