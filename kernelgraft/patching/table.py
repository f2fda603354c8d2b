"""The switches, the rows of an architecture's table, and the registry of tables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..graft.swap import Swap
from ..step.state import AUTO, BUDGET, KERNELS, OFFLOAD
from ..swaps.linear.fp8 import FP8Swap

FP8 = FP8Swap.switch
STEP_SWITCHES = tuple(KERNELS)
SWITCHES = (
    "norm",
    "activation",
    "rope",
    "fused_loss",
    "mhc",
    "linear_attention",
    "experts",
    "attention",
    "lora",
    FP8,
    *STEP_SWITCHES,
)
# No switch, since it changes a model's weights, and only as they load.
QUANTIZE_EXPERTS = "quantize_experts"
ONLY_AS_IT_LOADS = f"{QUANTIZE_EXPERTS} acts as a model loads: give it to apply_kernels() before then"


# The family of the tables that users add.
ADDED = "added"


@dataclass(frozen=True)
class Rule:
    """Swap modules of the class named `upstream`, or only those under one of `attributes`, or `outside` all.

    A bar separates alternative names, of which the first that fits counts. A row that is not `required` is
    only a hint: a model may lack its class, and `strict` does not raise for it.
    """

    upstream: str
    swap: Swap
    attributes: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()
    required: bool = True

    def matches(self, path: str, module: nn.Module) -> bool:
        parts = set(path.split("."))
        if (self.attributes and parts.isdisjoint(self.attributes)) or not parts.isdisjoint(self.outside):
            return False
        return self.named_class(module) is not None

    def named_class(self, module: nn.Module) -> Any:
        """The base class of `module` that has the name: upstream's, and not our subclass of the same name."""
        names = self.upstream.split("|")
        from_base_to_subclass = type(module).__mro__[::-1]
        return next((cls for name in names for cls in from_base_to_subclass if cls.__name__ == name), None)


@dataclass(frozen=True)
class Architecture:
    """A Transformers model type: the classes that it must have, and hints that no probe could give.

    Proposals fill in the rest.
    """

    model_type: str
    family: str
    rules: tuple[Rule, ...]
    # The attributes whose modules get no proposals.
    skipped: tuple[str, ...] = ()


ARCHITECTURES: dict[str, Architecture] = {}


class NothingToSwap(ValueError):
    """No part of the model is one that we have a kernel for. The model is as it was."""


def register(*architectures: Architecture) -> None:
    ARCHITECTURES.update((architecture.model_type, architecture) for architecture in architectures)


def model_types_of(config: Any) -> list[str]:
    """The types of `config` and of its base classes. A multimodal model's text part counts as the whole."""
    names = [config.model_type, *(vars(cls).get("model_type") for cls in type(config).__mro__)]
    return [name.removesuffix("_text") for name in names if name]


def architectures_in(model: nn.Module) -> list[Architecture]:
    """The tables of the types in `model`. It may be wrapped by PEFT, DDP or `torch.compile`."""
    from transformers import PreTrainedModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, but got {type(model).__name__}; load it first")
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    model_types = dict.fromkeys(name for config in configs for name in model_types_of(config))
    if not model_types:
        raise NothingToSwap(
            f"kernelgraft does not support {type(model).__name__} (it holds no Transformers model)"
        )
    return [ARCHITECTURES[name] for name in model_types if name in ARCHITECTURES]


# Every switch by name, with its value. The budget takes a number or `AUTO`, and `OFFLOAD` may be `AUTO`.
Switches = Mapping[str, Any]


def read_switches(given: Mapping[str, Any]) -> Switches:
    for name, value in given.items():
        if name == QUANTIZE_EXPERTS:
            raise TypeError(ONLY_AS_IT_LOADS)
        if name not in SWITCHES:
            raise TypeError(f"unknown switch {name!r}; the switches are {', '.join(SWITCHES)}")
        if name == OFFLOAD and not isinstance(value, bool) and value != AUTO:
            raise TypeError(f"{OFFLOAD} must be True, False or {AUTO!r}, but got {value!r}")
        if name not in (BUDGET, OFFLOAD) and not isinstance(value, bool):
            raise TypeError(f"the switch {name!r} must be True or False, but got {value!r}")
    budget = given.get(BUDGET)
    if budget != AUTO:
        if budget is True or not isinstance(budget, int | float | None):
            raise TypeError(f"{BUDGET} must be a number of GiB or {AUTO!r}, but got {budget!r}")
        if budget is not None and (budget < 0 or math.isnan(budget)):
            raise ValueError(f"{BUDGET} must be zero or more GiB, but got {budget!r}")
        budget = float(budget or 0)
    return {**dict.fromkeys(SWITCHES, True), FP8: False, OFFLOAD: AUTO, **given, BUDGET: budget}
