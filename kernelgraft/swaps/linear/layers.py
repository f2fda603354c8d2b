"""Recognise linear layers that nobody watches, whose products may be made without calling them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft import probe
from ...graft.code import is_stock
from ...graft.guard import Reader
from ...graft.libraries import deepspeed, peft
from ...graft.obstacles import Alarm, Obstacle
from ...graft.recognition import Recognition
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...kernels.ops.linear.api import linear_group
from ...kernels.ops.linear.parts import Linear, LoRA
from ...kernels.ops.linear.weights import Dense
from ...kernels.runtime.device import KERNEL_DTYPES, autocast_dtype
from ...kernels.runtime.torch_private import PARAMETERS, STOCK_LINEAR, ops_are_replayed, parameters_of

LORA = "fused LoRA"
_PLAIN = nn.Parameter, Tensor


def _unfused(reason: str) -> Obstacle:
    """Ordinary set-ups need their layers called, so this raises no alarm."""
    return Obstacle(reason, Alarm.NONE)


@dataclass(eq=False)
class Layer:
    """Where a layer's tensors are. Sharding replaces them, so they are read at each call."""

    base: nn.Module
    adapter: peft.Adapter | None = None
    dropout: float = 0.0

    def read(self, autocast: bool) -> Linear:
        adapter = self.adapter
        own = self.base.__dict__[PARAMETERS]
        if adapter is None:
            return Linear(Dense(own["weight"]), own["bias"])
        a, b = adapter.a.__dict__[PARAMETERS]["weight"], adapter.b.__dict__[PARAMETERS]["weight"]
        # Outside autocast, PEFT multiplies in the adapter's own dtype.
        lora = LoRA(a, b, adapter.scale, self.dropout, None if autocast else a.dtype)
        return Linear(Dense(own["weight"]), own["bias"], lora)


@dataclass(eq=False)
class Layers:
    """Layers that run as one step of autograd."""

    layers: tuple[Layer, ...]
    # The one dtype in which they can run outside autocast, if there is one.
    dtype: torch.dtype | None
    adapted: bool

    def pay(self) -> bool:
        """Without adapters, all the gain is in the backward pass."""
        return self.adapted or torch.is_grad_enabled()

    def read(self, x: Any, kernel: str) -> tuple[Tensor, list[Linear]] | None:
        """`x` in the products' dtype, and the layers. None, counted under `kernel`, if `x` will not do."""
        if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES or x.ndim < 2:
            note_fallback(kernel, _unfused("its input is no ordinary tensor of rows"))
            return None
        dtype = autocast_dtype(x)
        if dtype is None and x.dtype != self.dtype:
            note_fallback(kernel, _unfused("outside autocast, a weight has another dtype than its input"))
            return None
        rows = x if dtype is None or dtype == x.dtype else x.to(dtype)
        return rows, [layer.read(dtype is not None) for layer in self.layers]


def _check_unwatched(module: nn.Module, reader: Reader) -> None:
    if reader.is_hooked(module) or reader.own(module, "forward") is not None:
        raise _unfused("a linear layer has a hook, or is sharded or offloaded on its own")


def _check_stock(module: nn.Module, cls: type[nn.Module], reader: Reader) -> None:
    found = reader.attribute(module, "__class__")
    if found is not cls:
        package = found.__module__.partition(".")[0]
        raise _unfused(f"a layer is {package}'s {found.__name__}, and only a stock {cls.__name__} is fused")
    if not is_stock(reader.attribute(cls, "forward"), cls.__module__):
        raise _unfused(f"{cls.__name__}.forward has been replaced")
    _check_unwatched(module, reader)


def _dtypes_of(linear: nn.Module, reader: Reader) -> tuple[torch.dtype | None, ...]:
    """Of a stock layer's weight, and of its bias if it has one."""
    _check_stock(linear, nn.Linear, reader)
    kinds = [reader.parameter_kind(linear, name) for name in ("weight", "bias")]
    if kinds[1][0] is type(None) and "bias" in parameters_of(linear):
        del kinds[1]
    if any(kind not in _PLAIN or dtype not in KERNEL_DTYPES for kind, dtype in kinds):
        raise _unfused("a linear layer's weight is quantised, sharded or in float64")
    return tuple(dtype for _, dtype in kinds)


def _dropout_of(dropout: nn.Module, reader: Reader) -> float:
    _check_stock(dropout, nn.Identity if type(dropout) is nn.Identity else nn.Dropout, reader)
    if type(dropout) is nn.Identity or not reader.attribute(dropout, "training"):
        return 0.0
    share = reader.attribute(dropout, "p")
    if not share < 1 or reader.attribute(dropout, "inplace"):
        raise _unfused("an adapter's dropout works in place, or drops everything")
    return float(share)


