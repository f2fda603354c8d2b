"""What the swaps know of a decoding step, in which each row has one new token."""

import threading
from dataclasses import dataclass, field

from torch import Tensor

from ..kernels.ops.attention.paged import Cursor, Pages


@dataclass
class DecodingStep:
    cursor: Cursor
    # It stands for the attention mask, and has four dimensions so that Transformers hands it on as it is.
    mask: Tensor
    # The keys and values that the cache was given in this step, each with its layer's pages.
    updates: list[tuple[Tensor, Tensor, Pages]] = field(default_factory=list)


class _Running(threading.local):
    step: DecodingStep | None = None


running = _Running()
