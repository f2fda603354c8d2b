"""The two ways in which attention takes a packed batch: by document, or with its rows padded again."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import forward_parameters
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported
from ...graft.proxy import Proxy
from ...graft.rebind import rebind
from ...graft.swap import Forward, Part, Recognition, Swap
from ..packed_batch import BATCH, TokenMixerSwap
from .interface import interface_in, with_own_interface

HIDDEN = "hidden_states"


@dataclass(frozen=True)
class DocumentAttentionSwap(TokenMixerSwap):
    switch = "unpad"
    kernel = "attention on a packed batch"

    def configured(self, switches: Mapping[str, Any]) -> Swap | None:
        """It also reads a paged cache."""
        return self if switches[self.switch] or (switches["generate"] and switches["cuda_graphs"]) else None

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return with_own_interface(forward)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if not hasattr(interface_in(upstream), "get_interface"):
            raise Unsupported(Code.FORMULA, "it does not use Transformers' attention interface")


class _Running(threading.local):
    columns: Tensor | None = None


_running = _Running()


def _arange(*args: Any, **kwargs: Any) -> Tensor:
    columns = None if torch.compiler.is_compiling() else _running.columns
    return torch.arange(*args, **kwargs) if columns is None else columns.to(**kwargs)


def _with_columns(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _running.columns = getattr(kwargs.get("attention_mask"), "columns", None)
    try:
        return inner(module, *args, **kwargs)
    finally:
        _running.columns = None


@dataclass(frozen=True)
class CountingAttentionSwap(DocumentAttentionSwap):
    """For attention that counts its tokens, as Llama 4's temperature does. It gets their columns."""

    def rebound(self, forward: Forward) -> Forward:
        return rebind(super().rebound(forward), {"torch": Proxy(torch, arange=_arange)}, helpers=False)

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _with_columns


def _on_padded_rows(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    batch = kwargs.pop(BATCH, None)
    if batch is None or batch.indices is None:
        return inner(module, *args, **kwargs)
    hidden = args[0] if args else kwargs.pop(HIDDEN)
    output, *others = inner(module, batch.unpack(hidden), *args[1:], **kwargs)
    return batch.pack(output), *others


@dataclass(frozen=True)
class PaddedAttentionSwap(TokenMixerSwap):
    """Pads the rows again, for attention that picks or compresses its keys, or has no attention function."""

    switch = DocumentAttentionSwap.switch
    kernel = DocumentAttentionSwap.kernel
    own_keywords = (BATCH,)

    # True if a table vouches that its layer hands it the packed batch.
    known: bool = False

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _on_padded_rows

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if forward_parameters(module)[:1] != (HIDDEN,):
            raise Unsupported(Code.FORMULA, f"its first argument is not {HIDDEN}")
