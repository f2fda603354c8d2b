"""Call a listener for each Transformers model that is built, whenever its class was defined.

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
    # The context in which `from_pretrained` runs.
    loading: Callable[[], contextlib.AbstractContextManager[None]]


class _Thread(threading.local):
    building = False


_thread = _Thread()
_listener: Listener | None = None
# By class and name: our wrapper, and the attribute that the class itself had, if any.
_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}


def _replace(cls: type, name: str, wrapper: Any) -> None:
    _replaced[cls, name] = wrapper, vars(cls).get(name)
    setattr(cls, name, wrapper)


@contextlib.contextmanager
def nested() -> Iterator[bool]:
    """Models built in the block count as parts of another. Yields whether the block is the outermost."""
    outer, _thread.building = _thread.building, True
    try:
        yield not outer
    finally:
        _thread.building = outer


def _wrap_init(cls: Any) -> None:
    own = vars(cls).get("__init__")
    # DeepSpeed puts back the `__init__` that it found, so ours may have gone since the last model.
    if getattr(own, _WRAPS, None) is cls:
        return

    @functools.wraps(cls.__init__)
    def __init__(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        with nested() as outermost:
            if own is None:
                super(cls, self).__init__(*args, **kwargs)
            else:
                own(self, *args, **kwargs)
            if _listener is not None:
                _listener.initialised(self, cls)
                if outermost:
                    _listener.finished(self)

    setattr(__init__, _WRAPS, cls)
    _replace(cls, "__init__", __init__)


@functools.cache
def _wrap_new(base: Any) -> None:
    """Install `__new__` permanently: once a class has had one, CPython cannot restore `object`'s."""

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _listener is not None:
            for ancestor in cls.__mro__:
                if issubclass(ancestor, base):
                    _wrap_init(ancestor)
        new: Any = super(base, cls).__new__
        return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)

    base.__new__ = staticmethod(__new__)


def _wrap_loading(base: Any) -> None:
    """Wrap `from_pretrained`, in which a quantizer replaces modules and weights load after `__init__`."""
    load = inspect.getattr_static(base, "from_pretrained")

    @functools.wraps(base.from_pretrained)
    def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        with nested() as outermost:
            with contextlib.nullcontext() if _listener is None else _listener.loading():
                loaded = load.__get__(None, cls)(*args, **kwargs)
            if _listener is not None and outermost:
                # With `output_loading_info`, the model comes first.
                _listener.finished(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    _replace(base, "from_pretrained", classmethod(from_pretrained))


def listen(base: type, listener: Listener) -> None:
    """Start calling `listener` for the subclasses of `base`, which is `PreTrainedModel`."""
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
