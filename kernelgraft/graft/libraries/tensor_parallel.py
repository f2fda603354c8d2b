"""Transformers' tensor and expert parallelism, which wrap a module's forward in closures of their own."""

from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

PACKAGE = "transformers.distributed."


def has_wrapped(forward: Any) -> bool:
    return "tensor_parallel" in (getattr(forward, "__module__", None) or "")


def _places_in(wrapper: Any) -> list[tuple[Any, str]]:
    if isinstance(wrapper, FunctionType):
        return [(cell, "cell_contents") for cell in wrapper.__closure__ or () if cell != CellType()]
    return [(wrapper, name) for name in getattr(wrapper, "__dict__", ())]


def places_of_methods(module: nn.Module) -> list[tuple[Any, str]]:
    """Where these wrappers keep methods of `module`: a closure's cell, or an attribute of a helper object.

    They bound the forward when they were made, so a later change of class has to be written there.
    """
    found, seen = [], set()
    waiting: list[Any] = [vars(module).get("forward")]
    while waiting:
        value = waiting.pop()
        package = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
        if id(value) in seen or not (package or "").startswith(PACKAGE):
            continue
        seen.add(id(value))
        for place in _places_in(value):
            held = getattr(*place)
            if isinstance(held, MethodType) and held.__self__ is module:
                found.append(place)
            waiting.append(held)
    return found
