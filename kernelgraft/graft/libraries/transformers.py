"""Transformers' conventions that hold for every model."""

import contextlib
import enum
import functools
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.checkpoint
from torch import nn

from ..proxy import shadowed

# Its hooks record hidden states and attention weights, and only when a keyword asks for them.
HOOKS = "transformers.utils."
# Gradient checkpointing's hooks only make the embeddings require a gradient.
HARMLESS_HOOKS = ("transformers.modeling_utils", HOOKS, "peft.")
# The switch, and the output that it turns on.
ROUTER_LOGITS, ROUTERS = "output_router_logits", "router_logits"
RECORDED = ("output_hidden_states", ROUTER_LOGITS, "output_attentions")
# The older and the newer name of the argument, and of the output's field.
CACHE = ("past_key_values", "cache")
# They pass through the decoder on their way to nowhere.
FOR_THE_LOSS = ("labels", "num_items_in_batch", "shift_labels", "ignore_index")
CHECKPOINTS, CHECKPOINT_FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"

_RANDOM = re.compile(r".*(dropout|pdrop|drop_prob|jitter).*")
_GENERAL = {"use_cache", "cache_position", "position_ids", "return_dict", "ignore_index", "shift_labels"}
# Some decoders hand these to all their layers' children, for the few that read them.
_GENERAL |= {"input_ids", "position_embeddings"}


@functools.cache
def is_usual_keyword(name: str) -> bool:
    """Whether Transformers hands this keyword down through any model, or we do. Our swaps know those."""
    from transformers.utils import TransformersKwargs

    return name in TransformersKwargs.__annotations__ or name in _GENERAL or name.startswith("_kernelgraft")


@functools.cache
def keywords_read_by(function: Any) -> frozenset[Any]:
    """Those that an attention function names, as a parameter or as a key. It ignores all others."""
    code = inspect.unwrap(function).__code__
    return frozenset((*code.co_varnames[: code.co_argcount], *code.co_consts))


def transposed_linear() -> type[nn.Module]:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    from transformers.pytorch_utils import Conv1D

    return Conv1D


def cache_in(given: Mapping[str, Any]) -> Any:
    """The cache among a call's arguments or an output's fields, or None."""
    for name in CACHE:
        if given.get(name) is not None:
            return given[name]
    return None


def setting(name: str, given: Mapping[str, Any], config: Any) -> Any:
    """A call's argument, or else the config's."""
    value = given.get(name)
    return getattr(config, name, None) if value is None else value


def rates_in(owner: Any) -> list[str]:
    """The settings of a module or a config that, unless zero, make it draw random numbers in training."""
    names = [name for name, value in vars(owner).items() if isinstance(value, float)]
    return ["p"] if isinstance(owner, nn.Dropout) else list(filter(_RANDOM.fullmatch, names))


def random_rates(owner: Any) -> list[str]:
    """Those of them that are not zero."""
    return [name for name in rates_in(owner) if vars(owner)[name]]


def attention_of(config: Any) -> Any:
    """The name of its attention's implementation."""
    return config._attn_implementation


class Implementation(enum.Enum):
    """Its own kinds of attention, by the first part of their functions' names."""

    EAGER = "eager"
    SDPA = "sdpa"
    FLASH = "flash_attention"
    FLEX = "flex_attention"


def implementation_of(config: Any) -> Implementation | None:
    """By name alone. The flash attentions include those on the Hub."""
    name = str(attention_of(config))
    return Implementation.FLASH if "flash" in name else _IMPLEMENTATIONS.get(name)


_IMPLEMENTATIONS = {kind.value: kind for kind in Implementation}


def use_default_attention(config: Any) -> None:
    """Choose SDPA where the model has it, and otherwise eager."""
    config._attn_implementation = None


