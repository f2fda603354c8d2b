"""Which of a call's positions are real, and where its packed documents begin."""

from dataclasses import dataclass

import numpy
import torch.nn.functional as F
from torch import Tensor

from ...kernels.runtime.device import may_synchronize
from ..call import Cache, Call


def _text_positions(call: Call) -> Tensor | None:
    """Those from which upstream tells packed documents. M-RoPE has them as the first of four axes."""
    positions = call.given.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


@dataclass
class Tokens:
    """On the host, in the batch's shape."""

    real: numpy.ndarray
    # None for a batch whose rows are one document each.
    starts: numpy.ndarray | None = None

    @classmethod
    def of(cls, call: Call) -> "Tokens | None":
        """This is the step's one host sync. None unless the mask and the positions have a value a token."""
        mask, positions = call.given.get("attention_mask"), call.given.get("position_ids")
        if (call.cache is Cache.WANTED and not call.trains) or not call.has_plain_input:
            return None
        if not may_synchronize(call.inputs) or (
            positions is not None and positions.shape[-1] != call.shape[1]
        ):
            return None
        if mask is not None:
            fits = isinstance(mask, Tensor) and mask.shape == call.shape
            return cls(mask.bool().cpu().numpy()) if fits else None
        real, positions = numpy.ones(call.shape, bool), _text_positions(call)
        if positions is None:
            return cls(real)
        return cls(real, F.pad(positions.diff() != 1, (1, 0), value=True).expand(call.shape).cpu().numpy())

    @property
    def padding(self) -> int:
        return self.real.size - int(self.real.sum())

    @property
    def has_documents(self) -> bool:
        return self.starts is not None and bool(self.starts[:, 1:].any())

    def lengths(self) -> list[int]:
        if self.starts is None:
            return self.real.sum(1).tolist()
        return numpy.diff(numpy.flatnonzero(self.starts), append=self.starts.size).tolist()

    def runs_after_padding(self) -> numpy.ndarray:
        """For each row, how many runs of real tokens follow a padded position."""
        return (self.real[:, 1:] & ~self.real[:, :-1]).sum(1)
