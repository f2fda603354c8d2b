"""The base of swaps whose module takes only tensors, and whose whole forward is replaced."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from ..graft.fallbacks import Code, Unsupported, unsupported_tensor
from ..graft.probe import WIDTH, compare_swap, probe_copy, rows_of_every_scale
from ..graft.records import note_fallback
from ..graft.swap import Forward, KernelSwap, Part, Recognition
from ..kernels.runtime.torch_private import parameters_of


@dataclass(eq=False)
class Leaf:
    """Runs `compute(module, *inputs)` on the calls that the kernels can take."""

    kernel: str
    inputs: int
    compute: Callable[..., Any]

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self.inputs:
            fallback: Unsupported | None = Unsupported(
                Code.ARGUMENT, "it was called with other arguments than usual"
            )
        else:
            fallback = unsupported_tensor(*args, *parameters_of(module).values())
        if fallback is None:
            return self.compute(module, *args)
        note_fallback(self.kernel, fallback)
        return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class LeafSwap(KernelSwap, abc.ABC):
    inputs: ClassVar[int] = 1

    @abc.abstractmethod
    def formula(self, module: Any, found: Recognition) -> Callable[..., Any]:
        """What computes the module's output from the module and its inputs."""

    def recognise(self, module: Any, found: Recognition) -> Part:
        return Leaf(self.kernel, self.inputs, self.formula(module, found))

    def small_copy(self, module: Any) -> nn.Module:
        return probe_copy(module)

    def probe_inputs(self, module: Any) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(WIDTH),)

    def probe(self, module: Any, upstream: Forward) -> None:
        compare_swap(self.small_copy(module), upstream, self, *self.probe_inputs(module))
