"""The two ways in which attention takes a packed batch: by document, or with its rows padded again."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.swap import Forward, Part, Recognition
from ..packed_batch import BATCH, TokenMixerSwap
from .interface import interface_in, with_own_interface

HIDDEN = "hidden_states"


@dataclass(frozen=True)
class DocumentAttentionSwap(TokenMixerSwap):
    switch = "unpad"
    kernel = "attention on a packed batch"

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return with_own_interface(forward)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if not hasattr(interface_in(upstream), "get_interface"):
            raise Unsupported(Code.FORMULA, "it does not use Transformers' attention interface")


def _on_padded_rows(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    batch = kwargs.pop(BATCH, None)
    if batch is None or batch.indices is None:
        return inner(module, *args, **kwargs)
    hidden = args[0] if args else kwargs.pop(HIDDEN)
    output, *others = inner(module, batch.unpack(hidden), *args[1:], **kwargs)
    return batch.pack(output), *others


@dataclass(frozen=True)
class PaddedAttentionSwap(TokenMixerSwap):
    """Pads the rows again, for attention that picks or compresses its keys, or that is no SDPA."""

    switch = DocumentAttentionSwap.switch
    kernel = DocumentAttentionSwap.kernel
    own_keywords = (BATCH,)

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _on_padded_rows

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if list(inspect.signature(upstream).parameters)[1:2] != [HIDDEN]:
            raise Unsupported(Code.FORMULA, f"its first argument is not {HIDDEN}")
