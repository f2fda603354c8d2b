"""The vocabulary of an architecture's table, and the registry of tables."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

Forward = Callable[..., Any]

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
)


class Mismatch(Exception):
    """Upstream's module is not what a swap expects. The message becomes the reason in the report."""


@dataclass(frozen=True)
class Swap(abc.ABC):
    """One way to run a kind of upstream module on our kernels."""

    switch: ClassVar[str]
    kernel: ClassVar[str]

    @abc.abstractmethod
    def build(self, upstream: Forward) -> Forward:
        """The forward that replaces `upstream`."""

    @abc.abstractmethod
    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """Raise unless the built forward does what `upstream` does, without touching `module`."""

    def variants(self) -> "tuple[Swap, ...]":
        """The forms to try, in order, where upstream's releases differ. The first to pass its probe wins."""
        return (self,)

    def baseline(self) -> "Swap | None":
        """What `verify` runs in place of this swap, where upstream alone would be the wrong reference."""
        return None

    def obstacle(self, module: nn.Module) -> str | None:
        """Why calls would go to upstream as `module` is now, for instance after PEFT has wrapped a child."""
        return None

    def has_work(self, module: nn.Module) -> bool:
        """False while the swap only waits for something, such as an adapter. The report leaves it out."""
        return True

    def expected_in(self, model: nn.Module) -> bool:
        """Whether it deserves a warning if `model` has no module for this swap."""
        return True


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
        """The class of `module` that has the name. Ours has it too, but comes earlier."""
        names = self.upstream.split("|")
        return next((cls for cls in reversed(type(module).__mro__) if cls.__name__ in names), None)


@dataclass(frozen=True)
class Architecture:
    """A Transformers model type. For each switch, the first rule that matches a module decides.

    A module's swaps wrap each other in the order of their rules.
    """

    model_type: str
    family: str
    rules: tuple[Rule, ...]


ARCHITECTURES: dict[str, Architecture] = {}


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
        raise ValueError(f"kernelgraft does not support {type(model).__name__} ({what}). {supported_types()}")
    return found


def matched_modules(model: nn.Module, rules: list[Rule]) -> Iterator[tuple[str, nn.Module, list[Rule]]]:
    for path, module in model.named_modules():
        by_switch: dict[str, Rule] = {}
        for rule in rules:
            if rule.matches(path, module):
                by_switch.setdefault(rule.swap.switch, rule)
        if by_switch:
            yield path, module, list(by_switch.values())


def switched_off(switches: dict[str, Any]) -> frozenset[str]:
    for name, value in switches.items():
        if name not in SWITCHES:
            raise TypeError(f"unknown switch {name!r}; the switches are {', '.join(SWITCHES)}")
        if not isinstance(value, bool):
            raise TypeError(f"the switch {name!r} must be True or False, but got {value!r}")
    return frozenset(name for name, value in switches.items() if not value)
