"""Which positions a call scores. The model has the labels, and its decoder does not."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.code import UpstreamCode
from ..graft.fallbacks import Code, Unsupported
from ..graft.proxy import real_module
from ..graft.recognition import Recognition
from ..graft.swap import Forward, Swap
from ..swaps.attention.documents import UnpadHelperSwap
from ..swaps.loss.fused import custom_loss
from ..swaps.loss.probe_model import ProbeModel


class Scored(NamedTuple):
    labels: Any
    ignore_index: int = -100
    # Whether a position has the label that it predicts, and not its own token's.
    shifted: bool = False

    def positions(self, shape: tuple[int, int]) -> Tensor | None:
        """True where the loss reads a position. None if the labels are not for a batch of this shape."""
        if not isinstance(self.labels, Tensor) or self.labels.shape != shape:
            return None
        counted = self.labels != self.ignore_index
        return counted if self.shifted else F.pad(counted[:, 1:], (0, 1))


class _Current(threading.local):
    scored: Scored | None = None


current = _Current()


@contextlib.contextmanager
def scoring(scored: Scored) -> Iterator[None]:
    before, current.scored = current.scored, scored
    try:
        yield
    finally:
        current.scored = before


def _scored_by(labels: Any, options: Mapping[str, Any]) -> Scored:
    shifted = options.get("shift_labels")
    return Scored(
        labels if shifted is None else shifted, options.get("ignore_index", -100), shifted is not None
    )


@dataclass(eq=False)
class Labels:
    # Their position among the forward's arguments.
    at: int
    takes_options: bool

    def __call__(self, inner: Forward, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.at] if len(args) > self.at else kwargs.get("labels")
        if labels is None or custom_loss(real_module(model)):
            return inner(model, *args, **kwargs)
        with scoring(_scored_by(labels, kwargs if self.takes_options else {})):
            return inner(model, *args, **kwargs)


@dataclass(frozen=True)
class LabelsSwap(UnpadHelperSwap):
    kernel = "scored positions"

    # Whether the forward hands `shift_labels` and `ignore_index` to its loss.
    takes_options: bool = True

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return self, LabelsSwap(takes_options=False)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def recognise(self, module: nn.Module, found: Recognition) -> Labels:
        return Labels(found.parameters.index("labels"), self.takes_options)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """The loss's gradient must reach the decoder's output at the scored positions, and only there."""
        small = ProbeModel(module, upstream)
        for given in small.calls():
            small.body_calls = 0
            (gradient,) = torch.autograd.grad(small.run_upstream(given).loss, small.hidden)
            claimed = _scored_by(given["labels"], given if self.takes_options else {})
            positions = claimed.positions(given["labels"].shape)
            if small.body_calls != 1 or positions is None or not torch.equal(gradient.any(-1), positions):
                raise Unsupported(Code.FORMULA, "its loss reads other positions than those before the labels")
