"""A decoder's graphs for training, and for each kind of pass without gradients.

A reference pass, with the adapters disabled, or an evaluation launches other kernels than training does. Each
has its own graphs and its own pool, so that switching between them discards nothing.
"""

from collections.abc import Hashable, Iterator

from ..call import Cache, Call
from ..packing.contents import Contents
from .state import Graphs

MOST_KINDS = 4


class GraphsByMode:
    def __init__(self) -> None:
        self.training = Graphs()
        self._others: dict[Hashable, Graphs] = {}

    def __iter__(self) -> Iterator[Graphs]:
        return iter((self.training, *self._others.values()))

    def of(self, call: Call, contents: Contents) -> Graphs | None:
        """None for a call that is never replayed."""
        if call.trains:
            return self.training
        if call.mode.has_gradients or call.cache is Cache.WANTED:
            return None
        kind = repr(contents.modes.read())
        if kind not in self._others and len(self._others) < MOST_KINDS:
            self._others[kind] = Graphs(trains=False)
        return self._others.get(kind)
