"""The base of swaps whose module maps one tensor to one tensor."""

import abc
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..obstacles import tensor_obstacle
from ..probe import WIDTH, compare_forwards, rows_of_every_scale, twin_of
from ..records import note_fallback
from ..table import Forward, Swap


@dataclass(frozen=True)
class LeafSwap(Swap):
    @abc.abstractmethod
    def run(self, module: Any, x: Tensor) -> Tensor: ...

    def twin(self, module: nn.Module) -> nn.Module:
        return twin_of(module)

    def build(self, upstream: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1:
                reason: str | None = "it was called with other arguments than one tensor"
            else:
                reason = self.obstacle(module) or tensor_obstacle(args[0], *module._parameters.values())
            if reason is None:
                return self.run(module, args[0])
            note_fallback(module, reason)
            return upstream(module, *args, **kwargs)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        compare_forwards(self.twin(module), upstream, self.build(upstream), rows_of_every_scale(WIDTH))
