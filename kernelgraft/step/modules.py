"""What the step's switches ask of the modules in a decoder. Everything is read through the guard."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.classes import upstream_class
from ..graft.code import homes_of, is_stock
from ..graft.fallbacks import Code, quiet
from ..graft.guard import Reader
from ..graft.libraries import accelerate, bitsandbytes, deepspeed, fsdp, hub, peft, transformers
from ..graft.libraries.transformers import Implementation
from ..kernels.runtime.torch_private import (
    COMPILED_CALL,
    STOCK_ATTENTION,
    buffers_of,
    children_of,
    is_compiled,
    parameters_of,
    without_subclass_dispatch,
)
from ..swaps.children import SHARDING, interception
from ..swaps.kinds import TOKEN_MIXERS, classify
from ..swaps.packed_batch import is_recurrent

# Where a decoder may keep its layers.
_PATHS = ("layers",), ("h",), ("blocks",), ("encoder", "layer"), ("transformer", "layer")
# BERT's, which reads each row's first token.
POOLER = "pooler"
# Where the modules that we know are written. Beside these, anything may mix tokens or keep state.
STOCK = ("torch.nn.modules.", "transformers.", peft.LORA_MODULES, peft.SAVED_MODULES, hub.PACKAGE)
# Our patched classes, and decorators such as `torch.no_grad`.
_WRAPPERS = ("kernelgraft.graft.", "torch.utils._contextlib")
_NEVER_CALLED = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)


def path_to_layers(decoder: nn.Module) -> tuple[str, ...] | None:
    for path in _PATHS:
        found: Any = decoder
        for name in path:
            found = None if found is None else children_of(found).get(name)
        if isinstance(found, nn.ModuleList):
            return path
    return None


def decoder_in(model: nn.Module) -> nn.Module | None:
    """The one stack of layers with the config of the model's text part. An encoder-decoder model has none."""
    config = getattr(model, "config", None)
    if config is None or config.is_encoder_decoder:
        return None
    text = config.get_text_config(decoder=True)
    found = [part for part in model.modules() if vars(part).get("config") is text and path_to_layers(part)]
    return found[0] if len(found) == 1 else None


def layers_of(decoder: nn.Module, reader: Reader | None = None) -> list[nn.Module]:
    reader = reader or Reader()
    return list(
        reader.children(functools.reduce(reader.child, path_to_layers(decoder) or (), decoder)).values()
    )


def unwrapped(layer: nn.Module) -> nn.Module:
    """The layer beneath FSDP's and PEFT's wrappers, which pass all arguments on."""
    for name in (fsdp.WRAPPED, fsdp.CHECKPOINTED, peft.ORIGINAL):
        if name in children_of(layer):
            return unwrapped(children_of(layer)[name])
    return layer


def has_pooler(decoder: nn.Module) -> bool:
    return children_of(decoder).get(POOLER) is not None


def check_reaches_layers(decoder: nn.Module, reader: Reader) -> None:
    """Raise if someone watches a module between the decoder and its layers, since our pass goes around it."""
    for name in (path_to_layers(decoder) or ())[:-1]:
        decoder = reader.child(decoder, name)
        check_unwatched(decoder, reader)
        if is_sharded(decoder, reader):
            raise quiet(Code.SHARDED, "its layers are sharded")
        if accelerate.has_device_hook(decoder, reader):
            raise quiet(Code.HOOK, "its layers are offloaded, or spread over devices")


def modules_in(module: nn.Module, reader: Reader) -> Iterator[nn.Module]:
    """`module` and those beneath it that can be called."""
    if type(module) not in _NEVER_CALLED:
        yield module
    for name, child in reader.children(module).items():
        if name == bitsandbytes.PARAMETRIZED and reader.result(bitsandbytes.only_dequantises, module):
            continue
        if child is not None:
            yield from modules_in(child, reader)


def is_mixer(module: nn.Module) -> bool:
    """Whether it mixes tokens: attention or a recurrence."""
    return classify(module) in TOKEN_MIXERS or is_recurrent(module)


def name_of(module: nn.Module) -> str:
    return upstream_class(module).__name__


def setting_names(module: nn.Module) -> list[str]:
    """Those of its own plain attributes that may decide what it computes."""
    return [
        name
        for name in vars(module)
        if (not name.startswith("_") and name != "forward") or name in peft.SWITCHED
    ]


def check_unwatched(module: nn.Module, reader: Reader) -> None:
    """Raise if someone else's code would see this module's calls. Sharding's hooks do not count."""
    if reader.own(module, COMPILED_CALL) is not None or is_compiled(module):
        raise quiet(Code.COMPILED, "torch.compile runs its layers")
    code = interception(module, reader, (*SHARDING, transformers.HOOKS))
    if code is Code.HOOK:
        raise quiet(Code.HOOK, f"a {name_of(module)} in it has a hook")
    if code is Code.REPLACED:
        raise quiet(Code.REPLACED, f"a {name_of(module)} in it has had its forward replaced")


def unwatched_layers(decoder: nn.Module, reader: Reader) -> list[list[nn.Module]]:
    """Each layer's modules, with the layer first. Raises if someone would see their calls."""
    check_reaches_layers(decoder, reader)
    layers = [list(modules_in(layer, reader)) for layer in layers_of(decoder, reader)]
    for module in chain.from_iterable(layers):
        check_unwatched(module, reader)
    # Under FSDP1 another kind of checkpointing would not help.
    if not any(fsdp.is_wrapper(own[0]) for own in layers) and any(
        map(fsdp.is_checkpoint_wrapper, chain.from_iterable(layers))
    ):
        raise quiet(
            Code.CHECKPOINTING, "its layers use checkpoint_wrapper, as FSDP's activation checkpointing does"
        )
    return layers


