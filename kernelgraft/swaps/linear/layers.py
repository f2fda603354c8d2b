"""Find the linear layers whose matmuls can run without their forwards, and run those."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graft import probe
from ...graft.code import has_stock_forward
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Reader
from ...graft.intercept import within_calls
from ...graft.libraries import accelerate, bitsandbytes, deepspeed, fsdp, peft, transformers
from ...graft.proxy import Proxy
from ...graft.records import note_fallback
from ...graft.swap import Recognition
from ...kernels.ops.linear.api import linear_group
from ...kernels.ops.linear.parts import Linear, LoRA
from ...kernels.ops.linear.weights import Dense, Weight
from ...kernels.runtime.amax import note_amax, noted_amax
from ...kernels.runtime.device import KERNEL_DTYPES, autocast_dtype
from ...kernels.runtime.torch_private import (
    PARAMETERS,
    in_autograd_function,
    is_replica,
    ops_are_replayed,
    parameters_of,
)
from .. import decoding
from ..children import has_stock_linear, interception
from . import four_bit, fp8_limits
from .fp8_limits import FP8

LORA = "fused LoRA"
_PLAIN = nn.Parameter, Tensor
# Past ZeRO-3's own lookup, which would gather the parameter for good.
_entry: Any = dict.__getitem__


@dataclass(eq=False)
class Layer:
    """Where a layer's tensors are. Sharding replaces them, so they are read at each call."""

    base: nn.Module
    adapter: peft.Adapter | None = None
    dropout: float = 0.0
    weight_of: Callable[[Any], Weight] = Dense

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return (self.base,) if self.adapter is None else (self.base, self.adapter.a, self.adapter.b)

    def read(self, autocast: bool) -> Linear:
        adapter = self.adapter
        try:
            own = self.base.__dict__[PARAMETERS]
            weight, bias = _entry(own, "weight"), _entry(own, "bias")
            if adapter is not None:
                a = _entry(adapter.a.__dict__[PARAMETERS], "weight")
                b = _entry(adapter.b.__dict__[PARAMETERS], "weight")
        except KeyError:
            # When a layer is recomputed, FSDP1 has its parameters as plain attributes.
            weight, bias = self.base.weight, self.base.bias
            if adapter is not None:
                a, b = adapter.a.weight, adapter.b.weight
        if adapter is None:
            return Linear(self.weight_of(weight), bias)
        # Outside autocast, PEFT multiplies in the adapter's own dtype.
        lora = LoRA(a, b, adapter.scale, self.dropout, None if autocast else a.dtype)
        return Linear(self.weight_of(weight), bias, lora)


class Operands(NamedTuple):
    # In the matmuls' dtype.
    x: Tensor
    layers: list[Linear]
    fp8: bool
    decodes: bool


@dataclass(eq=False)
class Layers:
    """Layers that run as one autograd function."""

    layers: tuple[Layer, ...]
    # The one dtype in which they can run outside autocast, if there is one.
    dtype: torch.dtype | None
    adapted: bool
    quantised: bool
    fp8: bool
    # Where a `device_map`'s hooks would send the input, and the modules whose calls make ZeRO-3 gather.
    device: Any
    gathered: list[nn.Module]

    def run(self, op: Callable[..., Any], x: Tensor, *args: Any) -> Any:
        """`op(x, *args)`, with the weights whole in both passes. Under ZeRO-3, all ranks must do so alike."""
        return within_calls(self.gathered, lambda x: op(x, *args), x) if self.gathered else op(x, *args)

    def ranks_must_agree(self) -> bool:
        """Whether ZeRO would notice if one rank fused these layers and another did not."""
        weights = (parameters_of(x).get("weight") for layer in self.layers for x in layer.modules)
        return bool(self.gathered) or any(map(deepspeed.reduces_in_order_of_arrival, weights))

    def gains(self) -> bool:
        """Whether fusing helps now. Plain layers gain only in backward, and 4-bit ones only in training.

        All gain in a decoding step.
        """
        if decoding.running.step is not None:
            return True
        if self.quantised:
            # Reentrant checkpointing runs its first pass in an autograd function.
            return torch.is_grad_enabled() or in_autograd_function()
        return self.adapted or self.fp8 or torch.is_grad_enabled()

    def read(self, x: Any, kernel: str) -> Operands | None:
        """The operands of one call. If the kernels cannot take `x`: None, and a fallback of `kernel`."""
        if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES or x.ndim < 2:
            note_fallback(kernel, quiet(Code.ARGUMENT, "its input is no ordinary tensor of rows"))
            return None
        dtype = autocast_dtype(x)
        if dtype is None and x.dtype != self.dtype:
            note_fallback(
                kernel, quiet(Code.DTYPE, "outside autocast, a weight has another dtype than its input")
            )
            return None
        if self.gathered and dtype not in (None, self.dtype):
            note_fallback(kernel, quiet(Code.SHARDED, "autocast's copies of ZeRO-3's weights would be saved"))
            return None
        rows = x if dtype is None or dtype == x.dtype else x.to(dtype)
        rows = rows if self.device is None else rows.to(self.device)
        decodes = decoding.running.step is not None
        fp8 = self.fp8 and not decodes and fp8_limits.has_hardware(x.device)
        if fp8 and not fp8_limits.has_enough_rows(x):
            note_fallback(FP8, quiet(Code.SIZE, f"fp8 gains nothing below {fp8_limits.LIMITS.rows:,} tokens"))
            fp8 = False
        if fp8 and rows is not x:
            note_amax(rows, noted_amax(x))
        return Operands(rows, [*map(Layer.read, self.layers, repeat(dtype is not None))], fp8, decodes)


