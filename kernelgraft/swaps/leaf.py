"""The base of swaps whose module takes only tensors, and whose whole forward is replaced."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from ..graft.obstacles import tensor_obstacle
from ..graft.probe import WIDTH, compare_forwards, rows_of_every_scale, twin_of
from ..graft.records import note_fallback
from ..patching.table import Forward, Swap


@dataclass(frozen=True)
class LeafSwap(Swap):
    inputs: ClassVar[int] = 1

    @abc.abstractmethod
    def run(self, module: Any, *inputs: Any, **named: Any) -> Any: ...

    def twin(self, module: nn.Module) -> nn.Module:
        return twin_of(module)

    def probe_inputs(self, module: nn.Module) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(WIDTH),)

    def call_obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if kwargs or len(args) != self.inputs:
            return "it was called with other arguments than usual"
        return self.obstacle(module) or tensor_obstacle(*args, *module._parameters.values())

    def build(self, upstream: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            reason = self.call_obstacle(module, args, kwargs)
            if reason is None:
                return self.run(module, *args)
            note_fallback(module, reason)
            return upstream(module, *args, **kwargs)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        compare_forwards(self.twin(module), upstream, self.build(upstream), *self.probe_inputs(module))
