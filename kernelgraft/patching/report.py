"""What is swapped in a model, what is left and why, and which calls fell back."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..graft.classes import graft_of, swaps_of, upstream_class
from ..graft.fallbacks import Code, Severity, Unsupported, quiet
from ..graft.guard import Reader
from ..graft.libraries import bitsandbytes, fsdp, liger
from ..graft.records import RECORDS, SWITCHED_OFF, Record
from ..graft.swap import KernelSwap, Recognition, Swap
from ..kernels.runtime.device import INTERPRETED, has_kernels
from ..kernels.runtime.torch_private import is_compiled
from ..step.decoder import DecoderSwap
from ..step.decoding.swap import generates
from ..step.modules import decoder_in
from ..step.report import switch_reports
from ..step.state import KERNELS
from ..swaps.experts import plain_bytes
from ..swaps.loss.fused import FusedLossSwap
from .matching import matched_modules, rules_for
from .peers import hidden_by, notes_on_peers
from .summary import Summary
from .table import FP8, QUANTIZE_EXPERTS, STEP_SWITCHES, SWITCHES, Rule

NOT_PATCHED = Unsupported(Code.NOT_PATCHED, "not patched")
COMPILED = quiet(Code.COMPILED, "torch.compile fuses this by itself")
COMPILED_WITHOUT_FP8 = quiet(Code.COMPILED, "under torch.compile the layers stay in 16 bits")
FLOAT64 = quiet(Code.DTYPE, "the model is in float64; cast it to float32 or to 16 bits")


@dataclass(frozen=True)
class Entry:
    """The modules of one class that share an outcome. `reason` is None where they run `kernel`."""

    switch: str
    module_class: str
    kernel: str
    reason: str | None
    modules: list[str] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)
    severity: Severity = field(default=Severity.QUIET, repr=False)
    detail: str = ""
    # The stable names of `reason`, and of the reasons in `fallbacks`.
    code: Code | None = None
    fallback_codes: Counter[Code] = field(default_factory=Counter)

    @property
    def remedy(self) -> str | None:
        """What the user can change, so that the modules run `kernel`."""
        return None if self.code is None else self.code.remedy

    def __str__(self) -> str:
        subject = f"{self.module_class} x{len(self.modules)}" if self.modules else self.module_class
        outcome = f"-> {self.kernel}" if self.reason is None else f"left alone: {self.reason}"
        lines = [f"{self.switch:<17} {subject} {outcome}{self.detail and f' ({self.detail})'}"]
        lines += [f"{'':<17}   {count} calls fell back: {reason}" for reason, count in self.fallbacks.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """A model's state at the moment of asking."""

    model_class: str
    backend: str
    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]
    notes: tuple[str, ...] = ()
    # The switches that act on a whole step, whether they do or not. Without them, no kernel is lost.
    step: tuple[Entry, ...] = ()
    # What the training steps so far have gained and lost. Empty before the first.
    summary: str = ""

    def __str__(self) -> str:
        entries = sorted(
            (*self.swapped, *self.left, *self.step), key=lambda entry: SWITCHES.index(entry.switch)
        )
        lines = [f"  {line}" for entry in entries for line in str(entry).splitlines()]
        lines += [f"  note: {note}" for note in self.notes]
        backend = self.backend if self.swapped else "no kernel is in use"
        return "\n".join([f"kernelgraft on {self.model_class}: {backend}", *lines])


def _backend(model: nn.Module) -> str:
    described = []
    for device in dict.fromkeys(parameter.device for parameter in model.parameters()):
        # FSDP may keep its shards on the host.
        if device.type == "meta" or (not has_kernels(device) and any(map(fsdp.manages, model.modules()))):
            described.append(f"weights on {device}, so the device at each call decides")
        elif not has_kernels(device):
            described.append(
                f"PyTorch reference on {device} (the Triton kernels run once the model is on a GPU)"
            )
        else:
            described.append(f"Triton kernels{', interpreted,' if INTERPRETED else ''} on {device}")
    return "; ".join(described)


def recognise_now(module: nn.Module) -> Recognition | None:
    """What a call of `module` would recognise, if it is patched."""
    graft = graft_of(module)
    return None if graft is None else graft.recognise(module, fsdp.between_calls(Reader()))


def _compiled_modules(model: nn.Module) -> set[nn.Module]:
    return {inner for outer in model.modules() if is_compiled(outer) for inner in outer.modules()}


