"""Have a recomputation find a layer as its first run did.

A program that has not asked for checkpointing may change the model before the backward pass.
"""

import contextlib
import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from ...graft.libraries import peft, transformers
from ...kernels.runtime.recompute import Held
from ...kernels.runtime.torch_private import hook_tables, without_hooks, without_subclass_dispatch
from ..modules import Places, setting_names, tensors_in


class LayerPlaces:
    """Where all is kept that decides what a layer computes."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors, self.hooks = tensors_in(modules), hook_tables(modules)
        # A pass sets the layer's checkpointing itself.
        self.settings = Places(
            [
                (vars(x), name)
                for x in modules
                for name in setting_names(x)
                if name != transformers.CHECKPOINTS
            ]
        )
        self.scales = Places([(vars(x), peft.SCALES) for x in modules]).where(lambda x: isinstance(x, dict))


class LayerState:
    """What those places hold now."""

    def __init__(self, places: LayerPlaces, lock: Any) -> None:
        # PEFT changes its scales in place.
        scales = Places([(own, name) for own in places.scales.read() for name in own])
        self.values = [(each, each.read()) for each in (places.tensors, places.settings, scales)]
        self.lock, self.tensors, self.tables = lock, places.tensors.read(), places.hooks
        self.hooks = {id(hook): hook for hook in chain.from_iterable(map(dict.values, self.tables))}
        self.trains = self._train_now()
        self.weights = Held([x for x, trains in zip(self.tensors, self.trains, strict=True) if trains])

    def _train_now(self) -> list[bool]:
        with without_subclass_dispatch():
            return [x.requires_grad for x in self.tensors]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Raises if a trainable weight has changed in place, as autograd would."""
        self.weights.get()
        with self.lock, contextlib.ExitStack() as stack:
            stack.enter_context(without_hooks(self.tables, lambda hook: id(hook) not in self.hooks))
            for places, values in self.values:
                if not all(map(operator.is_, places.read(), values)):
                    stack.enter_context(places.holding(values))
            for x, then, now in zip(self.tensors, self.trains, self._train_now(), strict=True):
                if then != now:
                    stack.callback(x.requires_grad_(then).requires_grad_, now)
            yield
