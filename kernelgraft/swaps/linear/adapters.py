"""The swap that fuses PEFT's LoRA layers. It sits on their parent, so PEFT may come before or after us."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Unsupported
from ...graft.guard import Reader
from ...graft.libraries import peft
from ...graft.proxy import Proxy
from ...graft.swap import Forward, KernelSwap, Part, Recognition
from ...kernels.runtime.device import SLOW_DOTS, has_slow_dots
from ..attention.interface import interface_in, with_own_interface
from ..experts import holds_experts
from .layers import LORA, fuse_layer, fused_children


@dataclass(eq=False)
class WithChildren:
    """Runs the forward on a proxy, some of whose children run on our kernels."""

    children: Mapping[str, Callable[..., Tensor]]

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return inner(Proxy(module, **self.children), *args, **kwargs)


@dataclass(frozen=True)
class LinearChildrenSwap(KernelSwap):
    """The base of swaps that change only how a forward's linear children run, and assume no formula.

    So they have no probe. PEFT's own formula is probed when an adapter is first met.
    """

    compiles = False
    displaces_hub = False

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        if interface_in(upstream) is not None:
            code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return with_own_interface(forward)

    def layers(self, module: nn.Module, reader: Reader) -> Sequence[str]:
        """The names of the children that it fuses, each on its own."""
        return ()

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        names, fallbacks = self.layers(module, found.reader), []
        for name in names:
            try:
                fuse_layer(module, name, found)
            except Unsupported as fallback:
                found.add_fallback(self, fallback)
                fallbacks.append(fallback.copy())
        if fallbacks and len(fallbacks) == len(names):
            raise fallbacks.pop()
        # The outermost of these swaps makes the proxies for them all.
        if not names or any(part and isinstance(swap, LinearChildrenSwap) for swap, part in found.parts):
            return None
        children = fused_children(module, found)
        return WithChildren(children) if children else None


@dataclass(frozen=True)
class AdaptersSwap(LinearChildrenSwap):
    """Fuses LoRA. It is the innermost swap: a group or an MLP outside it fuses its own layers' adapters."""

    switch = "lora"
    kernel = LORA

    def layers(self, module: nn.Module, reader: Reader) -> Sequence[str]:
        # Adapted experts have a swap of their own.
        children = reader.children(module).items()
        return [name for name, child in children if peft.is_lora(child) and not holds_experts(child, reader)]

    def has_work(self, module: nn.Module) -> bool:
        return bool(self.layers(module, Reader()))

    def detail(self, module: nn.Module) -> str:
        is_slow = any(map(has_slow_dots, {parameter.device for parameter in module.parameters()}))
        return f"with PyTorch's matmuls, as {SLOW_DOTS}" if is_slow else ""
