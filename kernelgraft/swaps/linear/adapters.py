"""The swap that fuses PEFT's LoRA layers. It sits on their parent, so PEFT may come before or after us."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Unsupported
from ...graft.guard import Reader
from ...graft.libraries import peft
from ...graft.proxy import Proxy
from ...graft.recognition import Recognition
from ...graft.swap import Forward, Part, Swap
from ...kernels.runtime.device import SLOW_DOTS, has_slow_dots
from ..attention.interface import interface_in, with_own_interface
from ..experts import holds_experts
from .layers import LORA, fuse_layer


@dataclass(eq=False)
class Adapted:
    """Runs the forward on a proxy whose linear children run on our kernels."""

    children: Mapping[str, Callable[..., Tensor]]

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return inner(Proxy(module, **self.children), *args, **kwargs)


@dataclass(frozen=True)
class LinearChildrenSwap(Swap):
    """The base of swaps that change only how a forward's linear children run, and assume no formula."""

    compiles = False
    displaces_hub = False

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """There is nothing to compare. PEFT's own formula is probed when an adapter is first met."""

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        if interface_in(upstream) is not None:
            code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return with_own_interface(forward)

    def is_served(self, found: Recognition) -> bool:
        """The outermost of these swaps stands in for every child that any of them would."""
        return any(isinstance(swap, LinearChildrenSwap) for swap, _ in found.parts)


def _is_adapted_layer(child: nn.Module, reader: Reader) -> bool:
    """Adapted experts have a swap of their own."""
    return peft.is_lora(child) and not holds_experts(child, reader)


@dataclass(frozen=True)
class AdaptersSwap(LinearChildrenSwap):
    """A module's innermost swap. A group or an MLP outside it runs its own layers, adapters included."""

    switch = "lora"
    kernel = LORA

    def has_work(self, module: nn.Module) -> bool:
        return any(_is_adapted_layer(child, Reader()) for child in module.children())

    def detail(self, module: nn.Module) -> str:
        is_slow = any(map(has_slow_dots, {parameter.device for parameter in module.parameters()}))
        return f"with PyTorch's matmuls, as {SLOW_DOTS}" if is_slow else ""

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        calls, fallbacks = {}, []
        for name, child in found.reader.children(module).items():
            if _is_adapted_layer(child, found.reader):
                try:
                    calls[name] = fuse_layer(module, name, found)
                except Unsupported as fallback:
                    found.leave(self, fallback)
                    fallbacks.append(fallback.copy())
        if fallbacks and not calls:
            raise fallbacks.pop()
        return Adapted(calls) if calls and not self.is_served(found) else None