def _check_not_intercepted(module: nn.Module, reader: Reader) -> None:
    code = interception(module, reader)
    if code is Code.HOOK and reader.own(module, "forward") is None:
        code = interception(module, reader, (deepspeed.HOOKS,))
    elif code is Code.HOOK and not reader.is_hooked(module) and accelerate.calls_device_hook(module, reader):
        if not accelerate.only_moves_inputs(module, reader):
            raise quiet(Code.OFFLOADED, "a linear layer is offloaded, or has another hook of Accelerate's")
        code = None
    if code:
        raise quiet(code, "a linear layer is hooked or wrapped, or is an FSDP unit of its own")


def _check_stock(module: nn.Module, cls: type[nn.Module], reader: Reader) -> None:
    found = reader.attribute(module, "__class__")
    if fsdp.is_wrapper(module):
        raise quiet(Code.SHARDED, "FSDP1 makes a linear layer a unit of its own, which FSDP2 need not")
    if found is not cls:
        package = found.__module__.partition(".")[0]
        raise quiet(
            Code.MODULE, f"a layer is {package}'s {found.__name__}, and only a stock {cls.__name__} is fused"
        )
    if not has_stock_forward(cls, reader):
        raise quiet(Code.REPLACED, f"{cls.__name__}.forward has been replaced")
    _check_not_intercepted(module, reader)


def _dtypes_of(
    linear: nn.Module, reader: Reader, cls: type[nn.Module] = nn.Linear
) -> tuple[torch.dtype | None, ...]:
    """The dtypes of a stock layer's weight, and of its bias if it has one."""
    _check_stock(linear, cls, reader)
    kinds = [reader.parameter_kind(linear, name) for name in ("weight", "bias")]
    if kinds[1][0] is type(None) and "bias" in parameters_of(linear):
        del kinds[1]
    if any(dtype == torch.float64 for _, dtype in kinds):
        raise quiet(Code.DTYPE, "a linear layer's weight is in float64")
    if any(kind not in _PLAIN or dtype not in KERNEL_DTYPES for kind, dtype in kinds):
        raise quiet(Code.WEIGHT_FORMAT, "a linear layer's weight is quantised or sharded")
    return tuple(dtype for _, dtype in kinds)


def _transposed(weight: Tensor) -> Weight:
    return Dense(weight.mT)


def _base_of(linear: nn.Module, reader: Reader) -> tuple[Layer, set[torch.dtype | None]]:
    if type(linear) is transformers.transposed_linear():
        return Layer(linear, weight_of=_transposed), set(_dtypes_of(linear, reader, type(linear)))
    if not bitsandbytes.is_4bit_layer(linear):
        return Layer(linear), set(_dtypes_of(linear, reader))
    _check_not_intercepted(linear, reader)
    return Layer(linear, weight_of=four_bit.weight_of), {four_bit.compute_dtype_of(linear, reader)}


def _dropout_of(dropout: nn.Module, reader: Reader) -> float:
    _check_stock(dropout, nn.Identity if type(dropout) is nn.Identity else nn.Dropout, reader)
    if type(dropout) is nn.Identity or not reader.attribute(dropout, "training"):
        return 0.0
    share = reader.attribute(dropout, "p")
    if not share < 1 or reader.attribute(dropout, "inplace"):
        raise quiet(Code.ADAPTER, "an adapter's dropout works in place, or drops everything")
    return float(share)


def _recognise_layer(child: nn.Module, found: Recognition) -> tuple[Layer, set[torch.dtype | None]]:
    """The layer, and the dtypes that its input must have outside autocast."""
    reader = found.reader
    if not peft.is_lora(child):
        return _base_of(child, reader)
    if not any(swap.kernel == LORA for swap in found.swaps):
        raise quiet(Code.SWITCHED_OFF, "it has adapters, and the lora switch is off")
    base, adapter = peft.active_adapter(child, reader)
    _check_not_intercepted(child, reader)
    layer, dtypes = _base_of(base, reader)
    _check_peft(child, reader)
    if adapter is None:
        return layer, dtypes
    of_a, of_b = _dtypes_of(adapter.a, reader), _dtypes_of(adapter.b, reader)
    if len(of_a) > 1 or len(of_b) > 1:
        raise quiet(Code.ADAPTER, "an adapter has a bias")
    layer.adapter, layer.dropout = adapter, _dropout_of(adapter.dropout, reader)
    return layer, dtypes if of_a == of_b else {None}


