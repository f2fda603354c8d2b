"""A call of the head that was put off, and what its logits are computed from."""

import contextlib
import copy
import enum
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...graft.records import note_fallback, record_of, running
from ...kernels.ops.loss.api import OP
from ...kernels.runtime.device import autocast_dtype, without_autocast
from ...kernels.runtime.torch_private import without_subclass_dispatch
from ...tracking.snapshot import Snapshot, ValueUnavailable
from ...tracking.tensor import flags_of
from .head import Head
from .transform import Transform


def unknown_loss(cause: str, severity: Severity = Severity.ERROR) -> Unsupported:
    """The fallback for a forward whose loss the fused one cannot stand for."""
    advice = "pass fused_loss=False to keep Transformers' loss without this notice"
    return Unsupported(Code.LOSS, cause, severity, advice)


def logits_unavailable(why: str) -> ValueUnavailable:
    return ValueUnavailable("the logits", why, "fused_loss")


class State(enum.Enum):
    # The model's forward is running, and has not used the logits yet.
    PENDING = enum.auto()
    # It is running, and has computed its loss without them, or has needed them after all.
    FUSED = enum.auto()
    MADE = enum.auto()
    # It has returned, and the program has not needed the logits so far, or has.
    RETURNED = enum.auto()
    READ = enum.auto()


class DeferredHead:
    """With `fuses`, the forward is expected to hand the logits to its loss function and do no more."""

    def __init__(self, head: Head, hidden: Tensor, fuses: bool, outlives_step: bool) -> None:
        self.head: Any = head
        self.state, self.fuses, self.entries = State.PENDING, fuses, head.linear.out_features
        self.is_autocast = autocast_dtype(hidden) is not None
        self.dtype = autocast_dtype(hidden) or hidden.dtype
        self.hidden, self.is_offloaded = hidden, not head.sharded and head.linear.weight.is_meta
        self.snapshots: list[Snapshot] = []
        if head.is_readable():
            self.hidden = hidden.to(head.linear.weight.device)
            tensors = self.hidden, head.linear.weight, head.linear.bias
            self.snapshots = [Snapshot(x, outlives_step) for x in tensors if x is not None]
        self._model: weakref.ref[nn.Module] | None = None
        self.has_graph = torch.is_grad_enabled()
        # Whether someone waits for the gradient of the logits, or of a lazy tensor made from them.
        self.is_hooked = False
        self.tensors: list[weakref.ref[Tensor]] = []

    @property
    def is_running(self) -> bool:
        return self.state not in (State.RETURNED, State.READ)

    def close(self) -> None:
        """The logits outlive the forward, and must not keep the model's modules alive."""
        self.state = State.RETURNED
        # An offloaded head is the exception: only a call of it fetches its weight.
        if not self.is_offloaded:
            self.head = None
        if not torch.compiler.is_compiling() and running.module is not None and running.module.training:
            self._model = record_of(running.module).original or weakref.ref(running.module)
        if self.head is None and not self.snapshots:
            self.hidden = self.hidden.new_empty((*self.hidden.shape[:-1], 0))

    def on(self, hidden: Tensor) -> "DeferredHead":
        """A closed call's head and settings, for another input."""
        other = copy.copy(self)
        other.hidden, other.tensors, other.snapshots = hidden, [], [Snapshot(hidden), *self.snapshots[1:]]
        return other

    def fall_back(self, fallback: Unsupported) -> None:
        """Say once why the forward has its logits made after all."""
        if self.state is not State.MADE:
            self.state = State.MADE
            note_fallback(OP, fallback if self.fuses else fallback.with_severity(Severity.QUIET))

    def note_read(self, op: str) -> None:
        if self.state is State.FUSED:
            reason = f"its forward reads the logits beside the loss ({op}), as for a z-loss"
            self.fall_back(unknown_loss(reason, Severity.WARNING))
        elif self.is_running:
            reason = f"its forward changes the logits before the loss ({op}), beyond a scale and a cap"
            self.fall_back(unknown_loss(reason))
        elif self.state is State.RETURNED:
            self.state = State.READ
            if self._model is not None and (model := self._model()) is not None:
                note_fallback(OP, quiet(Code.LOGITS_READ, f"the program needs whole logits, for {op}"), model)

    def outlive_step(self) -> None:
        for snapshot in self.snapshots:
            snapshot.outlive_step()

    def needs_gradients(self) -> list[bool]:
        """For its input, weight and bias."""
        with without_subclass_dispatch():
            return [snapshot.original.requires_grad for snapshot in self.snapshots]

    def is_observed(self) -> bool:
        with without_subclass_dispatch():
            return self.is_hooked or any(getattr(held(), "retains_grad", False) for held in self.tensors)

    def unknown_rows(self) -> Tensor | None:
        """On the host, for each token: whether its hidden state is a placeholder."""
        flags = flags_of(self.hidden)
        return None if flags is None else flags.any(-1).expand(self.hidden.shape[:-1]).flatten()

    def check_unchanged(self) -> None:
        if not self.is_running and any(snapshot.has_changed() for snapshot in self.snapshots):
            raise logits_unavailable("the head's weight or input has changed, or has been sharded again")

    def weights(self, differentiable: bool = False) -> tuple[Tensor, Tensor | None]:
        weight, *bias = (x.original if differentiable else x.values for x in self.snapshots[1:])
        return weight, bias[0] if bias else None

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """As it was for the call."""
        if self.is_autocast:
            return torch.autocast(self.hidden.device.type, self.dtype)
        return without_autocast(self.hidden)

    def logits_of(
        self, x: Tensor, transform: Transform, dtype: torch.dtype, differentiable: bool = False
    ) -> Tensor:
        """For rows `x` of the hidden state."""
        operands = x, *transform.rows_of(*self.weights(differentiable))
        with without_autocast(x):
            return transform.of(F.linear(*(y.to(self.dtype) for y in operands if y is not None)).to(dtype))
