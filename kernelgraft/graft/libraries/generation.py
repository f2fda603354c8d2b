"""What we know of Transformers' generation loops and of its dynamic cache."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..code import is_stock
from ..proxy import Proxy
from . import transformers

# The methods that `generate` calls once it has checked and prepared its arguments.
LOOPS = SAMPLE, BEAM_SEARCH, ASSISTED = "_sample", "_beam_search", "_assisted_decoding"
PREPARE_CACHE = "_prepare_cache_for_generation"
LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer")
HOME = "transformers.generation."
_CACHES = "transformers.cache_utils"
_LAYERS = {
    "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer",
}  # fmt: skip
# Those that `generate` has made. Nobody else can read one, unless it is returned.
own_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def has_own_loops(cls: type) -> bool:
    return not all(is_stock(getattr(cls, name, None), f"{HOME}utils") for name in (SAMPLE, BEAM_SEARCH))


def prefill(model: Any, input_ids: Tensor, config: Any, kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, kwargs, is_first_iteration=not config.is_assistant)


def next_inputs(model: Any, outputs: Any, input_ids: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What the model would be given for the token after the prefill. `input_ids` end in that token."""
    kwargs = model._update_model_kwargs_for_generation(outputs, dict(kwargs), is_encoder_decoder=False)
    return model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **kwargs)


def with_prefill(model: Any, outputs: Any) -> Any:
    """A model for a loop whose prefill has run."""
    return Proxy(model, _prefill=lambda *args, **kwargs: outputs)


def with_steps(
    model: Any, first: Tensor, step: Callable[[Tensor], Tensor], reorder: Callable[[Tensor], None]
) -> Any:
    """A model for a loop. `first` are the prefill's logits, and `step` makes the next from the sequences."""

    def reorder_cache(cache: Any, beams: Tensor) -> Any:
        reorder(beams)
        return cache

    return Proxy(
        model,
        lambda input_ids, **_: _Logits(step(input_ids)),
        prepare_inputs_for_generation=lambda input_ids, **_: {"input_ids": input_ids},
        _prefill=lambda *args, **kwargs: _Logits(first),
        _update_model_kwargs_for_generation=lambda outputs, kwargs, **_: kwargs,
        _reorder_cache=reorder_cache,
        # It would take the experts off our kernels.
        _optimize_model_for_decode=contextlib.nullcontext,
    )


class _Logits(dict[str, Any]):
    """An output without a cache."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


def prepare_cache(
    upstream: Any, model: Any, config: Any, kwargs: dict[str, Any], *args: Any, **named: Any
) -> Any:
    """Transformers' method, after which we know whether the cache is the call's own or the program's."""
    is_given = transformers.cache_in(kwargs) is not None
    result = getattr(upstream, PREPARE_CACHE)(model, config, kwargs, *args, **named)
    if not is_given and (cache := transformers.cache_in(kwargs)) is not None:
        own_caches.add(cache)
    return result


def unknown_in(cache: Any) -> str | None:
    """The class in `cache` that does more than to append keys and values, or to keep recurrent states."""
    from transformers import DynamicCache

    if type(cache) is not DynamicCache or cache.offloading:
        return "offloaded " * getattr(cache, "offloading", False) + type(cache).__name__
    for layer in cache.layers:
        cls = type(layer)
        if cls.__module__ != _CACHES or cls.__name__ not in _LAYERS or getattr(layer, "record_past", False):
            return cls.__name__
    return None


def new_cache(config: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=config)


def window_of(layer: Any) -> int:
    """A layer of the cache keeps one token fewer than this, or all for zero."""
    return getattr(layer, "sliding_window", 0)


def keeping_all(cache: Any) -> Any:
    """An empty cache like this empty one, whose sliding layers keep every token."""
    from transformers import DynamicLayer

    own = copy.deepcopy(cache)
    own.layers = [DynamicLayer() if window_of(x) and not has_states(x) else x for x in own.layers]
    return own


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def has_states(layer: Any) -> bool:
    return hasattr(layer, "recurrent_states")


def set_keys(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """Give a layer the last of the `length` tokens that it has seen."""
    layer.keys, layer.values = keys, values
    if window_of(layer):
        layer.cumulative_length = length
