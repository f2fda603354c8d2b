"""The interface of a swap: how it is chosen when patching, and what it runs for one module."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import nn

from .code import UpstreamCode
from .fallbacks import Unsupported
from .guard import Reader
from .rebind import Forward


class Part(Protocol):
    """What a swap runs for one module. It checks only its inputs, and reads its tensors at each call.

    It is hashed by identity, since Dynamo hashes an object before its fields are set.
    """

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module's forward. `inner` is what would run without this part."""


@dataclass(frozen=True)
class Swap:
    """A change to a kind of module's forward. One that only passes arguments on has no line in the report."""

    # The user's toggle, which several swaps of a module may share.
    switch: ClassVar[str]
    # A module has one swap for each.
    kernel: ClassVar[str]
    # Whether it runs under `torch.compile`.
    compiles: ClassVar[bool] = False
    # Whether it gains enough to displace a Hub kernel for the whole module.
    displaces_hub: ClassVar[bool] = False
    # The keywords that our other parts pass to this one. Upstream never sees them.
    own_keywords: ClassVar[tuple[str, ...]] = ()

    def configured(self, switches: Mapping[str, Any]) -> "Swap | None":
        """This swap as the user's switches have it. None if it is switched off."""
        return self if switches[self.switch] else None

    def variants(self, module: Any) -> "Iterable[Swap]":
        """The variants to probe on `module`, in order. The first to pass wins. Raises `Unsupported`."""
        return (self,)

    def probe(self, module: Any, upstream: Forward) -> None:
        """Raise unless this swap does what `upstream` does, without touching `module`."""

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """Add to `code` what the swap replaces or clones."""

    def rebound(self, forward: Forward) -> Forward:
        """`forward`, or a clone of it that finds our helpers."""
        return forward

    def methods(self, upstream: type) -> Mapping[str, Callable[..., Any]]:
        """What the patched class has in the place of upstream's other methods."""
        return {}

    def recognise(self, module: Any, found: "Recognition") -> Part | None:
        """The part for `module` as it is now, or None if helpers do all the work. Raises `Unsupported`.

        It runs at the first call and whenever the guard fails, and reads through `found.reader`.
        """
        return None

    def baseline(self) -> "Swap | None":
        """What `verify` runs in place of this swap, where upstream alone would be the wrong reference."""
        return None


@dataclass(frozen=True)
class KernelSwap(Swap):
    """A swap that the report lists, and whose fallbacks are counted."""

    compiles = True
    displaces_hub = True

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def fallback_for_call(
        self, fallback: Unsupported, module: Any, given: Mapping[str, Any]
    ) -> Unsupported | None:
        """What a call with these arguments is counted under. None if the swap would not have acted on it."""
        return fallback

    @property
    def name(self) -> str:
        """What the report calls this variant of the kernel."""
        return self.kernel

    def has_work(self, module: nn.Module) -> bool:
        """Whether the report lists it. One that fuses adapters has no work while there are none."""
        return True

    def bypass(self, module: Any) -> Unsupported | None:
        """Why ordinary calls will not use the part, though it is recognised."""
        return None

    def detail(self, module: Any) -> str:
        """What the report adds to the kernel's name."""
        return ""

    def absence(self, model: nn.Module) -> str | None:
        """Why `model` has no module for this swap. None if it should have none."""
        return "the model has no module of this class"


class Recognition:
    """What runs for one module as it is now, and why the rest of its swaps fall back."""

    def __init__(
        self, reader: Reader, swaps: tuple[Swap, ...], parameters: tuple[str, ...], forward: Forward
    ) -> None:
        # `parameters` are the names of the forward's.
        self.reader, self.swaps, self.parameters, self.forward = reader, swaps, parameters, forward
        self.parts: list[tuple[Swap, Part | None]] = []
        self.fallbacks: list[tuple[Swap, Unsupported]] = []
        # Those of the fallbacks that the report lists, and each call counts.
        self.reported: list[tuple[KernelSwap, Unsupported]] = []
        self.keyword_readers: list[tuple[Swap, UpstreamCode]] = []

    def runs(self, swap: Swap) -> bool:
        return any(known is swap for known, _ in self.parts)

    def fallbacks_of(self, swap: Swap) -> list[Unsupported]:
        return [fallback for known, fallback in self.fallbacks if known is swap]

    def add_fallback(self, swap: Swap, fallback: Unsupported) -> None:
        """Record that some or all of a swap's work is left to upstream."""
        if all(known.reason != fallback.reason for known in self.fallbacks_of(swap)):
            self.fallbacks.append((swap, fallback.copy()))
