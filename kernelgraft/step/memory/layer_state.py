"""Have a recomputation find a layer as its first run did.

A program that has not asked for checkpointing may change the model before the backward pass.
"""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...kernels.runtime.recompute import Held
from ...kernels.runtime.torch_private import without_hooks
from ..modules import Places
from .survey import Survey


class Remembered(NamedTuple):
    places: Places
    values: list[Any]
    same: Callable[[Any, Any], bool] = operator.eq

    def restored(self) -> contextlib.AbstractContextManager[None]:
        is_unchanged = all(map(self.same, self.places.read(), self.values))
        return contextlib.nullcontext() if is_unchanged else self.places.holding(self.values)


class LayerState:
    """One layer's tensors, settings and hooks as they are now, and the decoder's `modes`."""

    def __init__(self, survey: Survey, index: int, modes: Remembered, lock: Any) -> None:
        tensors, settings = survey.tensors[index], survey.settings[index]
        self.lock, self.modes, self.weights = lock, modes, Held(survey.trainable[index].read())
        self.tensors = Remembered(tensors, tensors.read(), operator.is_)
        # PEFT changes its scales in place.
        self.settings = Remembered(settings, list(map(copy.copy, settings.read())))
        self.tables = survey.hooks[index]
        self.hooks = {id(hook): hook for table in filter(None, self.tables) for hook in table.values()}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Raises if a weight has changed in place, as autograd would."""
        self.weights.get()
        with (
            self.lock,
            self.modes.restored(),
            self.tensors.restored(),
            self.settings.restored(),
            without_hooks(self.tables, lambda hook: id(hook) not in self.hooks),
        ):
            yield
