"""Patch one model, and take the patch back."""

import abc
import functools
import warnings
import weakref
from typing import Any

from torch import nn

from ..graft import probe
from ..graft.classes import graft_of, own_class, patched_class, refresh, set_class, swaps_of, upstream_class
from ..graft.fallbacks import Code, Severity, Unsupported
from ..graft.libraries import hub
from ..graft.records import RECORDS, SWITCHED_OFF, Record
from ..graft.swap import Swap
from ..step.packing.outputs import preserve_outputs_of
from .matching import matched_modules
from .peers import hidden_by, taken_by_liger
from .report import FLOAT64, report
from .table import NothingToSwap, Rule, Switches, architectures_in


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


def unpatch(model: nn.Module) -> None:
    preserve_outputs_of(model)
    # A fresh walk also finds the copies that PEFT has made of patched modules since.
    for module in model.modules():
        if swaps_of(module):
            set_class(module, upstream_class(module))
        RECORDS.pop(module, None)


class ModelPatch(Patch):
    """Made before the model is changed, since it keeps the classes and records to go back to."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._classes = {module: own_class(module) for module in model.modules() if swaps_of(module)}
        self._records = {module: RECORDS[module] for module in model.modules() if module in RECORDS}

    def undo(self) -> None:
        unpatch(self._model)

    def _restore(self) -> None:
        self.undo()
        for module, cls in self._classes.items():
            set_class(module, cls)
        RECORDS.update(self._records)

    def __str__(self) -> str:
        return str(report(self._model))


def _choose_variant(module: nn.Module, rule: Rule) -> Swap | Unsupported:
    """The variant of the rule's swap that behaves as `module` does, or why there is none."""
    # A Hub kernel comes off the module if any of its swaps displaces it, and the report says so if none does.
    hidden = None if hub.has_kernel(module) else hidden_by(module, rule.swap)
    if fallback := taken_by_liger(module, rule.swap) or hidden:
        return fallback
    upstream, named = upstream_class(module), rule.named_class(module)
    # A probe cannot see what a subclass does only sometimes.
    for cls in upstream.__mro__[: upstream.__mro__.index(named)]:
        if "forward" in vars(cls) and getattr(cls.forward, "__wrapped__", None) is not named.forward:  # type: ignore[attr-defined]
            return Unsupported(Code.REPLACED, f"it overrides the forward of {named.__name__}")
    chosen: list[Swap] = []

    def choose() -> None:
        variants = list(rule.swap.variants(module))
        chosen.append(probe.first_accepted(variants, lambda swap: swap.probe(module, upstream.forward)))

    return probe.run_probe(choose) or chosen[0]


def _check_outcome(model: nn.Module, switches: Switches, strict: bool) -> None:
    """Warn of the kernels that are left out, or raise."""
    found = report(model)
    could_swap = found.swapped or any(e.reason in (SWITCHED_OFF.reason, FLOAT64.reason) for e in found.left)
    # A table's own message says more.
    if not could_swap and not architectures_in(model):
        reasons = "".join(f"\n{entry}" for entry in found.left)
        raise NothingToSwap(f"kernelgraft has a kernel for no part of {type(model).__name__}{reasons}")
    left = [entry for entry in found.left if switches[entry.switch] and entry.severity is not Severity.QUIET]
    text = "\n".join(map(str, left))
    if strict and any(entry.severity is Severity.ERROR for entry in left):
        raise RuntimeError(f"kernelgraft would leave kernels out of this model (strict=True):\n{text}")
    if left:
        warnings.warn(f"kernelgraft left kernels out of this model:\n{text}", stacklevel=5)


def patch_model(model: nn.Module, switches: Switches, strict: bool) -> Patch:
    """Bring `model` to the state that the switches ask for, whatever its state was."""
    matches = matched_modules(model)
    preserve_outputs_of(model)
    patch = ModelPatch(model)
    make_class: Any = functools.cache(patched_class)
    parents = {child: weakref.ref(parent) for parent in model.modules() for child in parent.children()}
    probed: dict[tuple[Any, ...], Swap | Unsupported] = {}

    def choose(module: nn.Module, rule: Rule) -> Swap | Unsupported:
        # Layers are mostly alike, and a probe takes milliseconds.
        key = rule, probe.fingerprint(module)
        if key not in probed:
            probed[key] = _choose_variant(module, rule)
        return probed[key]

    try:
        for _, module, matching in matches:
            graft = graft_of(module)
            current = () if graft is None else graft.current_swaps(module)
            kept = {swap.kernel: swap for swap in current}
            required = frozenset(rule.swap.kernel for rule in matching if rule.required)
            record = Record(parent=parents.get(module), required=required, strict=strict)
            chosen: list[Swap] = []
            for rule in matching:
                kernel = rule.swap.kernel
                is_on = rule.swap.configured(switches) is not None
                choice = (kept.get(kernel) or choose(module, rule)) if is_on else SWITCHED_OFF
                if isinstance(choice, Unsupported):
                    record.left_because[kernel] = choice
                else:
                    chosen.append(choice.configured(switches) or choice)
            if not tuple(chosen) == current == swaps_of(module):
                set_class(module, make_class(upstream_class(module), tuple(chosen)))
            elif module in RECORDS:
                old = RECORDS[module]
                record.fallbacks, record.step = old.fallbacks, old.step
            RECORDS[module] = record
            refresh(module)
        _check_outcome(model, switches, strict)
    except BaseException:
        patch._restore()
        raise
    return patch
