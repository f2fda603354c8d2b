"""Upstream's code as it was probed, so that a later monkeypatch is seen, and runs."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .fallbacks import Code, Unsupported, warning
from .guard import Reader
from .libraries import hub, liger, transformers
from .rebind import names_in, wrapped_functions

REPLACED_AFTER = "{} was replaced after patching, and the replacement runs; patch again to have it probed"


class UpstreamCode:
    """What some functions find under the names that they use: globals, methods and those of `F`."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self._cls = cls
        self._visited: set[FunctionType] = set()
        self._bindings: list[tuple[Any, str, Any]] = [(cls, "forward", cls.forward)]
        # Those that Dynamo can compare by identity.
        self._functions = list(self._bindings)
        self._methods: list[str] = []
        self._keywords: set[str] = set()
        self._takes_any_keyword = False

    def add(self, function: Any, *, given_keywords: bool = False) -> None:
        """Watch `function` and its helpers.

        `given_keywords` marks a helper that we replace, and to which the forward passes on its keywords.
        """
        function = hub.function_in(function)
        if not isinstance(function, FunctionType) or function in self._visited:
            return
        self._visited.add(function)
        home = function.__globals__.get("__name__", "")
        is_upstreams = home.startswith("transformers.") or home == self._cls.__module__
        if given_keywords:
            code = function.__code__
            self._keywords.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            self._takes_any_keyword |= not is_upstreams and bool(code.co_flags & inspect.CO_VARKEYWORDS)
        for inner in wrapped_functions(function).values():
            self.add(inner, given_keywords=given_keywords)
        # Another package's globals may be state that changes as it runs.
        if is_upstreams and getattr(sys.modules.get(home), "__dict__", None) is function.__globals__:
            for name in sorted(names_in(function.__code__)):
                self._add_name(sys.modules[home], name)

    def _add_name(self, home: Any, name: str) -> None:
        if name in vars(home):
            value = self.bind(home, name)
            if getattr(hub.function_in(value), "__module__", None) == home.__name__:
                self.add(value)
        # DeepSpeed replaces `linear` with the same formula.
        if name != "linear" and inspect.isroutine(vars(F).get(name)):
            self.bind(F, name)
        if not hasattr(nn.Module, name) and isinstance(getattr(self._cls, name, None), FunctionType):
            self._methods.append(name)
            self.add(self.bind(self._cls, name))

    def bind(self, owner: Any, name: str) -> Any:
        """Watch one attribute of a class or of a Python module."""
        value = getattr(owner, name)
        if not any(known is owner and known_name == name for known, known_name, _ in self._bindings):
            self._bindings.append((owner, name, value))
            if isinstance(value, FunctionType | nn.Module):
                self._functions.append((owner, name, value))
        return value

    def fallback(self, module: nn.Module, reader: Reader) -> Unsupported | None:
        for owner, name, value in self._functions if torch.compiler.is_compiling() else self._bindings:
            now = reader.attribute(owner, name)
            if now is not value:
                what = f"{owner.__name__.rpartition('.')[2]}.{name}"
                return warning(Code.REPLACED, liger.has_replaced({what: now}) or REPLACED_AFTER.format(what))
        for name in self._methods:
            if name in module.__dict__:
                return warning(Code.REPLACED, f"its method {name} is replaced on the instance")
        return None

    def keyword_fallback(self, given: Mapping[str, Any], own: Iterable[str]) -> Unsupported | None:
        """A fallback if ours would swallow a keyword that a replaced helper reads, and is not in `own`."""
        for name in given:
            read = self._takes_any_keyword or name in self._keywords
            if read and name not in own and not transformers.is_usual_keyword(name):
                return warning(Code.ARGUMENT, f"it was given {name}, which our kernel does not know")
        return None

    @property
    def reads_keywords(self) -> bool:
        return self._takes_any_keyword or bool(self._keywords)


def is_stock(function: Any, package: str) -> bool:
    """Whether `function` is the one that `package` defines, and nobody's replacement or wrapper."""
    return getattr(function, "__module__", None) == package and not hasattr(function, "__wrapped__")


def has_stock_forward(cls: type, reader: Reader) -> bool:
    return is_stock(reader.attribute(cls, "forward"), cls.__module__)


def homes_of(function: Any) -> list[str]:
    """The Python modules in which `function` and those that it wraps were written."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return [home, *homes_of(function.__wrapped__)] if hasattr(function, "__wrapped__") else [home]


def is_written_in(function: Any, *packages: str) -> bool:
    """Whether `function` and every decorator around it come from `packages`."""
    return all(home.startswith(packages) for home in homes_of(function))
