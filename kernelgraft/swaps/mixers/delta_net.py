"""The swap for a gated delta-rule layer, in the forms that Transformers' releases have given it."""

import functools
import inspect
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...graft.classes import upstream_class
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Severity, Unsupported
from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.rebind import names_in
from ...graft.recognition import Recognition
from ...graft.swap import Forward, Part, Swap
from ...kernels.runtime.torch_private import children_of
from ..children import interception
from ..modules import DeltaNetModule
from .baseline import SeparateDocumentsSwap, each_document_alone
from .conv import CONVOLUTIONS, convolve, convolve_next
from .delta_rule import KERNEL, apply_rule, apply_rule_next, check_key_size
from .documents import BOUNDARIES, MIXER, STARTS, by_name, document_starts
from .mixer import PROBE_TAPS, MixerSwap, ProbeNorm, small_filters, with_starts


def _with_shared_key_heads(inner: Forward, module: DeltaNetModule, /, *args: Any, **kwargs: Any) -> Any:
    # Some releases repeat the key heads when they see fewer than value heads. Our kernels share them.
    proxy: Any = Proxy(module, num_k_heads=module.num_v_heads)
    return with_starts(inner, proxy, *args, **kwargs)


@dataclass(frozen=True)
class DeltaNetSwap(MixerSwap):
    kernel = KERNEL
    helpers = CONVOLUTIONS | {
        "torch_chunk_gated_delta_rule": apply_rule,
        "torch_recurrent_gated_delta_rule": apply_rule_next,
    }

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return (_variant_for(upstream_class(module).forward),)

    def absence(self, model: nn.Module) -> str | None:
        has_mixer = any(MIXER in children_of(module) for module in model.modules())
        return super().absence(model) if has_mixer else None

    def check_sizes(self, module: DeltaNetModule) -> None:
        check_key_size(module.head_k_dim)

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        super().recognise(module, found)
        return _with_shared_key_heads

    def small_copy(self, module: DeltaNetModule) -> nn.Module:
        size, key_heads, heads = 4, 2, 4
        keys, values = key_heads * size, heads * size
        channels = 2 * keys + values
        outputs = {
            "qkvz": channels + values,
            "ba": 2 * heads,
            "qkv": channels,
            "z": values,
            "b": heads,
            "a": heads,
        }
        children = {
            name: small_linear(WIDTH, outputs[name.removeprefix("in_proj_")])
            for name in children_of(module)
            if name.startswith("in_proj_")
        }
        children["conv1d"] = small_filters(channels)
        children |= {"out_proj": small_linear(values, WIDTH), "norm": ProbeNorm()}
        small = probe_copy(module, {"dt_bias": noise(heads), "A_log": noise(heads) - 1}, children)
        vars(small).update(num_k_heads=key_heads, num_v_heads=heads, head_k_dim=size, head_v_dim=size)
        vars(small).update(key_dim=keys, value_dim=values, conv_dim=channels, conv_kernel_size=PROBE_TAPS)
        return small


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

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        return _each_alone_in_pytorch


def _with_own_helpers(
    swap: MixerSwap, inner: Forward, module: DeltaNetModule, /, *args: Any, **kwargs: Any
) -> Any:
    told = {STARTS: document_starts(*by_name(args, kwargs))}
    helpers = {name: functools.partial(ours, swap.fall_back, **told) for name, (ours, _) in HELD.items()}
    given = {name: value for name, value in kwargs.items() if name not in swap.own_keywords}
    return inner(Proxy(module, num_k_heads=module.num_v_heads, **helpers), *args, **given)


@dataclass(frozen=True)
class HeldDeltaNetSwap(DeltaNetSwap):
    """For a layer that holds its helpers as attributes. It finds ours on a proxy."""

    def baseline(self) -> Swap:
        return HeldSeparateDocumentsSwap()

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        super().recognise(module, found)
        home, reader = _home_of(module), found.reader
        for name, (_, sources) in HELD.items():
            held = reader.attribute(module, name)
            if not any(held is getattr(home, source, None) for source in sources):
                raise Unsupported(Code.REPLACED, f"someone has replaced its {name}", Severity.WARNING)
        # Upstream may call this layer, and we only read its weights.
        filters = reader.child(module, "conv1d")
        if type(filters) is not nn.Conv1d or interception(filters, reader):
            raise Unsupported(
                Code.HOOK, "its convolution is wrapped, hooked, sharded or offloaded", Severity.WARNING
            )
        return functools.partial(_with_own_helpers, self)


@dataclass(frozen=True)
class KeywordlessDeltaNetSwap(HeldDeltaNetSwap):
    """As in Transformers 5.6. Only our own part in its decoder layer can tell it of documents."""

    keeps_documents_apart = False
    own_keywords = BOUNDARIES


def _variant_for(upstream: Forward) -> DeltaNetSwap:
    code = inspect.unwrap(upstream).__code__
    if not names_in(code) >= HELD.keys():
        return DeltaNetSwap()
    return HeldDeltaNetSwap() if code.co_flags & inspect.CO_VARKEYWORDS else KeywordlessDeltaNetSwap()
