"""Patch every model of a family that is built from now on, by wrapping its classes' `__init__`."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from torch import nn

from .apply import Patch, patch_model
from .table import ARCHITECTURES, SWITCHES, Switches, model_types_of

Request = tuple[Switches, bool]

_requests: dict[str, Request] = {}
# Per family: each wrapped class, our wrapper, and the `__init__` that the class itself had, if any.
_wrapped: dict[str, list[tuple[type, Any, Any]]] = {}


def _model_classes(family: str) -> Iterator[type]:
    from transformers import PreTrainedModel

    for architecture in ARCHITECTURES.values():
        package = f"transformers.models.{architecture.model_type}"
        if architecture.family != family or importlib.util.find_spec(package) is None:
            continue
        source = importlib.import_module(f"{package}.modeling_{architecture.model_type}")
        for name, cls in vars(source).items():
            is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel)
            if is_model and cls.__module__ == source.__name__ and not name.endswith("PreTrainedModel"):
                yield cls


def _wrap(cls: Any, family: str) -> tuple[type, Any, Any]:
    own, original = vars(cls).get("__init__"), cls.__init__

    @functools.wraps(original)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if family in _requests and is_supported(self):
            patch_model(self, *_requests[family])

    cls.__init__ = __init__
    return cls, __init__, own


def is_supported(model: Any) -> bool:
    """False for a vision tower, which is built as a model of its own."""
    return any(name in ARCHITECTURES for name in model_types_of(model.config))


def _set_request(family: str, request: Request | None) -> None:
    if request is not None:
        if family not in _wrapped:
            _wrapped[family] = [_wrap(cls, family) for cls in list(_model_classes(family))]
        _requests[family] = request
        return
    _requests.pop(family, None)
    for cls, wrapper, own in _wrapped.pop(family, ()):
        # If someone has wrapped ours since, it stays in their chain and does nothing.
        if vars(cls).get("__init__") is wrapper:
            if own is None:
                delattr(cls, "__init__")
            else:
                cls.__init__ = own  # type: ignore[misc]


class FuturePatch(Patch):
    """Undoing it stops the patching. Models built meanwhile keep their kernels."""

    def __init__(self, family: str, switches: Switches, strict: bool) -> None:
        self._family = family
        self._before = _requests.get(family)
        _set_request(family, (switches, strict))

    def undo(self) -> None:
        _set_request(self._family, None)

    def _restore(self) -> None:
        _set_request(self._family, self._before)

    def __str__(self) -> str:
        if self._family not in _requests:
            return f"kernelgraft no longer patches new {self._family} models"
        on = ", ".join(name for name in SWITCHES if name not in _requests[self._family][0].off)
        return (
            f"kernelgraft patches every {self._family} model built from now on "
            f"(switches on: {on or 'none'}). `kernelgraft.report(model)` describes one."
        )
