"""Spare checkpointed layers their recomputation, for as long as their activations fit a budget."""

import enum
import functools
from collections.abc import Hashable
from typing import Any

from torch import nn

from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader, Watched
from ...graft.libraries import transformers
from ..call import Call
from ..modules import check_reaches_layers, check_unwatched, kind_of, layers_of, modules_in, watch_tensors
from .footprint import Footprints

GIB = 2**30


class Policy(enum.Enum):
    """What a layer does with its activations."""

    KEEP = enum.auto()
    RECOMPUTE = enum.auto()


def default_policy(layer: nn.Module) -> Policy:
    return Policy.RECOMPUTE if transformers.is_checkpointed(layer) else Policy.KEEP


def survey(decoder: nn.Module, reader: Reader) -> list[Hashable]:
    """The kind of each layer. Raises `Unsupported` if one cannot be measured, or must be recomputed.

    A sharded layer gathers its weights again to be recomputed, and ranks with other batches would not agree.
    """
    check_reaches_layers(decoder, reader)
    layers = layers_of(decoder, reader)
    if not any(reader.own(layer, transformers.CHECKPOINTS) for layer in layers):
        raise quiet(Code.CHECKPOINTING, "checkpointing is off, so nothing is recomputed")
    modules = [module for layer in layers for module in modules_in(layer, reader)]
    for module in modules:
        check_unwatched(module, reader)
    watch_tensors(modules, reader)
    number = functools.cache(lambda kind: object())
    return [number(kind_of(layer, reader)) for layer in layers]


class Budget:
    def __init__(self, gib: float) -> None:
        self.bytes = gib * GIB
        # What was measured lasts as long as the layers that it was measured on.
        self.layers = Watched(lambda decoder, reader: (survey(decoder, reader), Footprints()))

    def applies(self, call: Call) -> bool:
        """True, or else it raises `Unsupported`."""
        return bool(self.layers.current(call.decoder))

    def for_step(self, decoder: nn.Module) -> "Spending":
        return Spending(self.bytes, *self.layers.last(decoder))


class Spending:
    """One forward pass's share. The layers ask in their order."""

    def __init__(self, left: float, kinds: list[Hashable], footprints: Footprints) -> None:
        self.left, self.kinds, self.footprints = left, kinds, footprints

    def policy(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Policy:
        if default_policy(layer) is Policy.KEEP:
            return Policy.KEEP
        needed = self.footprints.of(layer, self.kinds[index], args, kwargs)
        if needed > self.left:
            return Policy.RECOMPUTE
        self.left -= needed
        return Policy.KEEP
