"""The swap of a model that generates. Its `generate` stays, and checks and prepares all its arguments."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.classes import current_parts, swaps_of
from ...graft.libraries import generation
from ...graft.swap import Swap
from ..decoder import Decoder
from ..graphs.state import has_graphs
from ..modules import decoder_in
from ..state import GENERATE, GRAPHS
from .gathered import as_unsharded
from .generation import run_loop


def generates(module: nn.Module) -> bool:
    return hasattr(type(module), generation.SAMPLE) and decoder_in(module) is not None


def _loop(name: str, upstream: type, model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    decoder = decoder_in(model)
    if not args and decoder is not None and swaps_of(decoder) and has_graphs(decoder):
        for part in current_parts(decoder):
            if isinstance(part, Decoder) and part.decoding is not None:
                with as_unsharded(model, kwargs):
                    return run_loop(name, upstream, model, decoder, part, input_ids, kwargs)
    return getattr(upstream, name)(model, input_ids, *args, **kwargs)


def _as_method(call: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """With the signature of `theirs`, which `generate` reads."""
    return functools.wraps(theirs)(lambda *args, **kwargs: call(*args, **kwargs))


@dataclass(frozen=True)
class GenerateSwap(Swap):
    """The report describes it among the switches of its decoder."""

    switch = GENERATE
    kernel = "generation loops"

    def configured(self, switches: Mapping[str, Any]) -> Swap | None:
        return self if switches[GENERATE] and switches[GRAPHS] else None

    def methods(self, upstream: type) -> Mapping[str, Callable[..., Any]]:
        ours = {name: functools.partial(_loop, name, upstream) for name in generation.LOOPS}
        ours[generation.PREPARE_CACHE] = functools.partial(generation.prepare_cache, upstream)
        return {name: _as_method(call, getattr(upstream, name)) for name, call in ours.items()}
