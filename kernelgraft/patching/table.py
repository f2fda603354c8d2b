"""The vocabulary of an architecture's table, and the registry of tables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..graft.classes import upstream_class
from ..graft.swap import Swap
from ..step.decoder import ActivationBudgetSwap
from ..swaps.linear.adapters import AdaptersSwap, LinearChildrenSwap
from ..swaps.mlp import SwiGLUMLPSwap

# The one switch that takes a number, and is off by default.
BUDGET = ActivationBudgetSwap.switch
STEP_SWITCHES = ("unpad", "cuda_graphs", BUDGET)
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
    *STEP_SWITCHES,
)


# Beside the modules whose linear layers we group, these have their adapters fused, outside a vision tower.
ADAPTED_CLASSES = ("Attention", "MLP", "GatedDeltaNet")
VISION_TOWERS = ("visual", "vision_tower")


@dataclass(frozen=True)
class Rule:
    """Swap modules of the class named `upstream`, or only those under one of `attributes`, or `outside` all.

    A bar separates alternative names. An `optional` class exists only in some configurations or releases,
    so its absence is no news.
    """

    upstream: str
    swap: Swap
    attributes: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()
    optional: bool = False

    def matches(self, path: str, module: nn.Module) -> bool:
        parts = set(path.split("."))
        if (self.attributes and parts.isdisjoint(self.attributes)) or not parts.isdisjoint(self.outside):
            return False
        return self.named_class(module) is not None

    def named_class(self, module: nn.Module) -> Any:
        """The base class of `module` that has the name: upstream's, and not our subclass of the same name."""
        names = self.upstream.split("|")
        from_base_to_subclass = reversed(type(module).__mro__)
        return next((cls for cls in from_base_to_subclass if cls.__name__ in names), None)


@dataclass(frozen=True)
class Architecture:
    """A Transformers model type. For each kernel, the first rule that matches a module decides.

    A module's swaps wrap each other in the order of their rules, from the outside in.
    """

    model_type: str
    family: str
    rules: tuple[Rule, ...]


ARCHITECTURES: dict[str, Architecture] = {}


class NothingToSwap(ValueError):
    """No part of the model is one that we have a kernel for. The model is as it was."""


def register(*architectures: Architecture) -> None:
    ARCHITECTURES.update((architecture.model_type, architecture) for architecture in architectures)


def model_types_of(config: Any) -> list[str]:
    """The types of `config` and of its base classes. A multimodal model's text part counts as the whole."""
    names = [config.model_type, *(vars(cls).get("model_type") for cls in type(config).__mro__)]
    return [name.removesuffix("_text") for name in names if name]


def _model_types(model: nn.Module) -> Iterator[str]:
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            yield from model_types_of(module.config)


def supported_types() -> str:
    return f"Supported model types: {', '.join(sorted(ARCHITECTURES))}."


def architectures_in(model: nn.Module) -> list[Architecture]:
    """The supported architectures in `model`, which may be wrapped by PEFT, DDP or `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, but got {type(model).__name__}; load it first")
    model_types = list(dict.fromkeys(_model_types(model)))
    found = [ARCHITECTURES[name] for name in model_types if name in ARCHITECTURES]
    if not found:
        what = f"model type {model_types[0]!r}" if model_types else "it holds no Transformers model"
        raise NothingToSwap(
            f"kernelgraft does not support {type(model).__name__} ({what}). {supported_types()}"
        )
    return found


def _adapters_rule(path: str, module: nn.Module, swaps: list[Swap], homes: set[str]) -> Rule | None:
    """No table names the parents of LoRA layers: any may get them, before or after it is patched."""
    grouped = any(isinstance(swap, LinearChildrenSwap | SwiGLUMLPSwap) for swap in swaps)
    cls = upstream_class(module)
    proposed = cls.__name__.endswith(ADAPTED_CLASSES) and cls.__module__ in homes
    if grouped or (proposed and set(path.split(".")).isdisjoint(VISION_TOWERS)):
        return Rule(cls.__name__, AdaptersSwap())
    return None


def matched_modules(model: nn.Module, rules: list[Rule]) -> Iterator[tuple[str, nn.Module, list[Rule]]]:
    """Each module that has swaps, with its path and their rules."""
    found: list[tuple[str, nn.Module, list[Rule]]] = []
    for path, module in model.named_modules():
        by_kernel: dict[str, Rule] = {}
        for rule in rules:
            if rule.matches(path, module):
                by_kernel.setdefault(rule.swap.kernel, rule)
        found.append((path, module, list(by_kernel.values())))
    # The files that define this architecture, as opposed to those of a model around it.
    homes = {upstream_class(module).__module__ for _, module, matching in found if matching}
    for path, module, matching in found:
        if adapters := _adapters_rule(path, module, [rule.swap for rule in matching], homes):
            matching.append(adapters)
        if matching:
            yield path, module, matching


@dataclass(frozen=True)
class Switches:
    off: frozenset[str]
    budget_gib: float


def read_switches(given: Mapping[str, Any]) -> Switches:
    for name, value in given.items():
        if name not in SWITCHES:
            raise TypeError(f"unknown switch {name!r}; the switches are {', '.join(SWITCHES)}")
        if name != BUDGET and not isinstance(value, bool):
            raise TypeError(f"the switch {name!r} must be True or False, but got {value!r}")
    budget = given.get(BUDGET)
    if budget is True or not isinstance(budget, int | float | None):
        raise TypeError(f"{BUDGET} must be a number of GiB, but got {budget!r}")
    if budget is not None and (budget < 0 or math.isnan(budget)):
        raise ValueError(f"{BUDGET} must be zero or more GiB, but got {budget!r}")
    off = frozenset(name for name, value in {BUDGET: None, **given}.items() if not value)
    return Switches(off, float(budget or 0))
