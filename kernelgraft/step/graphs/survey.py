"""Recognise layers that can be replayed. The guard watches all that decides what a layer launches."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy
from torch import Tensor, nn

from ...graft.classes import graft_of, swaps_of, upstream_class
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Reader
from ...graft.libraries import accelerate, bitsandbytes, deepspeed, fsdp, hub, peft, transformers
from ...graft.recognition import attribute_counts
from ...graft.records import RECORDS, SWITCHED_OFF, Record
from ...kernels.runtime import device as hardware
from ...kernels.runtime.torch_private import buffers_of, parameters_of, tree_leaves, without_subclass_dispatch
from ...swaps.attention.rope_convention import NOTHING_ROTATED
from ...swaps.expert_adapters import ExpertAdaptersSwap, adapted_experts
from ...swaps.experts import holds_experts
from ...swaps.gating import is_activation
from ...swaps.kinds import Kind, classify
from ...swaps.linear.four_bit import compute_dtype_of
from ...swaps.linear.fp8_limits import FP8
from ...swaps.packed_batch import is_recurrent
from ..memory.tiles import Tiles
from ..modules import (
    STOCK,
    Places,
    check_is_stock_attention,
    check_known,
    kind_of,
    name_of,
    setting_names,
    tensors_in,
    unwatched_layers,
    watch_tensors,
)
from ..sharding import Sharding, sharding_of
from .order import ArrivalOrder

# Without a swap of ours, these may force a host sync.
_MAY_SYNC = (Kind.LINEAR_ATTENTION, Kind.STATE_SPACE)


@dataclass(eq=False)
class Replayable:
    layer: nn.Module
    kind: Hashable
    trainable: Places
    # Every parameter and buffer, and the scales of 4-bit weights.
    tensors: Places
    is_reentrant: bool
    sharding: Sharding
    # The parameters that FSDP2 gathers, to other addresses each time.
    gathered: Places
    # Not from the survey, but from a step's memory plan.
    tiles: Tiles | None = None
    # Only where ZeRO needs it.
    order: ArrivalOrder | None = None


def _check_runs_as_recognised(module: nn.Module, reader: Reader) -> None:
    left = RECORDS.get(module, Record()).left_because.values()
    fallbacks = [
        fallback for fallback in left if fallback.reason not in (SWITCHED_OFF.reason, NOTHING_ROTATED)
    ]
    if graft := graft_of(module):
        # A layer that stays in 16 bits runs as it would without that switch.
        found = graft.recognise(module, fsdp.between_calls(reader))
        fallbacks += [fallback for swap, fallback in found.reported if swap.kernel != FP8]
    if fallbacks:
        raise quiet(
            fallbacks[0].code, f"a {name_of(module)} in it is left to Transformers: {fallbacks[0].reason}"
        )
    if is_recurrent(module):
        return
    # As glm5_next's indexer in Transformers 5.17, where this method selects by a mask.
    if hasattr(upstream_class(module), "get_pooled_states"):
        raise quiet(Code.LIBRARY_VERSION, f"its {name_of(module)} waits for the GPU; upgrade Transformers")
    # Transformers gives activations a Hub kernel by default. It is one launch, and our MLP never calls it.
    if classify(module) in _MAY_SYNC or (hub.has_kernel(module) and not is_activation(module)):
        raise quiet(Code.MODULE, f"it has a {name_of(module)}, which does not run on our kernels")
    fuses_adapters = any(isinstance(swap, ExpertAdaptersSwap) for swap in swaps_of(module))
    if adapted_experts(module, reader) and not fuses_adapters:
        # It would register a parametrisation at each call.
        raise quiet(Code.ADAPTER, "the adapters of its experts are left to PEFT")
    if peft.is_lora(module):
        if not holds_experts(module, reader):
            peft.active_adapter(module, reader)
    elif bitsandbytes.is_4bit_layer(module):
        compute_dtype_of(module, reader)
    elif classify(module) is Kind.ATTENTION and hasattr(module, "config"):
        check_is_stock_attention(module, reader)


def _numbers_in(value: Any) -> list[Any]:
    """The arrays and tensors in a setting, which can change without being replaced."""
    return [x for x in tree_leaves(value) if isinstance(x, Tensor | numpy.ndarray)]


def _states_of(numbers: list[Any]) -> list[Any]:
    """A graph holds a host's number by its value, and a GPU's by its address."""
    return [x.data_ptr() if isinstance(x, Tensor) and not x.is_cpu else x.tolist() for x in numbers]


def watch_settings(module: nn.Module, reader: Reader) -> None:
    own = vars(module)
    settings = [reader.own(module, name) for name in setting_names(module)]
    if "config" in own:
        settings.append(reader.attribute(own["config"], "__dict__"))
    if numbers := _numbers_in(settings):
        if any(isinstance(x, Tensor) and x.requires_grad for x in numbers):
            raise quiet(
                Code.MODULE,
                f"a {name_of(module)} in it has a tensor that needs a gradient and is no parameter",
            )
        reader.result(functools.partial(_states_of, numbers))


def _code_of(cls: type[nn.Module]) -> UpstreamCode:
    code = UpstreamCode(cls)
    code.add(cls.forward)
    return code


def survey(decoder: nn.Module, reader: Reader, trains: bool = True) -> list[Replayable]:
    """Raises `Unsupported` unless every layer can be replayed."""
    by_layer = unwatched_layers(decoder, reader)
    reader.result(hardware.math_settings)
    code_of: Any = functools.cache(_code_of)
    number = functools.cache(lambda kind: object())
    everything, sharding, found = list(chain.from_iterable(by_layer)), sharding_of(by_layer, reader), []
    if sharding is not Sharding.NONE and not (trains and sharding is Sharding.FSDP2):
        raise quiet(Code.SHARDED, "its layers are sharded")
    for modules in by_layer:
        layer = modules[0]
        for module in modules:
            if accelerate.has_device_hook(module, reader):
                raise quiet(Code.HOOK, "its layers are offloaded, or spread over devices")
            check_known(
                module, reader, (bitsandbytes.MODULES,) if bitsandbytes.is_4bit_layer(module) else STOCK
            )
            # A decoding step is watched for host syncs. Transformers has other experts' code for decoding.
            is_lenient = not trains and classify(module) is not Kind.EXPERTS
            with contextlib.suppress(*[Unsupported] * is_lenient):
                _check_runs_as_recognised(module, reader)
            watch_settings(module, reader)
            code_of(upstream_class(module)).fallback(module, reader)
        options = reader.result(functools.partial(transformers.plain_checkpoint_options, vars(layer)))
        if trains and reader.own(layer, transformers.CHECKPOINTS) and options is None:
            raise quiet(Code.CHECKPOINTING, "its checkpointing is selective, or offloads")
        parameters = Places.of_tensors(list(map(parameters_of, modules)))
        found.append(
            Replayable(
                layer,
                number(kind_of(layer, reader)),
                parameters.where(lambda x: x.requires_grad),
                tensors_in(modules),
                transformers.is_reentrant(vars(layer)),
                sharding,
                parameters.where(lambda _: sharding is Sharding.FSDP2),
            )
        )
    reader.result(functools.partial(attribute_counts, [vars(module) for module in everything]))
    tensors = watch_tensors(everything, reader)
    devices = {x.device for x in tensors.read()}
    if sharding is Sharding.FSDP2:
        tensors = Places.of_tensors(list(map(buffers_of, everything)))
    if not all(type(x) in (Tensor, nn.Parameter) or bitsandbytes.is_4bit_weight(x) for x in tensors.read()):
        raise quiet(Code.WEIGHT_FORMAT, "a weight is sharded, or quantised in a way that we do not know")
    if len(devices) != 1 or not hardware.has_graphs(devices.pop()):
        raise quiet(Code.OFFLOADED, "its layers are not all on one NVIDIA GPU")
    first = next((layer.trainable for layer in found if layer.trainable.names), found[0].trainable)
    if trains and reader.result(lambda: any(map(deepspeed.reduces_in_order_of_arrival, first.read()[:1]))):
        for each in found:
            each.order = ArrivalOrder(each.trainable)
    if not reader.result(hardware.has_graph_pools):
        raise quiet(Code.ALLOCATOR, "the cudaMallocAsync allocator has no pools for graphs")
    reader.result(functools.partial(addresses, tensors))
    return found


def addresses(tensors: Places) -> list[Any]:
    values = tensors.read()
    with without_subclass_dispatch():
        return [*map(Tensor.data_ptr, values), *map(Tensor.stride, values)]
