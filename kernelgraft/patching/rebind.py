"""Replace a helper for one forward, by cloning the function with a copy of its globals and closure."""

from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from .table import Forward, Mismatch


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _wrapped_functions(function: FunctionType) -> dict[int, FunctionType]:
    """The functions in the closure, by position. A decorator keeps the function that it wraps there."""
    found = {}
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != CellType() and isinstance(cell.cell_contents, FunctionType):
            found[position] = cell.cell_contents
    return found


def _clone(
    function: FunctionType, replacements: Mapping[str, Any], originals: dict[str, Any], path: tuple[Any, ...]
) -> FunctionType:
    """`function` itself if it never reaches a replaced name."""
    if function in path:
        return function
    path = (*path, function)
    namespace = function.__globals__
    changed = {}
    for name in _names(function.__code__) & namespace.keys():
        value = namespace[name]
        if name in replacements:
            originals[name], changed[name] = value, replacements[name]
        elif isinstance(value, FunctionType) and value.__module__ == namespace.get("__name__"):
            helper = _clone(value, replacements, originals, path)
            if helper is not value:
                changed[name] = helper
    cells = list(function.__closure__ or ())
    for position, name in enumerate(function.__code__.co_freevars):
        if name in replacements:
            originals[name], cells[position] = cells[position].cell_contents, CellType(replacements[name])
    for position, inner in _wrapped_functions(function).items():
        cloned = _clone(inner, replacements, originals, path)
        if cloned is not inner:
            cells[position] = CellType(cloned)
    if not changed and all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function

    if changed:
        namespace = {**namespace, **changed}
        # With a name, Dynamo would look the globals up in the real module.
        namespace.pop("__name__", None)
    # Dynamo caches by code object, so the clone gets its own.
    code = function.__code__.replace()
    clone = FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    clone.__kwdefaults__ = function.__kwdefaults__
    clone.__module__, clone.__qualname__ = function.__module__, function.__qualname__
    return clone


def rebind(forward: Forward, replacements: Mapping[str, Any]) -> tuple[Forward, dict[str, Any]]:
    """A `forward` that finds `replacements` under their names, and what those names held before."""
    originals: dict[str, Any] = {}
    if isinstance(forward, FunctionType):
        forward = _clone(forward, replacements, originals, ())
    missing = replacements.keys() - originals.keys()
    if missing:
        raise Mismatch(f"its forward does not call {', '.join(sorted(missing))}")
    return forward, originals
