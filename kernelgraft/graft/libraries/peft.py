"""PEFT's LoRA layers, and the copies that its `modules_to_save` makes. Neither is ever changed."""

from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor, nn

from ..guard import Reader
from ..obstacles import Alarm, Obstacle

_LAYERS = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")
# The attributes behind `active_adapters`, `disable_adapters` and `merged`, which a guard reads faster.
_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters")


class LoRALayer(Protocol):
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool


class Adapter(NamedTuple):
    name: str
    a: nn.Module
    b: nn.Module
    dropout: nn.Module
    scale: float


def is_lora(module: Any) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _watch_state(layer: Any, reader: Reader, names: tuple[str, ...]) -> None:
    for name in names:
        if reader.attribute(layer, name) is None:
            raise Obstacle(f"this release of PEFT has no {name}; please report that", Alarm.NONE)


def active_adapter(layer: Any, reader: Reader) -> tuple[nn.Module, Adapter | None]:
    """The base layer, and the one plain adapter that PEFT would apply now, if any."""
    cls, state = reader.attribute(layer, "__class__"), cast(LoRALayer, layer)
    if (cls.__module__, cls.__name__) not in _LAYERS:
        raise Obstacle(f"its adapters are on a {cls.__name__} layer, which PEFT computes", Alarm.NONE)
    _watch_state(layer, reader, _STATE)
    base, lora_as = reader.child(layer, "base_layer"), reader.children(reader.child(layer, "lora_A"))
    names = [name for name in state.active_adapters if name in lora_as]
    if state.disable_adapters and state.merged:
        raise Obstacle("PEFT has to unmerge its disabled adapters", Alarm.NONE)
    if not names or state.disable_adapters or state.merged:
        return base, None
    if len(names) > 1:
        raise Obstacle("several adapters are active; only one at a time is fused", Alarm.NONE)
    (name,) = names
    if variant := reader.attribute(layer, "lora_variant").get(name):
        raise Obstacle(f"PEFT computes this variant of LoRA ({type(variant).__name__})", Alarm.NONE)
    if reader.attribute(layer, "cast_input_dtype_enabled") is False:
        raise Obstacle("PEFT's casting of its input is turned off", Alarm.NONE)
    b, dropout = (reader.child(reader.child(layer, part), name) for part in ("lora_B", "lora_dropout"))
    scales = reader.attribute(layer, "scaling")
    if issubclass(reader.kind(scales, name)[0], Tensor):
        raise Obstacle("an adapter has a tensor as its scale", Alarm.NONE)
    return base, Adapter(name, lora_as[name], b, dropout, float(scales[name]))


def twin_parts(base: nn.Module, adapter: Adapter) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    """The children and the settings with which a twin of PEFT's layer applies `adapter` to `base`."""
    parts = {"lora_A": adapter.a, "lora_B": adapter.b, "lora_dropout": adapter.dropout}
    children = {part: nn.ModuleDict({adapter.name: child}) for part, child in parts.items()}
    state = dict(zip(_STATE, ([adapter.name], False, []), strict=True))
    return {"base_layer": base, **children}, {
        "scaling": {adapter.name: adapter.scale},
        "lora_variant": {},
        **state,
    }


def called_copy(module: Any, reader: Reader) -> Any:
    """`module`, or if `modules_to_save` has wrapped it, the copy or the original that a call reaches now."""
    if not any(cls.__name__ == "ModulesToSaveWrapper" for cls in type(module).__mro__):
        return module
    _watch_state(module, reader, _STATE[:2])
    copies = reader.children(reader.child(module, "modules_to_save"))
    active = [] if module.disable_adapters else module.active_adapters
    if active and all(name in copies for name in active):
        return copies[active[0]]
    return reader.child(module, "original_module")
