"""The swap that runs a module's linear layers in fp8. On a norm, it has the norm take its output's amax."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from ...graft.classes import swaps_of
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.recognition import Recognition
from ...graft.swap import Part, Swap
from .adapters import Adapted, LinearChildrenSwap
from .fp8_limits import FP8, NO_HARDWARE, chosen_layers, has_hardware, widths_of
from .layers import fuse_layer, fused_children


@dataclass(frozen=True)
class FP8Swap(LinearChildrenSwap):
    switch = "fp8"
    kernel = FP8
    demanded_by_strict = False

    names: tuple[str, ...] = ()
    # Why there are none.
    reason: str = ""

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        try:
            yield FP8Swap(chosen_layers(module))
        except Unsupported as fallback:
            yield FP8Swap(reason=fallback.reason)

    def has_work(self, module: nn.Module) -> bool:
        is_on = any(isinstance(swap, FP8Swap) for swap in swaps_of(module))
        return is_on and any(
            widths_of(child) for name, child in module.named_children() if "router" not in name
        )

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        fallbacks = []
        for name in self.names:
            try:
                fuse_layer(module, name, found)
            except Unsupported as fallback:
                found.leave(self, fallback)
                fallbacks.append(fallback.copy())
        if fallbacks and len(fallbacks) == len(self.names):
            raise fallbacks.pop()
        children = {} if self.is_served(found) else fused_children(module, found)
        return Adapted(children) if children else None

    def bypass(self, module: nn.Module) -> Unsupported | None:
        if self.reason:
            return quiet(Code.SIZE, self.reason)
        device = next(module.parameters()).device
        return None if device.type == "meta" or has_hardware(device) else NO_HARDWARE


def names_in_fp8(module: nn.Module) -> tuple[str, ...]:
    return next((swap.names for swap in swaps_of(module) if isinstance(swap, FP8Swap)), ())
