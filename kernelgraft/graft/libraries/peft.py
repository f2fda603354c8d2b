"""PEFT's LoRA layers, and the copies that its `modules_to_save` makes. Neither is ever changed."""

import itertools
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from ..fallbacks import Code, quiet
from ..guard import Reader
from ..probe import probe_copy, small_linear

# Where the classes of LoRA's layers are defined, and those of `modules_to_save`.
LORA_MODULES, SAVED_MODULES = "peft.tuners.lora.", "peft.utils.other"
# The child of which `modules_to_save` trains a copy.
ORIGINAL = "original_module"
_LAYERS = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")
# It adapts one parameter of the module inside it, which may be another such wrapper.
_WRAPPER = "peft.tuners.lora.layer", "ParamWrapper"
# Its formula is in those of these methods that its release has.
WRAPPER_METHODS = ("forward", "_activate_lora", "get_param", "get_delta_weight", "get_delta_factors")
# The attributes behind `active_adapters`, `disable_adapters` and `merged`, which a guard reads faster.
_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters")
# Those that `set_adapter` and `disable_adapter` set.
SWITCHED = _STATE[:2]
# A dict with each adapter's scale.
SCALES = "scaling"


class Adapter(NamedTuple):
    name: str
    a: nn.Module
    b: nn.Module
    dropout: nn.Module
    scale: float


class StackedAdapter(NamedTuple):
    """An adapter of a parameter that holds a matrix for each expert."""

    adapter: Adapter
    experts: int
    # Whether A reads the matrices' last dimension. If not, it reads the one before.
    a_is_last: bool

    def factors(self) -> tuple[Tensor, Tensor]:
        """Views, whose product times the scale is what PEFT adds to the parameter."""
        a = cast(Tensor, self.adapter.a.weight).unflatten(0, (self.experts, -1))
        b = cast(Tensor, self.adapter.b.weight).unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return (b, a) if self.a_is_last else (a.mT, b.mT)


def is_lora(module: Any) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _watch_state(layer: Any, reader: Reader, names: tuple[str, ...]) -> None:
    for name in names:
        if reader.attribute(layer, name) is None:
            raise quiet(Code.LIBRARY_VERSION, f"this release of PEFT has no {name}; please report that")


def active_adapter(
    layer: Any, reader: Reader, known: tuple[tuple[str, str], ...] = _LAYERS
) -> tuple[nn.Module, Adapter | None]:
    """The base layer, and the one plain adapter that PEFT would apply now, if any."""
    cls = reader.attribute(layer, "__class__")
    if (cls.__module__, cls.__name__) not in known:
        raise quiet(Code.ADAPTER, f"its adapters are on a {cls.__name__} layer, which PEFT computes")
    _watch_state(layer, reader, _STATE)
    base, lora_as = reader.child(layer, "base_layer"), reader.children(reader.child(layer, "lora_A"))
    names = [name for name in layer.active_adapters if name in lora_as]
    if layer.disable_adapters and layer.merged:
        raise quiet(Code.ADAPTER, "PEFT has to unmerge its disabled adapters")
    if not names or layer.disable_adapters or layer.merged:
        return base, None
    if len(names) > 1:
        raise quiet(Code.ADAPTER, "several adapters are active; only one at a time is fused")
    (name,) = names
    if variant := reader.attribute(layer, "lora_variant").get(name):
        raise quiet(Code.ADAPTER, f"PEFT computes this variant of LoRA ({type(variant).__name__})")
    if reader.attribute(layer, "cast_input_dtype_enabled") is False:
        raise quiet(Code.ADAPTER, "PEFT's casting of its input is turned off")
    b, dropout = (reader.child(reader.child(layer, part), name) for part in ("lora_B", "lora_dropout"))
    scales = reader.attribute(layer, SCALES)
    if issubclass(reader.kind(scales, name)[0], Tensor):
        raise quiet(Code.ADAPTER, "an adapter has a tensor as its scale")
    return base, Adapter(name, lora_as[name], b, dropout, float(scales[name]))


def wrappers_around(module: Any, reader: Reader) -> tuple[list[nn.Module], Any]:
    """PEFT's layers from the outside in, and the module inside them all."""
    wrappers = []
    while module is not None and (inner := reader.child(module, "base_layer")) is not None:
        wrappers.append(module)
        module = inner
    return wrappers, module


def a_is_last(wrapper: Any, reader: Reader) -> bool:
    """Whether A reads the last dimension: from PEFT 0.19 on, unless the experts' weights are transposed."""
    return bool(reader.attribute(wrapper, "_did_swap_in_out_features"))


def stacked_adapter(wrapper: Any, reader: Reader) -> tuple[str, StackedAdapter | None]:
    """The name of the parameter, and the one plain adapter that PEFT would add to it now, if any."""
    _, adapter = active_adapter(wrapper, reader, (_WRAPPER,))
    _watch_state(wrapper, reader, ("parameter_name", "num_experts"))
    if adapter is None:
        return wrapper.parameter_name, None
    if wrapper.num_experts < 2:
        raise quiet(Code.ADAPTER, f"its {wrapper.parameter_name} has an adapter, and is no stack of matrices")
    return wrapper.parameter_name, StackedAdapter(adapter, wrapper.num_experts, a_is_last(wrapper, reader))


def small_layer(
    layer: nn.Module, base: nn.Module, widths: tuple[int, int, int], dropout: nn.Module, **settings: Any
) -> tuple[nn.Module, Adapter]:
    """For a probe: a copy of PEFT's `layer` around `base`, and its adapter. `widths` are in, rank and out."""
    a, b = (small_linear(*pair, bias=False) for pair in itertools.pairwise(widths))
    adapter = Adapter("probe", a, b, dropout, 0.7)
    parts = {"lora_A": a, "lora_B": b, "lora_dropout": dropout}
    children = {part: nn.ModuleDict({adapter.name: child}) for part, child in parts.items()}
    settings |= dict(zip(_STATE, ([adapter.name], False, []), strict=True))
    settings |= {SCALES: {adapter.name: adapter.scale}, "lora_variant": {}}
    return probe_copy(layer, children={"base_layer": base, **children}, **settings), adapter


def called_copy(module: Any, reader: Reader) -> Any:
    """`module`, or if `modules_to_save` has wrapped it, the copy or the original that a call reaches now."""
    if not any(cls.__name__ == "ModulesToSaveWrapper" for cls in type(module).__mro__):
        return module
    _watch_state(module, reader, _STATE[:2])
    copies = reader.children(reader.child(module, "modules_to_save"))
    active = [] if module.disable_adapters else module.active_adapters
    if active and all(name in copies for name in active):
        return copies[active[0]]
    return reader.child(module, ORIGINAL)
