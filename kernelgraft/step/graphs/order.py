"""Have a replayed layer's gradients arrive in the order of an ordinary pass.

ZeRO-1 and ZeRO-2 fill their buckets in that order, and each rank decides alone whether it replays.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...graft.fallbacks import Code, quiet
from ..modules import Places


def _note(arrived: list[int], index: int, _: Tensor) -> None:
    arrived.append(index)


class ArrivalOrder:
    """That of one layer's trainable parameters, as their indices."""

    def __init__(self, parameters: Places) -> None:
        self.parameters, self.is_known = parameters, not parameters.names
        self.arrived: list[int] = []
        self.hooks: list[Any] = []

    def __del__(self) -> None:
        self._unhook()

    def _unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def watch(self) -> None:
        """Before each step. It watches until one backward pass has come between two steps."""
        self.is_known |= 0 < len(self.arrived) == len(set(self.arrived))
        if self.is_known:
            return self._unhook()
        self.arrived.clear()
        self.hooks = self.hooks or [
            x.register_post_accumulate_grad_hook(functools.partial(_note, self.arrived, index))
            for index, x in enumerate(self.parameters.read())
        ]

    def check_covers(self, gradients: Sequence[Tensor | None]) -> None:
        """Raise unless a graph has gradients for just the parameters that were seen to get one."""
        if {index for index, x in enumerate(gradients) if x is not None} != set(self.arrived):
            raise quiet(Code.GRADIENT_ORDER, "a replay would give ZeRO other gradients than an ordinary step")

    def views(self) -> list[Tensor]:
        """What a replay takes in place of the parameters. Autograd runs the view that was made last first."""
        parameters = self.parameters.read()
        views = {index: parameters[index].view_as(parameters[index]) for index in reversed(self.arrived)}
        return [views[index] if index in views else x.detach() for index, x in enumerate(parameters)]
