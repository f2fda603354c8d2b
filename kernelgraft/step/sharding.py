"""How a decoder's layers are sharded, which decides what one rank may do differently from the others."""

import contextlib
import enum
import functools
from collections import OrderedDict
from typing import Any

from torch import nn

from ..graft.fallbacks import Code, quiet
from ..graft.guard import Reader
from ..graft.libraries import deepspeed, transformers
from ..graft.proxy import shadowed
from ..graft.swap import Forward
from ..kernels.runtime.torch_private import FORWARD_HOOK_TABLES, is_own_fsdp2_unit
from .modules import has_sharding_hook, is_sharded


class Sharding(enum.Enum):
    """Under any but `NONE`, a pass cannot start again, since its layers have taken part in collectives."""

    NONE = enum.auto()
    # Each layer is one unit, whose hooks hold all its collectives. Between them a rank may do as it likes.
    FSDP2 = enum.auto()
    # Every call of every module gathers weights, so all ranks must make the same calls.
    ZERO3 = enum.auto()


def sharding_of(modules: list[list[nn.Module]], reader: Reader) -> Sharding:
    """From `unwatched_layers`. Raises `Unsupported` for any other way of sharding them."""
    layers = [own[0] for own in modules]
    if not any(is_sharded(module, reader) for own in modules for module in own):
        return Sharding.NONE
    if any(map(deepspeed.manages, layers[0].parameters())):
        return Sharding.ZERO3
    has_inner_units = any(has_sharding_hook(module, reader) for own in modules for module in own[1:])
    if has_inner_units or not all(map(is_own_fsdp2_unit, layers)):
        raise quiet(Code.SHARDED, "its layers are sharded, and not as one FSDP2 unit each")
    if any(reader.result(functools.partial(transformers.is_reentrant, vars(layer))) for layer in layers):
        # Its recomputation gathers the weights once more.
        raise quiet(Code.CHECKPOINTING, "its layers are sharded, under reentrant checkpointing")
    return Sharding.FSDP2


def call_between_hooks(layer: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Fire the layer's hooks once, around `call`, which finds the layer as it is but for those hooks."""
    inside = {"forward": layer.forward, transformers.CHECKPOINTS: vars(layer).get(transformers.CHECKPOINTS)}
    inside |= {name: OrderedDict() for name in FORWARD_HOOK_TABLES}

    def forward(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for name, value in inside.items():
                stack.enter_context(shadowed(layer, name, value))
            return call(*args, **kwargs)

    with transformers.without_checkpointing(layer), shadowed(layer, "forward", forward):
        return layer(*args, **kwargs)
