"""Which positions a call scores. The model has the labels, and its decoder does not."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.code import Code
from ..graft.obstacles import Obstacle
from ..graft.recognition import Recognition
from ..graft.swap import Forward
from ..swaps.attention.documents import UnpadHelperSwap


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


@dataclass(eq=False)
class Labels:
    # Their position among the forward's arguments.
    at: int

    def __call__(self, inner: Forward, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.at] if len(args) > self.at else kwargs.get("labels")
        if labels is None:
            return inner(model, *args, **kwargs)
        shifted = kwargs.get("shift_labels")
        scored = Scored(
            labels if shifted is None else shifted, kwargs.get("ignore_index", -100), shifted is not None
        )
        with scoring(scored):
            return inner(model, *args, **kwargs)


@dataclass(frozen=True)
class LabelsSwap(UnpadHelperSwap):
    kernel = "scored positions"

    def relies_on(self, upstream: Forward, code: Code) -> None:
        """The forward runs as it is."""

    def recognise(self, module: nn.Module, found: Recognition) -> Labels:
        return Labels(found.parameters.index("labels"))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if "labels" not in inspect.signature(upstream).parameters:
            raise Obstacle("it takes no labels")
