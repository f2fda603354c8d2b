"""Find out whether a plan may change how often a decoder's layers run."""

import functools
from collections.abc import Hashable
from itertools import chain
from typing import NamedTuple

from torch import nn

from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Reader
from ...graft.libraries import transformers
from ...kernels.runtime.torch_private import parameters_of
from ...swaps.kinds import Kind, classify
from ..modules import (
    Places,
    check_is_stock_attention,
    check_known,
    unwatched_layers,
    watch_tensors,
)
from ..packing.survey import BY_TOKEN
from ..sharding import Sharding, sharding_of
from .layer_state import LayerPlaces
from .sizes import mixers_of

SAME_CALLS = "ZeRO-3 needs all ranks to call the same modules equally often"


class Survey(NamedTuple):
    sharding: Sharding
    # The last layer's trainable parameters. Their gradients show whether steps accumulate.
    last_trainable: Places
    places: list[LayerPlaces]
    mixers: list[list[str]]
    # By the kind of layer and the batch's size: what a layer was measured to keep, over the estimate.
    corrections: dict[Hashable, dict[int, float]]
    # Why a layer failed to run in tiles, once one has.
    untiled: list[Unsupported]
    # Why a layer might keep state or call other ranks, if it has code that we do not know.
    unknown: Unsupported | None


def _unknown_code(modules: list[nn.Module], reader: Reader) -> Unsupported | None:
    try:
        for module in modules:
            check_known(module, reader, BY_TOKEN)
            if classify(module) is Kind.ATTENTION and hasattr(module, "config"):
                check_is_stock_attention(module, reader)
    except Unsupported as cause:
        return cause.copy()
    return None


def survey(decoder: nn.Module, reader: Reader) -> Survey:
    """Raises `Unsupported` unless nobody would notice that a layer runs more often, or less."""
    modules = unwatched_layers(decoder, reader)
    layers, everything = [own[0] for own in modules], list(chain.from_iterable(modules))
    sharding = sharding_of(modules, reader)
    if not getattr(decoder, "supports_gradient_checkpointing", False) or not all(
        hasattr(layer, transformers.CHECKPOINTS) for layer in layers
    ):
        raise quiet(Code.MODULE, "its layers do not support gradient checkpointing")
    if sharding is Sharding.ZERO3 and reader.result(
        functools.partial(transformers.offloads, vars(layers[0]))
    ):
        raise quiet(Code.SHARDED, "its layers are sharded, and Transformers offloads them")
    watch_tensors(everything, reader)
    last = Places.of_tensors(list(map(parameters_of, modules[-1])))
    return Survey(
        sharding,
        last_trainable=last.where(lambda x: x.requires_grad),
        places=list(map(LayerPlaces, modules)),
        mixers=list(map(mixers_of, layers)),
        corrections={},
        untiled=[],
        unknown=_unknown_code(everything, reader),
    )
