"""Change a forward by rebinding: a clone of it finds our helper, in a copy of its globals or closure."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from .fallbacks import Code, Unsupported
from .libraries.hub import function_in

Forward = Callable[..., Any]


def names_in(code: CodeType) -> set[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def names_used_by(function: Any) -> set[str]:
    """The globals and attributes that `function` names, beneath its decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else names_in(code)


def wrapped_functions(function: FunctionType) -> dict[int, FunctionType]:
    """The functions in the closure, by position. A decorator keeps the function that it wraps there."""
    found = {}
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != CellType() and isinstance(cell.cell_contents, FunctionType):
            found[position] = cell.cell_contents
    return found


def plain_function(helper: Any) -> Any:
    """A helper's own PyTorch code, beneath the decorators that may send its calls to another package."""
    return inspect.unwrap(function_in(helper))


def _clone(
    function: FunctionType,
    is_replaced: Callable[[str], Any],
    replace: Callable[[str, Any], Any],
    helpers: bool,
    path: tuple[Any, ...] = (),
) -> FunctionType:
    """A clone that finds `replace(name, value)` under the replaced names, or `function` if it uses none."""
    if function in path:
        return function
    path = (*path, function)
    namespace = function.__globals__
    changed = {}
    for name in names_in(function.__code__) & namespace.keys():
        value = function_in(namespace[name])
        if is_replaced(name):
            changed[name] = replace(name, namespace[name])
        elif helpers and isinstance(value, FunctionType) and value.__module__ == function.__module__:
            helper = _clone(value, is_replaced, replace, helpers, path)
            if helper is not value:
                changed[name] = helper
    cells = list(function.__closure__ or ())
    for position, name in enumerate(function.__code__.co_freevars):
        if is_replaced(name):
            cells[position] = CellType(replace(name, cells[position].cell_contents))
    for position, inner in wrapped_functions(function).items():
        cloned = _clone(inner, is_replaced, replace, helpers, path)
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


def helpers_in(forward: Forward, is_wanted: Callable[[str], Any], helpers: bool = True) -> dict[str, Any]:
    """What `forward` finds under the wanted names, itself or through the helpers of its own file."""
    found: dict[str, Any] = {}
    if isinstance(forward, FunctionType):
        _clone(forward, is_wanted, found.setdefault, helpers)
    return found


def helper_of(forward: Forward, name: str, helpers: bool = True) -> Any:
    """What `forward` finds under `name`. Raises `Unsupported` if it does not use that name."""
    if found := helpers_in(forward, name.__eq__, helpers):
        return found[name]
    raise Unsupported(Code.FORMULA, f"its forward does not call {name}")


def rebind(forward: Any, replacements: Mapping[str, Any], helpers: bool = True) -> Forward:
    """A clone of `forward` that finds `replacements` under their names, all of which it must use.

    With `helpers`, so do the functions of its own file that it calls.
    """
    for name in replacements:
        helper_of(forward, name, helpers)
    return _clone(forward, replacements.__contains__, lambda name, _: replacements[name], helpers)
