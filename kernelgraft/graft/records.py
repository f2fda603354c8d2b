"""Each module's fallbacks. They are kept beside the model, so that no copy or pickle carries them."""

import copy
import threading
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .fallbacks import Code, Severity, Unsupported, quiet

SWITCHED_OFF = quiet(Code.SWITCHED_OFF, "switched off")
_OTHERS_CODE = (Code.REPLACED, Code.OTHER_KERNELS, Code.PATCHED_LATE)


@dataclass
class Record:
    # By kernel: why patching did not swap it in.
    left_because: dict[str, Unsupported] = field(default_factory=dict)
    # By kernel, code and reason: the calls that went to upstream's code.
    fallbacks: Counter[tuple[str, Code, str]] = field(default_factory=Counter)
    # For a decoder: its `StepState`.
    step: Any = None
    parent: "weakref.ref[nn.Module] | None" = None
    # Once DataParallel has copied the module, whose replicas share this record.
    original: "weakref.ref[nn.Module] | None" = None
    # The kernels that the architecture's table requires of this module.
    required: frozenset[str] = frozenset()
    strict: bool = False

    def severity_of(self, kernel: str, fallback: Unsupported) -> Severity:
        """How the user hears that `kernel` falls back. Only a required kernel's can be an error."""
        if kernel in self.required or fallback.severity is Severity.QUIET:
            return fallback.severity
        # A name proposes many swaps that their probes refuse.
        is_refused = fallback is self.left_because.get(kernel) and fallback.code not in _OTHERS_CODE
        return Severity.QUIET if is_refused else Severity.WARNING

    def copy(self) -> "Record":
        return replace(self, fallbacks=self.fallbacks.copy(), step=copy.copy(self.step))


RECORDS: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()


def record_of(module: nn.Module) -> Record:
    if module not in RECORDS:
        RECORDS[module] = Record()
    return RECORDS[module]


def parent_of(module: nn.Module) -> nn.Module | None:
    """The one that it had when it was patched."""
    parent = RECORDS.get(module, Record()).parent
    return None if parent is None else parent()


class _Running(threading.local):
    module: nn.Module | None = None


# The patched module whose forward is running. Rebound helpers are not told, and parts may get a proxy.
running = _Running()


def note_fallback(kernel: str, fallback: Unsupported, module: nn.Module | None = None) -> None:
    """Count a call that went to upstream's code, for `module` or the running one. The first warns."""
    if torch.compiler.is_compiling():
        return
    module = running.module if module is None else module
    # No module runs in a probe, which would agree with upstream trivially if it fell back.
    if module is None:
        raise fallback
    record = record_of(module)
    if fallback.severity is not Severity.QUIET:
        message = f"kernelgraft: {type(module).__name__} cannot use its kernel, because {fallback.reason}"
        if record.strict and record.severity_of(kernel, fallback) is Severity.ERROR:
            raise RuntimeError(f"{message} (strict=True)")
        if not record.fallbacks[kernel, fallback.code, fallback.reason]:
            warnings.warn(f"{message}. It runs PyTorch code instead.", stacklevel=1)
    record.fallbacks[kernel, fallback.code, fallback.reason] += 1