def flash_arguments(config: Any, tokens: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the installed flash kernel gets for an attention function's keywords. It may lack some."""
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

    _, convert = lazy_import_flash_attention(attention_of(config))
    named = {name: given[name] for name in ("dropout", "sliding_window", "softcap", "s_aux") if name in given}
    # Newer releases have a second function, for decoding.
    return (convert[0] if isinstance(convert, tuple) else convert)(tokens, tokens, True, **named)


def flash_boundaries(positions: Any) -> Any:
    """The `cu_seqlens` that its flash attentions take from one row's positions."""
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    return prepare_fa_kwargs_from_position_ids(positions)[0][0]


def rescales_rope(config: Any) -> bool:
    """Whether its RoPE depends on the longest position in a batch."""
    return bool(re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))))


def longest_without_rescaling(config: Any) -> float:
    """The length up to which its RoPE stays as it is."""
    originals = re.findall(
        r"original_max_position_embeddings': (\d+)", str(getattr(config, "rope_parameters", ""))
    )
    return min([*map(int, originals), config.max_position_embeddings]) if rescales_rope(config) else math.inf


def is_checkpointed(module: nn.Module) -> bool:
    return module.training and bool(module.__dict__.get(CHECKPOINTS))


def plain_checkpoint_options(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of a layer's checkpointing function, if that recomputes all of it and does nothing else.

    Turning checkpointing off and on again, as TRL does at each step, makes a new function of equal options.
    """
    function, options = settings.get(CHECKPOINT_FUNCTION), {}
    if isinstance(function, functools.partial):
        options, function = dict(function.keywords), function.func
    usual = options.keys() <= {"use_reentrant", "determinism_check", "early_stop", "preserve_rng_state"}
    return options if usual and function is torch.utils.checkpoint.checkpoint else None


def offloads(settings: Mapping[str, Any]) -> bool:
    """Whether a layer's checkpointing function is that of Transformers' own `offload` option."""
    function = getattr(settings.get(CHECKPOINT_FUNCTION), "func", None)
    is_theirs = getattr(function, "__module__", None) == "transformers.modeling_utils"
    return is_theirs and "save_on_cpu" in function.__code__.co_names  # type: ignore[union-attr]


def is_reentrant(settings: Mapping[str, Any]) -> bool:
    """Whether a layer has the kind of checkpointing that runs its first pass without gradients."""
    function = settings.get(CHECKPOINT_FUNCTION)
    return (
        bool(settings.get(CHECKPOINTS))
        and getattr(function, "keywords", {}).get("use_reentrant") is not False
    )


@functools.cache
def _collector() -> Any:
    from transformers.utils.output_capturing import _active_collector

    return _active_collector


def recorded() -> dict[str, list[Any]]:
    """By the output's name, the lists to which the hooks append during the running call of a model."""
    return {name: values for name, values in (_collector().get() or {}).items() if not name.startswith("_")}


@contextlib.contextmanager
def recording_apart() -> Iterator[dict[str, list[Any]]]:
    """What the hooks record in the block goes to the lists that this yields, and not to the model."""
    # What a hook records may depend on how much is there already.
    before = recorded()
    own = {**(_collector().get() or {}), **{name: list(values) for name, values in before.items()}}
    token, new = _collector().set(own), dict[str, list[Any]]()
    try:
        yield new
    finally:
        _collector().reset(token)
        new |= {name: own[name][len(values) :] for name, values in before.items()}


def without_checkpointing(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    return shadowed(layer, CHECKPOINTS, False) if vars(layer).get(CHECKPOINTS) else contextlib.nullcontext()


@contextlib.contextmanager
def with_checkpointing(model: nn.Module) -> Iterator[None]:
    """Checkpoint all of the model's layers in the block, if it allows that."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    allowed = any(getattr(type(m), "supports_gradient_checkpointing", False) for m in model.modules())
    recompute = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    layers = [m for m in model.modules() if allowed and isinstance(m, GradientCheckpointingLayer)]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if not vars(layer).get(CHECKPOINTS):
                stack.enter_context(shadowed(layer, CHECKPOINTS, True))
                stack.enter_context(shadowed(layer, CHECKPOINT_FUNCTION, recompute))
        yield
