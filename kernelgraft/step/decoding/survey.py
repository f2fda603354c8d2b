"""Check that a model, and one call of `generate`, can be decoded from graphs, or raise `Unsupported`."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ...graft.classes import instance_forward, upstream_class
from ...graft.code import homes_of
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import accelerate, generation, hub, transformers, trl
from ...kernels.runtime.torch_private import (
    COMPILED_CALL,
    dispatch_mode_count,
    function_mode_count,
    is_compiled,
)
from ..graphs import survey as replayable
from ..modules import check_known, decoder_in, layers_of, name_of, watch_tensors
from ..packing import survey as packable
from .steps import states_in

# A forward on the instance may come from these: mixed precision, and TRL's head, which generation passes by.
_WRAPPERS = ("accelerate.", "torch.amp.", "trl.", "transformers.", "kernelgraft.")


def _check_cache(cache: Any) -> None:
    if unknown := generation.unknown_in(cache):
        raise quiet(Code.CACHE, f"we do not know its cache, which has a {unknown}")


def check_decoder(decoder: Any, reader: Reader) -> None:
    _check_cache(generation.new_cache(decoder.config))
    for layer in packable.survey(decoder, reader):
        if layer.attention is packable.Attention.PADDED or not layer.is_causal:
            raise quiet(Code.MODULE, "its attention is not one that can read a paged cache")
    replayable.survey(decoder, reader, trains=False)


def _around_layers(module: nn.Module, decoder: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules that a step may call, beside the layers. A tower only runs in the prefill."""
    from transformers import PreTrainedModel

    if module not in layers and (not isinstance(module, PreTrainedModel) or decoder in module.modules()):
        yield module
        for child in module.children():
            yield from _around_layers(child, decoder, layers)


def _code_around(reference: Callable[[], Any]) -> tuple[Any, ...]:
    """What runs when a module is called, beside its class's forward, and the identities of its children.

    The guard keeps only this, since the decoder holds the guard, and must not hold the model around it.
    Hooks count by their kind, since turning checkpointing on adds another harmless one each time.
    """
    if (module := reference()) is None:
        raise ReferenceError
    reader, forward = Reader(), instance_forward(module)
    # Transformers gives the activations of heads and projectors a Hub kernel by default.
    homes = [] if forward is None or hub.has_kernel(module) else homes_of(forward)
    # Each of these has one wrapper that is no plain function, and so has no home.
    for has_one in (accelerate.has_captured(module), trl.replacement_in(module)):
        if has_one and "" in homes:
            homes.remove("")
    return (
        reader.own(module, COMPILED_CALL) is not None or is_compiled(module),
        reader.is_hooked(module, transformers.HARMLESS_HOOKS) or accelerate.has_device_hook(module, reader),
        homes,
        list(map(id, module.children())),
    )


def check_model(model: nn.Module, reader: Reader) -> None:
    """A replay runs no Python of the embeddings, the head or the model around the decoder either."""
    decoder = decoder_in(model)
    assert decoder is not None
    check_decoder(decoder, reader)
    modules = list(_around_layers(model, decoder, set(layers_of(decoder))))
    for module in modules:
        compiled, hooked, homes, _ = reader.result(_code_around, weakref.ref(module))
        if compiled:
            raise quiet(Code.COMPILED, "torch.compile runs it")
        if hooked:
            raise quiet(Code.HOOK, f"its {name_of(module)} has a hook")
        if not all(home.startswith(_WRAPPERS) for home in homes):
            raise quiet(Code.REPLACED, f"its {name_of(module)} has had its forward replaced")
        if upstream_class(module).forward is not nn.Module.forward:
            check_known(module, reader, packable.BY_TOKEN)
        if decoder in module.modules():
            # Its other attributes change from call to call.
            reader.attribute(getattr(module, "config", None), "__dict__")
        else:
            replayable.watch_settings(module, reader)
    tensors = watch_tensors(modules, reader)
    if len({x.device for x in tensors.read()}) > 1:
        raise quiet(Code.OFFLOADED, "it is not all on one device")
    reader.result(functools.partial(replayable.addresses, tensors))


def check_call(decoder: Any, config: Any, kwargs: Mapping[str, Any], length: int) -> None:
    """`kwargs` are those of Transformers' loop, and `length` is the most that a sequence may reach."""
    cache = transformers.cache_in(kwargs)
    if cache is None or not kwargs.get("use_cache") or transformers.is_checkpointed(decoder):
        raise quiet(Code.CACHE, "it decodes without a cache, or with gradient checkpointing on")
    _check_cache(cache)
    if any(
        getattr(config, name, None) or transformers.setting(name, kwargs, decoder.config)
        for name in transformers.RECORDED
    ):
        raise quiet(
            Code.RECORDED_OUTPUTS, "its hidden states, router logits or attention weights are asked for"
        )
    if torch.is_grad_enabled():
        raise quiet(Code.ARGUMENT, "it is to keep its gradients")
    if function_mode_count() or dispatch_mode_count() or torch.compiler.is_compiling():
        raise quiet(Code.TRACED, "a function mode, a dispatch mode or the compiler must see each op")
    if length > transformers.longest_without_rescaling(decoder.config):
        raise quiet(Code.SIZE, "its RoPE may rescale before the call ends")


def check_first_step(
    inputs: Mapping[str, Any], cache: Any, sources: numpy.ndarray | None, is_packed: bool
) -> int:
    """Check the arguments of the step after the prefill that has filled `cache`. Returns its column."""
    lengths = {int(layer.get_seq_length()) for layer in cache.layers if generation.has_keys(layer)}
    if not any(inputs.get(name) is cache for name in transformers.CACHE) or (is_packed and sources is None):
        raise quiet(Code.CACHE, "its decoder is not given the call's cache")
    if len(lengths) > 1 or generation.unknown_in(cache) or not (lengths or states_in(cache)):
        raise quiet(Code.CACHE, "its layers do not all fill their cache")
    column = max(lengths, default=0) if sources is None else sources.shape[1]
    widths = {
        name: x.shape[-1] for name in ("input_ids", "position_ids") if (x := inputs.get(name)) is not None
    }
    if "input_ids" not in widths or max(widths.values()) > 1:
        raise quiet(Code.ARGUMENT, "its steps are not given one token each")
    mask = inputs.get("attention_mask")
    if lengths and (
        "position_ids" not in widths or (isinstance(mask, Tensor) and mask.shape[-1] != column + 1)
    ):
        raise quiet(
            Code.ARGUMENT, "its steps are given no positions, or a mask of another length than its cache"
        )
    return column


def first_columns(mask: Any, rows: int) -> numpy.ndarray:
    """Where each row's tokens begin."""
    if mask is None:
        return numpy.zeros(rows, numpy.int64)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise quiet(Code.MASK, "its attention mask has not one value for each token")
    real = mask.bool().cpu().numpy()
    if not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise quiet(Code.MASK, "its prompts have padding elsewhere than on the left")
    return real.argmax(1)
