"""Change a forward by a proxy: it runs on an object that finds other things under a few names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Proxy:
    """Stands for `module`, with the attributes `own`. Other reads and all writes go to the module.

    With `call`, it stands for a child, and calling it calls that.
    """

    # Dynamo looks at an instance before `__init__` has run.
    _module: Any = None
    _call: Any = None

    def __init__(self, module: Any, call: Callable[..., Any] | None = None, /, **own: Any) -> None:
        own["_module"], own["_call"] = module, module if call is None else call
        for name, value in own.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)
        setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        self.__dict__.pop(name, None)
        delattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The module's class, for `isinstance` and `super`."""
        return self._module.__class__

    @property
    def forward(self) -> Any:
        """The module's forward. Transformers looks for it on the type, to checkpoint only the outermost."""
        return self._module.forward


class Factor:
    """Stands for f(x) until it is multiplied, so that `times(x, other)` can fuse the two. Other uses fail."""

    def __init__(self, times: Callable[..., Any], x: Any) -> None:
        self.times, self.x = times, x

    def __mul__(self, other: Any) -> Any:
        return self.times(self.x, other)

    __rmul__ = __mul__

    def unflatten(self, *args: Any) -> "Factor":
        return Factor(self.times, self.x.unflatten(*args))


def real_module(module: Any) -> Any:
    while type(module) is Proxy:
        module = module._module
    return module


@contextlib.contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Have `owner` itself find `value` under `name` in the block. What someone sets there meanwhile stays."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value:
            if not before:
                del own[name]
            own.update(before)