def _wants_fp8(name: str, found: Recognition) -> bool:
    return any(swap.kernel == FP8 and name in getattr(swap, "names", ()) for swap in found.swaps)


def _placement(
    children: Sequence[nn.Module], layers: Sequence[Layer], reader: Reader
) -> tuple[Any, list[nn.Module]]:
    """The `device` and the `gathered` modules of a group."""
    modules = [module for layer in layers for module in layer.modules]
    devices = {accelerate.device_of(module, reader) for module in (*children, *modules)} - {None}
    devices |= {accelerate.device_of(layer.base, reader) for layer in layers}
    if len(devices) > 1:
        raise quiet(Code.OFFLOADED, "the device_map puts a group's layers on different devices")
    gathered = list(filter(reader.is_hooked, dict.fromkeys(modules)))
    is_sharded = any(deepspeed.manages(parameters_of(x).get("weight")) for x in modules)
    if gathered and not is_sharded:
        raise quiet(Code.HOOK, "a linear layer has a hook")
    # The backward pass would keep a view or the codes, and with them the whole weight.
    if is_sharded and any(layer.weight_of is not Dense for layer in layers):
        raise quiet(Code.SHARDED, "ZeRO-3 shards a 4-bit or a transposed weight")
    return devices.pop(), gathered


def recognise_layers(module: nn.Module, names: Sequence[str], found: Recognition) -> Layers:
    """The children `names`, to be run together. Raises `Unsupported` if one must be called as a module."""
    children = [found.reader.child(module, name) for name in names]
    if missing := [name for name, child in zip(names, children, strict=True) if child is None]:
        raise quiet(Code.MODULE, f"it has no {missing[0]} to group with the other projections")
    if is_replica(module):
        raise quiet(Code.DATA_PARALLEL, "DataParallel copies its linear layers for each call")
    if not has_stock_linear(found.reader):
        raise quiet(Code.REPLACED, "someone has replaced F.linear")
    if found.reader.result(ops_are_replayed):
        raise quiet(Code.TRACED, "selective checkpointing or a tracer must see each matmul")
    layers, dtypes = zip(*(_recognise_layer(child, found) for child in children), strict=True)
    dtype, *others = set().union(*dtypes)
    fp8 = any(_wants_fp8(name, found) for name in names)
    if fp8 and not all(map(fp8_limits.is_aligned, children)):
        reason = "a layer's group has a width that fp8 does not take"
        found.add_fallback(next(swap for swap in found.swaps if swap.kernel == FP8), quiet(Code.SIZE, reason))
        fp8 = False
    adapted = any(layer.adapter for layer in layers)
    quantised = any(layer.weight_of is four_bit.weight_of for layer in layers)
    device, gathered = _placement(children, layers, found.reader)
    return Layers(layers, None if others else dtype, adapted, quantised, fp8, device, gathered)


def _call_fused(layers: Layers, child: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    kernel = LORA if layers.adapted else FP8
    if kwargs or len(args) != 1:
        note_fallback(
            kernel, quiet(Code.ARGUMENT, "a linear layer was called with other arguments than usual")
        )
    elif layers.gains() and (operands := layers.read(args[0], kernel)):
        return layers.run(linear_group, *operands)[0]
    return child(*args, **kwargs)


def fuse_layer(module: nn.Module, name: str, found: Recognition) -> Callable[..., Tensor]:
    """A proxy that fuses a child's adapter, or runs it in fp8. Raises `Unsupported` if it must be called."""
    layers, child = recognise_layers(module, [name], found), found.reader.child(module, name)
    gains = layers.adapted or layers.fp8
    return Proxy(child, functools.partial(_call_fused, layers, child)) if gains else child


def single_layer(module: nn.Module, name: str, found: Recognition) -> Callable[..., Tensor]:
    """What to call for a child outside a group. The `lora` and `fp8` switches report why it is not fused."""
    child = found.reader.child(module, name)
    try:
        return fuse_layer(module, name, found) if peft.is_lora(child) or _wants_fp8(name, found) else child
    except Unsupported:
        return child


def fused_children(module: nn.Module, found: Recognition) -> dict[str, Callable[..., Tensor]]:
    """The proxies for those children that need one."""
    children = found.reader.children(module).items()
    return {
        name: call for name, child in children if (call := single_layer(module, name, found)) is not child
    }


def _check_peft(layer: nn.Module, reader: Reader) -> None:
    def both_results() -> tuple[list[Tensor], list[Tensor]]:
        base, dropout, x = probe.small_linear(8, 5), nn.Dropout(0.4), probe.noise(4, 8)
        small, adapter = peft.small_layer(layer, base, (8, 3, 5), dropout)
        with torch.random.fork_rng(devices=[]):
            theirs = small.forward(x)
        return [theirs], list(linear_group(x, [Layer(base, adapter, dropout.p).read(autocast=False)]))

    probe.check_once(reader.attribute(type(layer), "forward"), "PEFT's layer", both_results)
    if not has_stock_forward(type(layer), reader):
        raise quiet(Code.REPLACED, "the forward of PEFT's layer has been replaced")
