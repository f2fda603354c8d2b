"""Restore a layer's state from the forward pass while it is recomputed.

A program that has not asked for checkpointing may change the model before the backward pass.
"""

import contextlib
import operator
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

from torch import nn

from ...graft.libraries import peft, transformers
from ...kernels.runtime.recompute import Held
from ...kernels.runtime.torch_private import hook_tables, without_hooks, without_subclass_dispatch
from ..modules import Places, setting_names, tensors_in


class LayerPlaces:
    """Where a layer keeps its tensors, hooks, settings, configs' values and adapters' scales."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules, self.tensors, self.hooks = modules, tensors_in(modules), hook_tables(modules)
        # A pass sets the layer's checkpointing itself.
        own = [
            (vars(x), name) for x in modules for name in setting_names(x) if name != transformers.CHECKPOINTS
        ]
        configs = {id(x.config): getattr(x.config, "__dict__", {}) for x in modules if "config" in vars(x)}
        self.settings = Places([*own, *((config, name) for config in configs.values() for name in config)])
        self.scales = Places([(vars(x), peft.SCALES) for x in modules]).where(lambda x: isinstance(x, dict))


class LayerState:
    """A snapshot of a layer's places."""

    def __init__(self, places: LayerPlaces, lock: Any) -> None:
        # PEFT changes its scales in place.
        scales = Places([(own, name) for own in places.scales.read() for name in own])
        self.places, self.lock, self.tensors = places, lock, places.tensors.read()
        self.values = [(places.tensors, self.tensors), *((x, x.read()) for x in (places.settings, scales))]
        self.hooks = {id(hook): hook for hook in chain.from_iterable(map(dict.values, places.hooks))}
        self.classes = list(map(type, places.modules))
        self.required_grad = self._require_grad()
        self.weights = Held(list(compress(self.tensors, self.required_grad)))

    def _require_grad(self) -> list[bool]:
        with without_subclass_dispatch():
            return [x.requires_grad for x in self.tensors]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the snapshot back, for the block.

        Raises if a module's class has changed, or, as autograd would, a trainable weight in place.
        """
        self.weights.get()
        if list(map(type, self.places.modules)) != self.classes:
            raise RuntimeError(
                "kernelgraft: a layer is recomputed to save memory, and is no longer patched as it was in "
                "the forward pass. Run the backward pass before undoing or changing the patch."
            )
        with self.lock, contextlib.ExitStack() as stack:
            stack.enter_context(without_hooks(self.places.hooks, lambda hook: id(hook) not in self.hooks))
            for places, values in self.values:
                if not all(map(operator.is_, places.read(), values)):
                    stack.enter_context(places.holding(values))
            for x, then, now in zip(self.tensors, self.required_grad, self._require_grad(), strict=True):
                if then != now:
                    stack.callback(x.requires_grad_(then).requires_grad_, now)
            yield
