"""Hear of each Transformers model as it is made, whatever its class and whenever that was defined.

`PreTrainedModel.__new__` wraps a class's `__init__` just before its first use. Wrapping it as the class is
defined would not do, since Transformers' class decorators look up the file that `__init__` comes from.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

_WRAPS = "_kernelgraft_wraps"


@dataclass(frozen=True)
class Listener:
    # The `__init__` of this class, which is the model's or one of its bases, has returned.
    initialised: Callable[[nn.Module, type], None]
    # A model that is no part of another is whole, and has its weights if it came from `from_pretrained`.
    finished: Callable[[nn.Module], None]


class _Thread(threading.local):
    building = False


_thread = _Thread()
_listener: Listener | None = None
# By class and name: our wrapper, and the attribute that the class itself had, if any.
_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}


def _replace(cls: type, name: str, wrapper: Any) -> None:
    _replaced[cls, name] = wrapper, vars(cls).get(name)
    setattr(cls, name, wrapper)


def _building(make: Callable[[], Any], model_in: Callable[[Any], nn.Module]) -> Any:
    """Models that are made meanwhile, by `make` or by the listener, are parts of this one."""
    nested, _thread.building = _thread.building, True
    try:
        made = make()
        if _listener is not None and not nested:
            _listener.finished(model_in(made))
        return made
    finally:
        _thread.building = nested


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For a model that we build for ourselves."""
    nested, _thread.building = _thread.building, True
    try:
        yield
    finally:
        _thread.building = nested


def _initialise(model: nn.Module, cls: Any, own: Any, args: Any, kwargs: Any) -> None:
    def make() -> None:
        if own is None:
            super(cls, model).__init__(*args, **kwargs)
        else:
            own(model, *args, **kwargs)
        if _listener is not None:
            _listener.initialised(model, cls)

    _building(make, lambda _: model)


def _wrap_init(cls: Any) -> None:
    own = vars(cls).get("__init__")
    # DeepSpeed puts back the `__init__` that it found, so ours may have gone since the last model.
    if getattr(own, _WRAPS, None) is cls:
        return

    @functools.wraps(cls.__init__)
    def __init__(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        _initialise(self, cls, own, args, kwargs)

    setattr(__init__, _WRAPS, cls)
    _replace(cls, "__init__", __init__)


@functools.cache
def _wrap_new(base: Any) -> None:
    """For good: once a class has had a `__new__`, CPython cannot go back to `object`'s."""

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _listener is not None:
            for ancestor in cls.__mro__:
                if issubclass(ancestor, base):
                    _wrap_init(ancestor)
        new: Any = super(base, cls).__new__
        return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)

    base.__new__ = staticmethod(__new__)


def _wrap_loading(base: Any) -> None:
    """Loading goes on after `__init__`: a quantiser replaces modules, and the weights arrive."""
    load = inspect.getattr_static(base, "from_pretrained")

    @functools.wraps(base.from_pretrained)
    def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _building(
            functools.partial(load.__get__(None, cls), *args, **kwargs),
            # With `output_loading_info`, the model comes first.
            lambda loaded: loaded[0] if isinstance(loaded, tuple) else loaded,
        )

    _replace(base, "from_pretrained", classmethod(from_pretrained))


def listen(base: type, listener: Listener) -> None:
    """`base` is `PreTrainedModel`."""
    global _listener
    if _listener is None:
        _wrap_new(base)
        _wrap_loading(base)
    _listener = listener


def stop_listening() -> None:
    global _listener
    _listener = None
    while _replaced:
        (cls, name), (wrapper, own) = _replaced.popitem()
        # If someone has wrapped ours since, it stays in their chain and does nothing.
        if vars(cls).get(name) is wrapper:
            if own is None:
                delattr(cls, name)
            else:
                setattr(cls, name, own)
