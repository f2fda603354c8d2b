"""What is swapped in a model, what is left and why, and which calls fell back."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from ..graft.classes import is_shadowed, swaps_of, upstream_class
from ..graft.records import RECORDS, SWITCHED_OFF, Record
from ..kernels.runtime.device import INTERPRETED, has_kernels
from .peers import hidden_by_peer, notes_on_peers, why_absent
from .table import SWITCHES, Rule, architectures_in, matched_modules

SHADOWED = (
    "a forward set on the instance hides the class's; patch before `accelerator.prepare` or any wrapping"
)
NOT_PATCHED = "not patched"


@dataclass(frozen=True)
class Entry:
    """The modules of one class that share a fate. `reason` is None where they run `kernel`."""

    switch: str
    module_class: str
    kernel: str
    reason: str | None
    modules: list[str] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        subject = f"{self.module_class} x{len(self.modules)}" if self.modules else self.module_class
        fate = f"-> {self.kernel}" if self.reason is None else f"left alone: {self.reason}"
        lines = [f"{self.switch:<16} {subject} {fate}"]
        lines += [f"{'':<16}   {count} calls fell back: {reason}" for reason, count in self.fallbacks.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """A model's state at the moment of asking."""

    model_class: str
    backend: str
    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        entries = sorted((*self.swapped, *self.left), key=lambda entry: SWITCHES.index(entry.switch))
        lines = [f"  {line}" for entry in entries for line in str(entry).splitlines()]
        lines += [f"  note: {note}" for note in self.notes]
        backend = self.backend if self.swapped else "no kernel is in use"
        return "\n".join([f"kernelgraft on {self.model_class}: {backend}", *lines])


def _backend(model: nn.Module) -> str:
    described = []
    for device in dict.fromkeys(parameter.device for parameter in model.parameters()):
        if device.type == "meta":
            described.append("weights on meta, so the device at each call decides")
        elif not has_kernels(device):
            described.append(
                f"PyTorch reference on {device} (the Triton kernels run once the model is on a GPU)"
            )
        else:
            described.append(f"Triton kernels{', interpreted,' if INTERPRETED else ''} on {device}")
    return "; ".join(described)


def _reason(module: nn.Module, record: Record, switch: str) -> str | None:
    swap = next((swap for swap in swaps_of(module) if swap.switch == switch), None)
    if swap is None:
        return record.left_because.get(switch, NOT_PATCHED)
    return (hidden_by_peer(module) or SHADOWED) if is_shadowed(module, swap) else swap.obstacle(module)


def rules_for(model: nn.Module) -> list[Rule]:
    return [rule for architecture in architectures_in(model) for rule in architecture.rules]


def report(model: nn.Module) -> Report:
    """What is swapped in `model` now, what is left alone and why, and how many calls fell back."""
    rules = rules_for(model)
    entries: dict[tuple[str, str, str, str | None], Entry] = {}
    seen = set()
    for path, module, matching in matched_modules(model, rules):
        record = RECORDS.get(module, Record())
        for rule in matching:
            switch = rule.swap.switch
            if not rule.swap.has_work(module):
                continue
            key = switch, upstream_class(module).__name__, rule.swap.kernel, _reason(module, record, switch)
            entry = entries.setdefault(key, Entry(*key))
            entry.modules.append(path)
            seen.add(rule.upstream)
            for reason, count in record.fallbacks.items():
                if record.switch_of.get(reason, matching[0].swap.switch) == switch:
                    entry.fallbacks[reason] += count
    off = {entry.switch for entry in entries.values() if entry.reason == SWITCHED_OFF}
    for rule in rules:
        missing = rule.upstream not in seen and not rule.optional
        if missing and rule.swap.switch not in off and rule.swap.expected_in(model):
            key = rule.swap.switch, rule.upstream, rule.swap.kernel, why_absent(model)
            entries[key] = Entry(*key)
    return Report(
        type(model).__name__,
        _backend(model),
        swapped=tuple(entry for entry in entries.values() if entry.reason is None),
        left=tuple(entry for entry in entries.values() if entry.reason is not None),
        notes=notes_on_peers(model),
    )
