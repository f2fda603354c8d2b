"""What happened to each module. It is kept beside the model, so that the model carries no state of ours."""

import threading
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..patching.table import Forward, Mismatch

SWITCHED_OFF = "switched off"


@dataclass
class Record:
    # By switch.
    left_because: dict[str, str] = field(default_factory=dict)
    fallbacks: Counter[str] = field(default_factory=Counter)
    # Which of a module's swaps gave a reason, where that was not its first.
    switch_of: dict[str, str] = field(default_factory=dict)
    strict: bool = False
    probing: bool = False


RECORDS: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()


def record_of(module: nn.Module) -> Record:
    return RECORDS.setdefault(module, Record())


class _Running(threading.local):
    module: nn.Module | None = None


# The module whose forward is running, for rebound helpers, which are not told.
running = _Running()


def announcing(inner: Forward) -> Forward:
    """A forward that makes its module the running one."""

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(module, *args, **kwargs)
        outer, running.module = running.module, module
        try:
            return inner(module, *args, **kwargs)
        finally:
            running.module = outer

    return forward


def note_fallback(
    module: nn.Module | None, reason: str, *, harmless: bool = False, switch: str | None = None
) -> None:
    """Count a call that went to upstream's code. The first one for a reason warns, unless it is `harmless`.

    None stands for the running module.
    """
    if torch.compiler.is_compiling():
        return
    module = running.module if module is None else module
    if module is None:
        raise Mismatch(reason)
    record = record_of(module)
    if record.probing:
        raise Mismatch(reason)
    message = f"kernelgraft: {type(module).__name__} cannot use its kernel, because {reason}"
    if record.strict and not harmless:
        raise RuntimeError(f"{message} (strict=True)")
    if not record.fallbacks[reason] and not harmless:
        warnings.warn(f"{message}. It runs PyTorch code instead.", stacklevel=1)
    record.fallbacks[reason] += 1
    if switch is not None:
        record.switch_of[reason] = switch
