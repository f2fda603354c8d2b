"""The two ways in which attention takes a flattened batch: by document, or with its rows padded again."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.recognition import Recognition
from ...graft.swap import Forward, Part, Swap
from .interface import interface_in, with_own_interface

LAYOUT = "_kernelgraft_layout"
HIDDEN = "hidden_states"


class Layout(NamedTuple):
    """Where the tokens of a flattened batch lie in the padded one."""

    # The first `real` are the batch's tokens. The others fill the row up to a bucket, and repeat a token.
    places: Tensor
    real: int
    rows: int
    width: int

    def flatten(self, x: Tensor) -> Tensor:
        """[rows or 1, width, ...] to [1, tokens, ...]."""
        places = self.places.to(x.device)
        return x.flatten(0, 1).index_select(0, places if len(x) == self.rows else places % self.width)[None]

    def pad(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] to [rows, width, ...].

        The padding repeats the first token. A loss that reads it, such as a square, has no gradient at zero,
        and would go unnoticed.
        """
        padded = x.detach()[0, :1].expand(self.rows * self.width, *x.shape[2:]).clone()
        padded.index_copy_(0, self.places[: self.real].to(x.device), x.squeeze(0)[: self.real])
        return padded.unflatten(0, (self.rows, self.width))


@dataclass(frozen=True)
class UnpadHelperSwap(Swap):
    """A swap that only serves the decoder's, which speaks for it in the report."""

    switch = "unpad"
    compiles = False
    displaces_hub = False
    demanded_by_strict = False

    def has_work(self, module: nn.Module) -> bool:
        return False


@dataclass(frozen=True)
class DocumentAttentionSwap(UnpadHelperSwap):
    kernel = "attention by document"
    keeps_documents_apart = True

    def rebound(self, forward: Forward) -> Forward:
        return with_own_interface(forward)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if not hasattr(interface_in(upstream), "get_interface"):
            raise Unsupported(Code.FORMULA, "it does not use Transformers' attention interface")


def _on_padded_rows(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.pop(LAYOUT, None)
    if layout is None:
        return inner(module, *args, **kwargs)
    hidden = args[0] if args else kwargs.pop(HIDDEN)
    output, *others = inner(module, layout.pad(hidden), *args[1:], **kwargs)
    return layout.flatten(output), *others


@dataclass(frozen=True)
class PaddedAttentionSwap(UnpadHelperSwap):
    kernel = "attention on padded rows"
    keeps_documents_apart = True
    own_keywords = (LAYOUT,)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _on_padded_rows

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if list(inspect.signature(upstream).parameters)[1:2] != [HIDDEN]:
            raise Unsupported(Code.FORMULA, f"its first argument is not {HIDDEN}")
