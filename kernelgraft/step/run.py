"""Run a plan: the decoder's own forward, on a proxy whose layers are packed, fitted to memory or replayed."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..graft.classes import upstream_class
from ..graft.libraries import transformers
from ..graft.proxy import Proxy, real_module
from ..graft.swap import Forward
from ..kernels.runtime.torch_private import tree_map_only
from ..swaps.packed_batch import PackedBatch
from .graphs.replay import Replay
from .memory.passes import MemoryPass
from .memory.tiles import Context
from .modules import POOLER, has_pooler, path_to_layers
from .packing.layers import PackedPass
from .packing.unpad import Packing
from .sharding import Sharding, call_between_hooks


def _call_layer(
    memory: MemoryPass | None,
    replay: Replay | None,
    index: int,
    layer: nn.Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    recomputes, tiles = transformers.is_checkpointed(layer), None
    storing: Context = contextlib.nullcontext
    if memory is not None:
        memory.check_is_measured(index, layer, args, kwargs)
        recomputes, tiles = memory.plan.policies[index].recomputes, memory.tiles(index)
        storing = functools.partial(memory.storing, index, args[0])
    output = None if replay is None else replay.call_layer(index, args, kwargs, recomputes, tiles, storing)
    if output is not None:
        return output
    if memory is None:
        return layer(*args, **kwargs)
    with storing():
        if recomputes:
            return memory.recomputed(index, layer, args, kwargs)
        with transformers.without_checkpointing(layer):
            return layer(*args, **kwargs)


def _with_layers(module: Any, path: tuple[str, ...], replace: Callable[[int, Any], Any]) -> dict[str, Any]:
    """The attributes of a proxy for `module` whose layers are replaced."""
    child = getattr(module, path[0])
    if len(path) == 1:
        return {path[0]: list(itertools.starmap(replace, enumerate(child)))}
    proxy = Proxy(child, **_with_layers(child, path[1:], replace))
    return {path[0]: Proxy(child, functools.partial(type(child).forward, proxy))}


def _restores_shape(forward: Forward) -> bool:
    """Whether its forward views the last hidden state in the batch's shape, as GPT-2's does."""
    return "output_shape" in inspect.unwrap(forward).__code__.co_varnames


def _unpacking(call: Forward, batch: PackedBatch, /, *args: Any, **kwargs: Any) -> Any:
    return batch.unpack(call(*args, **kwargs))


def run_pass(
    inner: Forward,
    module: Any,
    given: dict[str, Any],
    packing: Packing | None = None,
    memory: MemoryPass | None = None,
    replay: Replay | None = None,
) -> Any:
    """The decoder's output. After a packed batch, its tensors are packed too, and its pooler has not run."""
    decoder = real_module(module)
    packed = None if packing is None else PackedPass(packing, module.config, given)
    batch = None if packed is None else packed.batch
    unpacks = batch is not None and _restores_shape(upstream_class(decoder).forward)

    has_units = any(each is not None and each.sharding is Sharding.FSDP2 for each in (memory, replay))

    def replace(index: int, layer: nn.Module) -> Proxy:
        call = functools.partial(_call_layer, memory, replay, index, layer)
        if has_units:
            call = functools.partial(call_between_hooks, layer, call)
        if packed is not None:
            call = functools.partial(packed.call_layer, call, index)
            if batch is not None and unpacks and index == len(packed.packing.layers) - 1:
                call = functools.partial(_unpacking, call, batch)
        return Proxy(layer, call)

    own = _with_layers(module, path_to_layers(decoder) or (), replace)
    if packed is not None:
        own["config"], given = packed.masks.config(), packed.given
        if has_pooler(decoder):
            own[POOLER] = None
    with contextlib.nullcontext() if memory is None else contextlib.closing(memory):
        output = inner(Proxy(module, **own), **given | {"return_dict": True})
    if replay is not None:
        replay.finish()
    if packed is not None and batch is not None:
        padded = {id(packed.first), id(output.last_hidden_state) if unpacks else None}
        for name in ("last_hidden_state", "hidden_states"):
            if output.get(name) is not None:
                output[name] = tree_map_only(
                    Tensor, lambda x: packed.pack(x) if id(x) in padded else x, output[name]
                )
    return output
