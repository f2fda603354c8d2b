"""What a decoder keeps from one generation to the next, and when it gives that back."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from ...graft.fallbacks import Unsupported
from ...graft.guard import Watched
from ..graphs import capture
from ..graphs.memory_limit import MemoryLimit
from ..graphs.modes import MOST_KINDS
from .steps import Steps

# Less of the GPU's memory than this is not worth a new capture.
NEGLIGIBLE_SHARE = 1 / 256


@dataclass
class Kind:
    """The model in one mode, with one choice of adapters."""

    checked: Watched[None]
    # By signature: the steps, or why there are none.
    steps: dict[Hashable, Steps | Unsupported] = field(default_factory=dict)
    # False once a call has fallen back after its prefill. Transformers' loop can go on from its own.
    packs: bool = True

    @property
    def state_bytes(self) -> int:
        return sum(steps.state_bytes for steps in self.steps.values() if isinstance(steps, Steps))


class Decoding:
    def __init__(self) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        # Threads take turns.
        self.lock = threading.RLock()
        self.thread: int | None = None
        # The tokens that calls have been allowed to make.
        self.allowed = 0
        self._pool: capture.Pool | None = None
        self._memory: MemoryLimit | None = None

    def is_generating(self) -> bool:
        """Whether this thread is. A processor or a stopping rule may call the model meanwhile."""
        return self.thread == threading.get_ident()

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        with self.lock:
            self.thread = threading.get_ident()
            try:
                yield
            finally:
                self.thread = None

    def kind(self, key: Hashable, check: Callable[..., None]) -> Kind:
        """Its steps are discarded if the model has changed in any other way than by its weights' values."""
        if key not in self.kinds:
            if len(self.kinds) >= MOST_KINDS:
                del self.kinds[next(iter(self.kinds))]
            self.kinds[key] = Kind(Watched(check))
        if self.kinds[key].checked.expired():
            self.kinds[key] = Kind(self.kinds[key].checked)
        return self.kinds[key]

    def pool(self, decoder: nn.Module, device: torch.device) -> capture.Pool:
        if self._memory is None:
            self._memory = MemoryLimit(decoder.parameters(), capture.memory_of(device).allocated)
        if self._pool is None:
            self._pool = capture.Pool(device, aside=True)
        return self._pool

    def make_room_for(self, tokens: int) -> None:
        """Before a call of the decoder that is no part of a generation."""
        if self._pool is None or self._memory is None or self.thread is not None:
            return
        held = self._pool.bytes + sum(kind.state_bytes for kind in self.kinds.values())
        is_large = held > NEGLIGIBLE_SHARE * self._pool.memory().capacity
        fits = not is_large or self._memory.allows_call_beside(self._pool, tokens, 0)
        self._memory.most_tokens = max(self._memory.most_tokens, tokens)
        if not fits:
            self.release()

    def release(self) -> None:
        if self.thread is None and self.kinds:
            had_pool, self._pool = self._pool is not None, None
            self.kinds.clear()
            if had_pool:
                capture.give_back()