def _recognise_layer(child: nn.Module, found: Recognition) -> tuple[Layer, set[torch.dtype | None]]:
    """The layer, and the dtypes that its input must have outside autocast."""
    reader = found.reader
    if not peft.is_lora(child):
        return Layer(child), set(_dtypes_of(child, reader))
    if not any(swap.kernel == LORA for swap in found.swaps):
        raise _unfused("it has adapters, and the lora switch is off")
    base, adapter = peft.active_adapter(child, reader)
    _check_unwatched(child, reader)
    dtypes = set(_dtypes_of(base, reader))
    _check_peft(child, reader)
    if adapter is None:
        return Layer(base), dtypes
    of_a, of_b = _dtypes_of(adapter.a, reader), _dtypes_of(adapter.b, reader)
    if len(of_a) > 1 or len(of_b) > 1:
        raise _unfused("an adapter has a bias")
    layer = Layer(base, adapter, _dropout_of(adapter.dropout, reader))
    return layer, dtypes if of_a == of_b else {None}


def _recognise(children: Sequence[nn.Module], found: Recognition) -> Layers:
    linear = found.reader.attribute(F, "linear")
    if linear is not STOCK_LINEAR:
        who = "ZeRO-3" if deepspeed.is_its_linear(linear) else "someone"
        raise _unfused(f"{who} has replaced F.linear")
    if found.reader.result(ops_are_replayed):
        raise _unfused("selective checkpointing or a tracer must see each matmul")
    layers, dtypes = zip(*(_recognise_layer(child, found) for child in children), strict=True)
    dtype, *others = set().union(*dtypes)
    return Layers(layers, None if others else dtype, any(layer.adapter for layer in layers))


def recognise_layers(module: nn.Module, names: Sequence[str], found: Recognition) -> Layers:
    """The children `names`, to be run together. Raises `Obstacle` if one must be called as a module."""
    children = [found.reader.child(module, name) for name in names]
    if missing := [name for name, child in zip(names, children, strict=True) if child is None]:
        raise _unfused(f"it has no {missing[0]} to group with the other projections")
    return _recognise(children, found)


def _call_fused(layers: Layers, child: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1:
        note_fallback(LORA, _unfused("an adapter was called with other arguments than usual"))
    elif operands := layers.read(args[0], LORA):
        return linear_group(*operands)[0]
    return child(*args, **kwargs)


def fuse_adapter(child: nn.Module, found: Recognition) -> Callable[..., Tensor]:
    """What stands for one of PEFT's layers. Raises `Obstacle` if it must be called as a module."""
    layers = _recognise([child], found)
    return StandIn(child, functools.partial(_call_fused, layers, child)) if layers.adapted else child


def one_by_one(child: nn.Module, found: Recognition) -> Callable[..., Tensor]:
    """What to call for `child` outside a group. The `lora` switch reports why an adapter is not fused."""
    try:
        return fuse_adapter(child, found) if peft.is_lora(child) else child
    except Obstacle:
        return child


def adapted_children(module: nn.Module, found: Recognition) -> dict[str, Callable[..., Tensor]]:
    """The stand-ins for those children whose adapters are fused."""
    children = found.reader.children(module).items()
    return {name: call for name, child in children if (call := one_by_one(child, found)) is not child}


# By PEFT's forward.
_probed: dict[Any, Obstacle | None] = {}


def _check_peft(layer: nn.Module, reader: Reader) -> None:
    forward = reader.attribute(type(layer), "forward")
    if forward not in _probed:
        _probed[forward] = probe.obstacle_in(functools.partial(_compare_with_peft, layer))
    if obstacle := _probed[forward]:
        raise _unfused(f"PEFT's layer was probed, and {obstacle.reason}")
    if not is_stock(forward, peft.LAYERS):
        raise _unfused("the forward of PEFT's layer has been replaced")


# This may run inside a checkpointed layer, which must see no saved tensor.
@torch.no_grad()
def _compare_with_peft(layer: nn.Module) -> None:
    a, b = (
        probe.bare(nn.Linear, {"weight": probe.noise(*shape), "bias": None}) for shape in ((3, 8), (5, 3))
    )
    base, dropout = probe.small_linear(8, 5), nn.Dropout(0.4)
    adapter = peft.Adapter("probe", a, b, dropout, 0.7)
    children, settings = peft.twin_parts(base, adapter)
    twin, x = probe.twin_of(layer, children=children), probe.noise(4, 8)
    vars(twin).update(settings)
    torch.default_generator.manual_seed(0)
    theirs = twin.forward(x)
    torch.default_generator.manual_seed(0)
    (ours,) = linear_group(x, [Layer(base, adapter, dropout.p).read(autocast=False)])
    if not torch.allclose(ours, theirs, probe.TOLERANCE, probe.TOLERANCE):
        raise Obstacle("it computes another formula than the fused one")
