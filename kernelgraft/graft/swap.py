"""What a swap and a part are."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import nn

from .fallbacks import Unsupported

if TYPE_CHECKING:
    from .code import UpstreamCode
    from .recognition import Recognition

Forward = Callable[..., Any]


class Part(Protocol):
    """What runs for one recognised module. It checks only its inputs, and reads its tensors at each call.

    It is hashed by identity, since Dynamo hashes an object before its fields are set.
    """

    def __call__(self, inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`inner` is what would run without this part."""


@dataclass(frozen=True)
class Swap(abc.ABC):
    """One way to run a kind of upstream module on our kernels."""

    # The user's toggle, which several swaps of a module may share.
    switch: ClassVar[str]
    # A module has one swap for each.
    kernel: ClassVar[str]
    # False where `torch.compile` does this work by itself.
    compiles: ClassVar[bool] = True
    # False where the swap is too small a gain to displace a Hub kernel for the whole module.
    displaces_hub: ClassVar[bool] = True
    # False where `strict=True` must not raise for it, since strict programs already run without it.
    demanded_by_strict: ClassVar[bool] = True
    # True if a token mixer with this swap can be given a flattened batch.
    keeps_documents_apart: ClassVar[bool] = False
    # True if that mixer is a recurrence, which has no attention function, and takes `seq_idx`.
    is_recurrent: ClassVar[bool] = False
    # Keywords by which our other parts speak to this one. Upstream never sees them.
    own_keywords: ClassVar[tuple[str, ...]] = ()

    # When patching

    def configured(self, switches: Mapping[str, Any]) -> "Swap | None":
        """This swap as the user's switches have it. None if it is switched off."""
        return self if switches[self.switch] else None

    def variants(self, module: Any) -> "Iterable[Swap]":
        """The forms to try on `module`, in order. The first to pass its probe wins. Raises `Unsupported`."""
        return (self,)

    @abc.abstractmethod
    def probe(self, module: Any, upstream: Forward) -> None:
        """Raise unless this swap does what `upstream` does, without touching `module`."""

    def relies_on(self, upstream: Forward, code: "UpstreamCode") -> None:
        """Add to `code` what the swap replaces or clones."""
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        """`forward`, or a clone of it that finds our helpers."""
        return forward

    # At the first call, and whenever the guard fails

    def recognise(self, module: Any, found: "Recognition") -> Part | None:
        """The part, or None if helpers do all the work. Raises `Unsupported`. Read through `found.reader`."""
        return None

    def fallback_for_call(
        self, fallback: Unsupported, module: Any, given: Mapping[str, Any]
    ) -> Unsupported | None:
        """What a call with these arguments is counted under. None if the swap would not have acted on it."""
        return fallback

    # For the report and `verify`

    @property
    def name(self) -> str:
        """What the report calls this form of the kernel."""
        return self.kernel

    def has_work(self, module: nn.Module) -> bool:
        """False while the swap only waits for something, such as an adapter. The report leaves it out."""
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

    def baseline(self) -> "Swap | None":
        """What `verify` runs in place of this swap, where upstream alone would be the wrong reference."""
        return None
