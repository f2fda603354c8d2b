"""Changing a forward by rebinding: a clone of it finds our helper, in a copy of its globals or closure."""

import inspect
import re
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from .fallbacks import Code, Unsupported
from .libraries.hub import function_in
from .swap import Forward


def names_in(code: CodeType) -> set[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def wrapped_functions(function: FunctionType) -> dict[int, FunctionType]:
    """The functions in the closure, by position. A decorator keeps the function that it wraps there."""
    found = {}
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != CellType() and isinstance(cell.cell_contents, FunctionType):
            found[position] = cell.cell_contents
    return found


def functions_reached(function: Any, stop_at: re.Pattern[str]) -> set[FunctionType]:
    """`function`, those that it wraps, and the helpers of its own file that they name, but for `stop_at`."""
    found: set[FunctionType] = set()
    waiting = [function]
    while waiting:
        function = waiting.pop()
        if isinstance(function, FunctionType) and function not in found:
            found.add(function)
            names = names_in(function.__code__) & function.__globals__.keys()
            helpers = [function_in(function.__globals__[n]) for n in names if not stop_at.fullmatch(n)]
            waiting += [each for each in helpers if getattr(each, "__module__", None) == function.__module__]
            waiting += wrapped_functions(function).values()
    return found


def plain_function(helper: Any) -> Any:
    """A helper's own PyTorch code, beneath the decorators that may send its calls to another package."""
    return inspect.unwrap(function_in(helper))


def _clone(
    function: FunctionType,
    replacements: Mapping[str, Any],
    originals: dict[str, Any],
    helpers: bool,
    path: tuple[Any, ...] = (),
) -> FunctionType:
    """`function` itself if it never reaches a replaced name."""
    if function in path:
        return function
    path = (*path, function)
    namespace = function.__globals__
    changed = {}
    for name in names_in(function.__code__) & namespace.keys():
        value = function_in(namespace[name])
        if name in replacements:
            originals[name], changed[name] = namespace[name], replacements[name]
        elif helpers and isinstance(value, FunctionType) and value.__module__ == function.__module__:
            helper = _clone(value, replacements, originals, helpers, path)
            if helper is not value:
                changed[name] = helper
    cells = list(function.__closure__ or ())
    for position, name in enumerate(function.__code__.co_freevars):
        if name in replacements:
            originals[name], cells[position] = cells[position].cell_contents, CellType(replacements[name])
    for position, inner in wrapped_functions(function).items():
        cloned = _clone(inner, replacements, originals, helpers, path)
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


def rebind(
    forward: Forward, replacements: Mapping[str, Any], helpers: bool = True
) -> tuple[Forward, dict[str, Any]]:
    """A `forward` that finds `replacements` under their names, and what those names held before.

    With `helpers`, so do the functions of its own module that it calls.
    """
    originals: dict[str, Any] = {}
    if isinstance(forward, FunctionType):
        forward = _clone(forward, replacements, originals, helpers)
    missing = replacements.keys() - originals.keys()
    if missing:
        raise Unsupported(Code.FORMULA, f"its forward does not call {', '.join(sorted(missing))}")
    return forward, originals


def helper_of(forward: Forward, name: str) -> Any:
    """What `forward` finds under `name`."""
    return rebind(forward, {name: None})[1][name]