def has_sharding_hook(module: nn.Module, reader: Reader) -> bool:
    """For a module that has passed `check_unwatched`."""
    return reader.is_hooked(module, besides=(transformers.HOOKS,))


def is_sharded(module: nn.Module, reader: Reader) -> bool:
    # An FSDP unit may be larger than a layer, and have its hooks further out. ZeRO-3 hooks after loading.
    return bool(
        has_sharding_hook(module, reader)
        or reader.own(module, fsdp.MANAGED)
        or fsdp.is_wrapper(module)
        or any(map(deepspeed.is_partitioned, parameters_of(module).values()))
    )


def check_known(module: nn.Module, reader: Reader, packages: tuple[str, ...]) -> None:
    """Raise unless the module's class, and every wrapper of its forward, come from `packages`."""
    cls = upstream_class(module)
    forwards = [reader.attribute(owner, "forward") for owner in (reader.attribute(module, "__class__"), cls)]
    for home in (cls.__module__, *chain.from_iterable(map(homes_of, forwards))):
        if not home.startswith(packages + _WRAPPERS):
            raise quiet(
                Code.MODULE,
                f"a {cls.__name__} in it runs code from {home or 'elsewhere'}, which we do not know",
            )


def check_is_stock_attention(
    attention: nn.Module, reader: Reader, known: Collection[Implementation] = tuple(Implementation)
) -> Any:
    """Raise unless it runs one of Transformers' own attention functions. Returns its config."""
    from transformers import modeling_flash_attention_utils as flash
    from transformers.integrations import flash_attention
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = reader.attribute(attention, "config")
    chosen = reader.attribute(config, "_attn_implementation")
    kind = None if chosen is None else transformers.implementation_of(config)
    if kind is None or kind not in known:
        raise quiet(Code.IMPLEMENTATION, f"the model was set to attn_implementation={chosen!r}")
    registered = reader.result(functools.partial(ALL_ATTENTION_FUNCTIONS.get, chosen))
    home = f"transformers.integrations.{kind.value.removesuffix('_attention')}_attention"
    is_replaced = reader.attribute(F, "scaled_dot_product_attention") is not STOCK_ATTENTION
    if kind is Implementation.FLASH:
        # Sequence parallelism goes in here.
        inner = [reader.attribute(owner, "_flash_attention_forward") for owner in (flash, flash_attention)]
        is_replaced = not all(is_stock(function, flash.__name__) for function in inner)
    if is_replaced or (registered and not is_stock(registered, home)):
        raise quiet(Code.REPLACED, "someone has replaced its attention function")
    return config


class Places:
    """Where some values are kept. It holds none of them, so a weight that is replaced is freed."""

    def __init__(self, places: Sequence[tuple[dict[str, Any], str]]) -> None:
        self.tables, self.names = [table for table, _ in places], [name for _, name in places]

    @classmethod
    def of_tensors(cls, tables: list[dict[str, Any]]) -> "Places":
        return cls([(table, name) for table in tables for name, x in table.items() if isinstance(x, Tensor)])

    def where(self, keep: Callable[[Any], bool]) -> "Places":
        return Places(
            [place for place in zip(self.tables, self.names, strict=True) if keep(dict.get(*place))]
        )

    def read(self) -> list[Any]:
        return list(map(dict.get, self.tables, self.names))

    def write(self, values: Sequence[Any]) -> None:
        for table, name, value in zip(self.tables, self.names, values, strict=True):
            table[name] = value

    @contextlib.contextmanager
    def holding(self, values: list[Any]) -> Iterator[None]:
        """Have these values in the places, for the block."""
        before = self.read()
        try:
            self.write(values)
            yield
        finally:
            self.write(before)

    @contextlib.contextmanager
    def aliased(
        self, alias: Callable[[Tensor], Tensor] = lambda x: nn.Parameter(x.data)
    ) -> Iterator[list[Tensor]]:
        """Put in each place a parameter of the same memory, with no hooks and no gradient accumulator."""
        aliases = list(map(alias, self.read()))
        with self.holding(aliases):
            yield aliases


def tensors_in(modules: list[nn.Module]) -> Places:
    tables = [
        (parameters_of(module), buffers_of(module), *bitsandbytes.tables_of(module)) for module in modules
    ]
    return Places.of_tensors(list(chain.from_iterable(tables)))


def _kinds(places: Places) -> list[Any]:
    tensors = places.read()
    # A 4-bit weight would answer each of these through Python.
    with without_subclass_dispatch():
        return [
            [*map(getattr, tensors, repeat(name), repeat(None))]
            for name in ("shape", "dtype", "requires_grad")
        ]


def watch_tensors(modules: list[nn.Module], reader: Reader) -> Places:
    places = tensors_in(modules)
    reader.result(functools.partial(_kinds, places))
    # An empty place, such as a missing bias, may be filled.
    tables = [table for module in modules for table in (parameters_of(module), buffers_of(module))]
    empty = [(table, name) for table in tables for name, x in table.items() if x is None]
    for table, name in empty:
        reader.kind(table, name)
    reader.result(lambda: sum(map(len, tables)))
    return places


def kind_of(layer: nn.Module, reader: Reader) -> tuple[Any, ...]:
    """Equal for layers that do the same work."""
    kind: list[Any] = []
    for module in modules_in(layer, reader):
        kind.append(upstream_class(module))
        kind += [(p.shape, p.dtype, p.requires_grad) for p in parameters_of(module).values() if p is not None]
    return tuple(kind)