def _outcomes(
    module: nn.Module, wanted: Swap, found: Recognition | None, compiled: bool
) -> Iterator[Unsupported | None]:
    """None if the swap runs, and a fallback for each share of its work that does not."""
    swap = next((swap for swap in found.swaps if swap.kernel == wanted.kernel), None) if found else None
    if found is None or swap is None:
        yield RECORDS.get(module, Record()).left_because.get(wanted.kernel, NOT_PATCHED)
    elif hidden := hidden_by(module, swap):
        yield hidden
    elif compiled and not swap.compiles:
        yield COMPILED_WITHOUT_FP8 if swap.switch == FP8 else COMPILED
    else:
        if found.runs(swap):
            yield swap.bypass(module) if isinstance(swap, KernelSwap) else None
        yield from found.fallbacks_of(swap)


def _absent(model: nn.Module, rules: list[Rule]) -> Iterator[Entry]:
    """The classes that the architecture should have, and `model` lacks."""
    for rule in rules:
        if rule.required and isinstance(rule.swap, KernelSwap) and (reason := rule.swap.absence(model)):
            if ligers := liger.has_classes_in(model):
                reason = f"the model has no module of this class, but {ligers}"
            switch, code = rule.swap.switch, Code.OTHER_KERNELS if ligers else Code.MODULE
            yield Entry(switch, rule.upstream, rule.swap.name, reason, severity=Severity.ERROR, code=code)


def _count_fallbacks(entry: Entry, record: Record, kernel: str) -> None:
    for (missed, code, reason), count in record.fallbacks.items():
        if missed == kernel:
            entry.fallbacks[reason] += count
            entry.fallback_codes[code] += count


def _notes_on_experts(model: nn.Module) -> Iterator[str]:
    if any(map(bitsandbytes.is_4bit_layer, model.modules())) and (size := plain_bytes(model)):
        yield (
            f"load_in_4bit left {size / 2**30:.3g} GiB of experts in 16 bits or more; "
            f"apply_kernels({QUANTIZE_EXPERTS}=True), called before the model loads, quantises them too"
        )


def report(model: nn.Module) -> Report:
    """What runs in `model` now, what is left alone and why, and how many calls fell back."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    entries: dict[tuple[str, str, str, str | None], Entry] = {}
    seen: set[str] = set()
    # A wrapper's loss stands for that of the language model inside it.
    served: set[str] = set()
    compiled = _compiled_modules(model)
    decoding = set(map(decoder_in, filter(generates, model.modules())))

    def entry_for(
        path: str, module: nn.Module, switch: str, kernel: str, why: Unsupported | None, detail: str
    ) -> Entry:
        key = switch, upstream_class(module).__name__, kernel, None if why is None else why.reason
        new = Entry(*key, detail=detail) if why is None else Entry(*key, severity=why.severity, code=why.code)
        entries.setdefault(key, new).modules.append(path)
        return entries[key]

    for path, module, matching in matched_modules(model):
        found, record = recognise_now(module), RECORDS.get(module, Record())
        seen.update(rule.upstream for rule in matching)
        if any(isinstance(rule.swap, FusedLossSwap) for rule in matching):
            served.add(FusedLossSwap.switch)
        chosen = {swap.kernel: swap for swap in swaps_of(module)}
        for swap in (rule.swap for rule in matching):
            if isinstance(swap, DecoderSwap):
                outcome = next(_outcomes(module, swap, found, module in compiled))
                its: Any = chosen.get(swap.kernel)
                for switch, fallback, detail in switch_reports(module, its, outcome, module in decoding):
                    entry = entry_for(path, module, switch, KERNELS[switch], fallback, detail)
                    _count_fallbacks(entry, record, KERNELS[switch])
            elif isinstance(swap, KernelSwap) and swap.has_work(module):
                own, name = [], getattr(chosen.get(swap.kernel), "name", swap.name)
                for outcome in _outcomes(module, swap, found, module in compiled):
                    why = FLOAT64 if outcome is None and dtypes == {torch.float64} else outcome
                    why = why and why.with_severity(record.severity_of(swap.kernel, why))
                    own.append(
                        entry_for(path, module, swap.switch, name, why, "" if why else swap.detail(module))
                    )
                _count_fallbacks(own[0], record, swap.kernel)
    off = {entry.switch for entry in entries.values() if entry.reason == SWITCHED_OFF.reason}
    unseen = [r for r in rules_for(model) if r.upstream not in seen and r.swap.switch not in off | served]
    listed = [*entries.values(), *_absent(model, unseen)]
    kernels = [entry for entry in listed if entry.switch not in STEP_SWITCHES]
    return Report(
        type(model).__name__,
        _backend(model),
        swapped=tuple(entry for entry in kernels if entry.reason is None),
        left=tuple(entry for entry in kernels if entry.reason is not None),
        notes=(*notes_on_peers(model), *_notes_on_experts(model)),
        step=tuple(entry for entry in listed if entry.switch in STEP_SWITCHES),
        summary=str(Summary(model)),
    )
