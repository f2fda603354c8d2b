"""The guard: it records what a swap read from a module, and checks at each call that nothing has changed.

A swap reads modules only through a `Reader`, so nothing that it relies on goes unchecked.
"""

import functools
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
# Those of bitsandbytes' 4-bit parameters only turn a cache of weights on for the call.
_OURS = ("kernelgraft.", "bitsandbytes.nn.parametrize")


class Reader:
    """Reads without recording. The report uses one, and so does Dynamo, which has guards of its own."""

    def attribute(self, owner: Any, name: str) -> Any:
        """The attribute, or None. A list or a dict is watched with its contents."""
        return getattr(owner, name, None)

    def entry(self, table: dict[str, Any], name: str) -> Any:
        return table.get(name)

    def result(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)`. A guard holds the modules among `args` weakly."""
        return function(*args)

    def child(self, module: nn.Module, name: str) -> Any:
        return self.entry(children_of(module), name)

    def children(self, module: nn.Module) -> dict[str, Any]:
        return self.attribute(module, CHILDREN)

    def own(self, child: nn.Module, name: str) -> Any:
        """What is set on the instance. Not for the recognised module, which would then refer to itself."""
        return self.entry(child.__dict__, name)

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
    """A weak proxy for a module. It holds its guard, and a cycle would keep its weights alive."""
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
    """Records every read. Repeating a hundred of them takes microseconds."""

    def __init__(self) -> None:
        self._attributes, self._entries = _Reads(getattr), _Reads(dict.get)  # type: ignore[arg-type]
        self._results: dict[tuple[Any, ...], tuple[Callable[[], Any], Any]] = {}
        self._kinds_seen: set[tuple[int, str]] = set()
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._types: list[type] = []
        self._dtypes: list[torch.dtype | None] = []

    def attribute(self, owner: Any, name: str) -> Any:
        return self._attributes.add(owner, name)

    def entry(self, table: dict[str, Any], name: str) -> Any:
        return self._entries.add(table, name)

    def result(self, function: Callable[..., T], *args: Any) -> T:
        repeat = functools.partial(function, *map(_weakly, args))
        return self._results.setdefault((function, *map(id, args)), (repeat, function(*args)))[1]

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
            for function, value in self._results.values():
                if function() != value:
                    return False
        except (ReferenceError, RuntimeError, ValueError):
            # A module that it watched is gone, or a value has become an array, which has no one truth value.
            return False
        return True


class Watched(Generic[T]):
    """A cached result about many modules. Only the calls that need it pay for checking its guard."""

    def __init__(self, find: Callable[[nn.Module, Reader], T]) -> None:
        self._find = find
        self._guard: Guard | None = None
        self._found: T | Unsupported

    def expired(self) -> bool:
        """Whether the cached result no longer holds. It is then dropped."""
        if self._guard is None or self._guard.holds():
            return False
        self._guard = None
        del self._found
        return True

    def last(self, module: nn.Module) -> T:
        """The cached result, unchecked, or a new one if there is none. May raise `Unsupported`."""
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
