"""Patch one model, and take the patch back."""

import abc
import functools
import warnings
from typing import Any

from torch import nn

from ..graft import probe
from ..graft.classes import is_shadowed, own_class, patched_class, set_class, swaps_of, upstream_class
from ..graft.records import RECORDS, SWITCHED_OFF, Record
from .peers import taken_by_peer
from .report import SHADOWED, report, rules_for
from .table import Mismatch, Rule, Swap, matched_modules


class Patch(abc.ABC):
    """What the `apply_kernels` functions return. Print it for the report.

    As a context manager, it leaves things as it found them.
    """

    @abc.abstractmethod
    def undo(self) -> None:
        """Go back to Transformers' own code."""

    @abc.abstractmethod
    def _restore(self) -> None: ...

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._restore()

    def __repr__(self) -> str:
        return str(self)


class Snapshot:
    """The patch state of a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.classes = {module: own_class(module) for module in model.modules() if swaps_of(module)}
        self.records = {module: RECORDS[module] for module in model.modules() if module in RECORDS}

    def restore(self) -> None:
        unpatch(self.model)
        for module, cls in self.classes.items():
            set_class(module, cls)
        RECORDS.update(self.records)


def unpatch(model: nn.Module) -> None:
    # A fresh walk also finds the copies that PEFT has made of patched modules since.
    for module in model.modules():
        if swaps_of(module):
            set_class(module, upstream_class(module))
        RECORDS.pop(module, None)


class ModelPatch(Patch):
    def __init__(self, before: Snapshot) -> None:
        self._before = before

    def undo(self) -> None:
        unpatch(self._before.model)

    def _restore(self) -> None:
        self._before.restore()

    def __str__(self) -> str:
        return str(report(self._before.model))


def _choose_variant(module: nn.Module, rule: Rule) -> Swap | str:
    """The form of the rule's swap that behaves as `module` does, or why there is none."""
    if reason := taken_by_peer(module, rule.swap):
        return reason
    upstream = upstream_class(module)
    named = next(cls for cls in upstream.__mro__ if cls.__name__ == rule.named_class(module).__name__)
    # A probe cannot see what a subclass does only sometimes.
    for cls in upstream.__mro__[: upstream.__mro__.index(named)]:
        if "forward" in vars(cls) and getattr(cls.forward, "__wrapped__", None) is not named.forward:  # type: ignore[attr-defined]
            return f"it overrides the forward of {named.__name__}"
    reasons = []
    for variant in rule.swap.variants():
        try:
            with probe.isolated():
                variant.probe(module, upstream.forward)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
        except Exception as error:
            reasons.append(f"it could not be probed ({type(error).__name__}: {error})")
        else:
            return SHADOWED if is_shadowed(module, variant) else variant
    return reasons[0]


def patch_model(model: nn.Module, off: frozenset[str], strict: bool) -> Patch:
    """Bring `model` to the state that the switches ask for, whatever its state was."""
    rules = rules_for(model)
    before = Snapshot(model)
    make_class: Any = functools.cache(patched_class)
    probed: dict[tuple[Any, ...], Swap | str] = {}

    def choose(module: nn.Module, rule: Rule) -> Swap | str:
        # Layers are mostly alike, and a probe takes milliseconds.
        key = rule, probe.likeness(module)
        if key not in probed:
            probed[key] = _choose_variant(module, rule)
        return probed[key]

    try:
        for _, module, matching in matched_modules(model, rules):
            current = {swap.switch: swap for swap in swaps_of(module)}
            record, chosen = Record(strict=strict), []
            for rule in matching:
                switch = rule.swap.switch
                choice = SWITCHED_OFF if switch in off else current.get(switch) or choose(module, rule)
                if isinstance(choice, str):
                    record.left_because[switch] = choice
                else:
                    chosen.append(choice)
            if tuple(chosen) != swaps_of(module):
                set_class(module, make_class(upstream_class(module), tuple(chosen)))
            elif module in RECORDS:
                record.fallbacks, record.switch_of = RECORDS[module].fallbacks, RECORDS[module].switch_of
            RECORDS[module] = record

        left = "\n".join(str(entry) for entry in report(model).left if entry.switch not in off)
        if left and strict:
            raise RuntimeError(f"kernelgraft would leave kernels out of this model (strict=True):\n{left}")
        if left:
            warnings.warn(f"kernelgraft left kernels out of this model:\n{left}", stacklevel=4)
    except BaseException:
        before.restore()
        raise
    return ModelPatch(before)
