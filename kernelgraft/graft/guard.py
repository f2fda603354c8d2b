"""The guard: everything that a recognition read, and whether it still reads the same.

A recogniser reads modules only through a `Reader`, so nothing that it relied on goes unwatched.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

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
from .fallbacks import Unsupported

T = TypeVar("T")
_NONE, _DTYPE = itertools.repeat(None), itertools.repeat("dtype")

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

    def kind(self, table: dict[str, Any], name: str) -> tuple[type, torch.dtype | None]:
        """The type and dtype of an entry. The entry itself is not watched, and is read at each call."""
        value = table.get(name)
        return type(value), getattr(value, "dtype", None)

    def parameter_kind(self, child: nn.Module, name: str) -> tuple[type, torch.dtype | None]:
        return self.kind(parameters_of(child), name)

    def is_hooked(self, module: nn.Module, besides: tuple[str, ...] = ()) -> bool:
        """Whether a call of `module` would fire a hook, other than `verify`'s and those from `besides`."""
        tables = [self.attribute(module, name) for name in HOOK_TABLES]
        tables += [self.attribute(GLOBAL_HOOKS, name) for name in GLOBAL_HOOK_TABLES]
        packages = [getattr(hook, "__module__", None) or "" for table in tables for hook in table.values()]
        return not all(package.startswith(_OURS + besides) for package in packages)


def _weakly(owner: Any) -> Any:
    """A module holds its guard, and a cycle would keep its weights alive after `del`."""
    return weakref.proxy(owner) if isinstance(owner, nn.Module) else owner


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        # Past a subclass's own lookup: that of Transformers' activations builds a module.
        return dict(dict.items(value))
    return list(value) if isinstance(value, list) else value


class _Reads:
    """Calls of one C function, which `map` repeats without a Python frame, and what they gave."""

    def __init__(self, read: Callable[[Any, Any, None], Any]) -> None:
        self.read = read
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.values: list[Any] = []
        self._seen: set[tuple[int, str]] = set()

    def add(self, owner: Any, name: str) -> Any:
        value = self.read(owner, name, None)
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            self.owners.append(_weakly(owner))
            self.names.append(name)
            self.values.append(_snapshot(value))
        return value


class Guard(Reader):
    """Remembers every read. Repeating a hundred of them takes microseconds."""

    def __init__(self) -> None:
        self._attributes, self._entries = _Reads(getattr), _Reads(dict.get)  # type: ignore[arg-type]
        self._results: dict[Callable[[], Any], Any] = {}
        self._kinds_seen: set[tuple[int, str]] = set()
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._types: list[type] = []
        self._dtypes: list[torch.dtype | None] = []

    def attribute(self, owner: Any, name: str) -> Any:
        return self._attributes.add(owner, name)

    def result(self, function: Callable[[], T]) -> T:
        return self._results.setdefault(function, function())

    def child(self, module: nn.Module, name: str) -> Any:
        return self._entries.add(children_of(module), name)

    def own(self, child: nn.Module, name: str) -> Any:
        return self._entries.add(vars(child), name)

    def has_own(self, module: nn.Module, name: str) -> bool:
        held = _weakly(module)
        return self.result(lambda: name in held.__dict__)

    def kind(self, table: dict[str, Any], name: str) -> tuple[type, torch.dtype | None]:
        kind = super().kind(table, name)
        if (id(table), name) not in self._kinds_seen:
            self._kinds_seen.add((id(table), name))
            self._tables.append(table)
            self._keys.append(name)
            self._types.append(kind[0])
            self._dtypes.append(kind[1])
        return kind

    def holds(self) -> bool:
        tensors = list(map(dict.get, self._tables, self._keys))
        if (
            list(map(type, tensors)) != self._types
            or list(map(getattr, tensors, _DTYPE, _NONE)) != self._dtypes
        ):
            return False
        try:
            for reads in (self._attributes, self._entries):
                if list(map(reads.read, reads.owners, reads.names, _NONE)) != reads.values:
                    return False
            for function, value in self._results.items():
                if function() != value:
                    return False
        except (ReferenceError, RuntimeError, ValueError):
            # A module that it watched is gone, or a value has become an array, which has no one truth value.
            return False
        return True


class Watched(Generic[T]):
    """A finding about many modules, behind a guard that only the calls which need the finding pay for."""

    def __init__(self, find: Callable[[nn.Module, Reader], T]) -> None:
        self._find = find
        self._guard: Guard | None = None
        self._found: T | Unsupported

    def expired(self) -> bool:
        """Whether there was a finding that no longer holds. It is then forgotten."""
        if self._guard is None or self._guard.holds():
            return False
        self._guard = None
        del self._found
        return True

    def last(self, module: nn.Module) -> T:
        """The finding, unchecked, or a new one if there is none. May raise `Unsupported`."""
        if self._guard is None:
            guard = Guard()
            try:
                self._found = self._find(module, guard)
            except Unsupported as fallback:
                self._found = fallback.copy()
            self._guard = guard
        if isinstance(self._found, Unsupported):
            raise self._found.copy()
        return self._found

    def current(self, module: nn.Module) -> T:
        self.expired()
        return self.last(module)
