"""The guard: everything that a recognition read, and whether it still reads the same.

A recogniser reads modules only through a `Reader`, so nothing that it relied on goes unwatched.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..kernels.runtime.torch_private import (
    CHILDREN,
    GLOBAL_HOOK_TABLES,
    GLOBAL_HOOKS,
    HOOK_TABLES,
    children_of,
    parameters_of,
)

T = TypeVar("T")

# `verify` watches through hooks that read no result, and must see the path that training takes.
_OURS = ("kernelgraft.",)


class Reader:
    """Reads and remembers nothing. The report uses one, and so does Dynamo, which has guards of its own."""

    def attribute(self, owner: Any, name: str) -> Any:
        """None if there is none. A list or a dict is watched with its contents."""
        return getattr(owner, name, None)

    def result(self, function: Callable[[], T]) -> T:
        return function()

    def child(self, module: nn.Module, name: str) -> Any:
        return children_of(module).get(name)

    def children(self, module: nn.Module) -> dict[str, Any]:
        return self.attribute(module, CHILDREN)

    def own(self, child: nn.Module, name: str) -> Any:
        """What is set on the instance. Not for the recognised module, which would then refer to itself."""
        return child.__dict__.get(name)

    def has_own(self, module: nn.Module, name: str) -> bool:
        """A slower `own`, for a module that the recognised one must not keep alive."""
        return name in module.__dict__

    def kind(self, table: Mapping[str, Any], name: str) -> tuple[type, torch.dtype | None]:
        """The type and dtype of an entry. The entry itself is not watched, and is read at each call."""
        value = table.get(name)
        return type(value), getattr(value, "dtype", None)

    def parameter_kind(self, child: nn.Module, name: str) -> tuple[type, torch.dtype | None]:
        return self.kind(parameters_of(child), name)

    def _hook_tables(self, owner: Any, names: tuple[str, ...]) -> Sequence[Mapping[int, Any]]:
        return [getattr(owner, name) for name in names]

    def is_hooked(self, module: nn.Module, besides: tuple[str, ...] = ()) -> bool:
        """Whether a call of `module` would fire a hook, other than those from the packages `besides`."""
        tables = *self._hook_tables(module, HOOK_TABLES), *self._hook_tables(GLOBAL_HOOKS, GLOBAL_HOOK_TABLES)
        packages = [getattr(hook, "__module__", None) or "" for table in tables for hook in table.values()]
        return not all(package.startswith(_OURS + besides) for package in packages)


def _weakly(owner: Any) -> Any:
    """A module holds its guard, and a cycle would keep its weights alive after `del`."""
    return weakref.proxy(owner) if isinstance(owner, nn.Module) else owner


def _snapshot(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_snapshot, value))
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list) else value


class Guard(Reader):
    """Remembers each read as a call into C, so that repeating hundreds of them takes microseconds."""

    def __init__(self) -> None:
        self._seen: set[tuple[Any, ...]] = set()
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._tables: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._types: list[type] = []
        self._dtypes: list[torch.dtype | None] = []

    def _watch(self, key: tuple[Any, ...], read: Callable[[], T]) -> T:
        value = read()
        if key not in self._seen:
            self._seen.add(key)
            self._reads.append(read)
            self._values.append(_snapshot(value))
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        return self._watch(("attribute", id(owner), name), partial(getattr, _weakly(owner), name, None))

    def _hook_tables(self, owner: Any, names: tuple[str, ...]) -> Sequence[Mapping[int, Any]]:
        return self._watch(("hooks", id(owner)), partial(operator.attrgetter(*names), _weakly(owner)))

    def result(self, function: Callable[[], T]) -> T:
        return self._watch(("result", function), function)

    def child(self, module: nn.Module, name: str) -> Any:
        return self._watch(("child", id(module), name), partial(children_of(module).get, name))

    def own(self, child: nn.Module, name: str) -> Any:
        return self._watch(("own", id(child), name), partial(vars(child).get, name))

    def has_own(self, module: nn.Module, name: str) -> bool:
        held = _weakly(module)
        return self._watch(("has", id(module), name), lambda: name in held.__dict__)

    def kind(self, table: Mapping[str, Any], name: str) -> tuple[type, torch.dtype | None]:
        kind, key = super().kind(table, name), ("kind", id(table), name)
        if key not in self._seen:
            self._seen.add(key)
            self._tables.append(table)
            self._names.append(name)
            self._types.append(kind[0])
            self._dtypes.append(kind[1])
        return kind

    def holds(self) -> bool:
        entries = list(map(dict.get, self._tables, self._names))  # type: ignore[arg-type]
        dtypes = map(getattr, entries, itertools.repeat("dtype"), itertools.repeat(None))
        if list(map(type, entries)) != self._types or list(dtypes) != self._dtypes:
            return False
        try:
            return [read() for read in self._reads] == self._values
        except ReferenceError:
            # A module that it watched is gone.
            return False
