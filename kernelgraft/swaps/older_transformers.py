"""The swaps that only older releases of Transformers need, from 5.6 to 5.17."""

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..graft.classes import recognise_child, upstream_class
from ..graft.code import UpstreamCode
from ..graft.fallbacks import Code, quiet, warning
from ..graft.proxy import Proxy
from ..graft.rebind import names_in
from ..graft.swap import Forward, Part, Recognition, Swap
from ..kernels.runtime.torch_private import children_of
from .children import SHARDING, interception
from .mixers.baseline import SeparateDocumentsSwap, each_document_alone
from .mixers.conv import convolve, convolve_next
from .mixers.delta_rule import MIXER, DeltaNetSwap, apply_rule, apply_rule_next
from .mixers.documents import (
    BOUNDARIES,
    STARTS,
    DocumentsSwap,
    by_name,
    check_takes_keywords,
    document_starts,
)
from .mixers.mamba2 import Mamba2Swap, is_mamba2
from .packed_batch import BATCH

# Older releases keep each helper on the layer. By attribute: ours, and the globals that theirs may be.
HELD: dict[str, tuple[Forward, tuple[str, ...]]] = {
    "causal_conv1d_fn": (convolve, ("causal_conv1d_fn",)),
    "causal_conv1d_update": (convolve_next, ("torch_causal_conv1d_update", "causal_conv1d_update")),
    "chunk_gated_delta_rule": (apply_rule, ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule")),
    "recurrent_gated_delta_rule": (
        apply_rule_next,
        ("torch_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    ),
}


def _home_of(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__]


def _each_alone_in_pytorch(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain = {name: getattr(_home_of(module), sources[0]) for name, (_, sources) in HELD.items()}
    # Without this one, the forward calls its `nn.Conv1d`.
    proxy: Any = Proxy(module, **plain | {"causal_conv1d_fn": None})
    return each_document_alone(inner, proxy, *args, **kwargs)


@dataclass(frozen=True)
class HeldSeparateDocumentsSwap(SeparateDocumentsSwap):
    own_keywords = BOUNDARIES

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _each_alone_in_pytorch


def _with_own_helpers(swap: Swap, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    starts = {STARTS: document_starts(*by_name(args, kwargs))}
    helpers = {name: functools.partial(ours, **starts) for name, (ours, _) in HELD.items()}
    given = {name: value for name, value in kwargs.items() if name not in swap.own_keywords}
    return inner(Proxy(module, num_k_heads=module.num_v_heads, **helpers), *args, **given)


@dataclass(frozen=True)
class HeldDeltaNetSwap(DeltaNetSwap):
    """Gives our helpers, on a proxy, to a layer that holds its helpers as attributes."""

    def baseline(self) -> Swap:
        return HeldSeparateDocumentsSwap()

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        super().recognise(module, found)
        home, reader = _home_of(module), found.reader
        for name, (_, sources) in HELD.items():
            held = reader.attribute(module, name)
            if not any(held is getattr(home, source, None) for source in sources):
                raise warning(Code.REPLACED, f"someone has replaced its {name}")
        # Upstream may call this layer, and we only read its weights.
        filters = reader.child(module, "conv1d")
        if type(filters) is not nn.Conv1d or interception(filters, reader):
            raise warning(Code.HOOK, "its convolution is wrapped, hooked, sharded or offloaded")
        return functools.partial(_with_own_helpers, self)


@dataclass(frozen=True)
class KeywordlessDeltaNetSwap(HeldDeltaNetSwap):
    """Transformers 5.6's layer, which takes no keywords. `PassBoundariesSwap` brings it the documents."""

    keeps_documents_apart = False
    own_keywords = BOUNDARIES


@dataclass(frozen=True)
class InlineMamba2Swap(Mamba2Swap):
    """Refuses Transformers 5.6's layer, whose forward only chooses between two methods of its own."""

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        reason = "its scan is no helper that we can replace; upgrade to Transformers 5.17"
        raise quiet(Code.LIBRARY_VERSION, reason)


def _passing_on(
    child: str, names: tuple[str, ...], inner: Forward, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    passed = {name: kwargs[name] for name in names if kwargs.get(name) is not None}
    if passed:
        called = getattr(module, child)
        module = Proxy(module, **{child: Proxy(called, functools.partial(called, **passed))})
    return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class PassBoundariesSwap(Swap):
    """Passes the documents' boundaries to a child, from which the module keeps its keywords.

    Transformers 5.6's Qwen3-Next layer keeps them from its mixer, and 5.17's Mamba-2 from its backbone.
    """

    switch = DocumentsSwap.switch
    kernel = DocumentsSwap.kernel
    compiles = True

    child: str = MIXER

    def baseline(self) -> Swap:
        return self

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        if self.child != MIXER:
            return functools.partial(_passing_on, self.child, (*BOUNDARIES, "position_ids"))
        # Only a part of ours takes the keyword. Upstream's own forward would refuse it.
        mixer = found.reader.child(module, MIXER)
        if interception(mixer, found.reader, SHARDING) is Code.REPLACED:
            return None
        recognise_child(mixer, (KeywordlessDeltaNetSwap, HeldSeparateDocumentsSwap), found.reader, alone=True)
        return functools.partial(_passing_on, MIXER, (BATCH,))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        check_takes_keywords(module if self.child == MIXER else getattr(module, self.child))


def for_this_release(swap: Swap, module: nn.Module) -> Swap:
    """`swap`, or the one that takes its place where `module` is built as in an older release."""
    if not isinstance(swap, DeltaNetSwap | Mamba2Swap):
        return swap
    code = inspect.unwrap(upstream_class(module).forward).__code__
    if isinstance(swap, Mamba2Swap):
        return InlineMamba2Swap() if "torch_forward" in names_in(code) else swap
    if not names_in(code) >= HELD.keys():
        return swap
    return HeldDeltaNetSwap() if code.co_flags & inspect.CO_VARKEYWORDS else KeywordlessDeltaNetSwap()


def proposals(module: nn.Module) -> Iterator[Swap]:
    mixer = children_of(module).get(MIXER)
    if mixer is not None and isinstance(for_this_release(DeltaNetSwap(), mixer), KeywordlessDeltaNetSwap):
        yield PassBoundariesSwap()
    if "backbone" in children_of(module) and any(map(is_mamba2, module.modules())):
        yield PassBoundariesSwap("backbone")
