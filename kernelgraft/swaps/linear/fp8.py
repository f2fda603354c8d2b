"""The swap that runs a module's linear layers in fp8. On a norm, it has the norm take its output's amax."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from ...graft.classes import swaps_of
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Reader
from ...graft.swap import Swap
from .adapters import LinearChildrenSwap
from .fp8_limits import FP8, NO_HARDWARE, candidates_in, chosen_layers, has_hardware


@dataclass(frozen=True)
class FP8Swap(LinearChildrenSwap):
    switch = "fp8"
    kernel = FP8

    names: tuple[str, ...] = ()
    # Why there are none.
    reason: str = ""

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        try:
            yield FP8Swap(chosen_layers(module))
        except Unsupported as fallback:
            yield FP8Swap(reason=fallback.reason)

    def has_work(self, module: nn.Module) -> bool:
        return any(isinstance(swap, FP8Swap) for swap in swaps_of(module)) and bool(candidates_in(module))

    def layers(self, module: nn.Module, reader: Reader) -> tuple[str, ...]:
        return self.names

    def bypass(self, module: nn.Module) -> Unsupported | None:
        if self.reason:
            return quiet(Code.SIZE, self.reason)
        device = next(module.parameters()).device
        return None if device.type == "meta" or has_hardware(device) else NO_HARDWARE


def names_in_fp8(module: nn.Module) -> tuple[str, ...]:
    return next((swap.names for swap in swaps_of(module) if isinstance(swap, FP8Swap)), ())
