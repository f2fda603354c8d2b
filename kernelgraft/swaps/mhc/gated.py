"""Swaps for hyper-connections as in Qwen4. A site gates each channel, and the streams are never mixed.

The streams lie side by side in the last dimension. For each sub-layer, upstream's layer does this:

    x, streams, post = self.attn_hyper_connection(streams)
    streams = streams + post * self.self_attn(x, ...)

As in `layer.py`, its last line runs on tensors with no tokens, and our kernel does the work.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported
from ...graft.probe import WIDTH, compare_swap, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.swap import Forward, KernelSwap, Part, Recognition
from ...kernels.ops.mhc.site import MAX_STREAMS, OpenSite
from ...kernels.runtime.torch_private import children_of
from ..attention.output_gate import OutputGateSwap
from ..children import linear_children
from .layer import HyperLayerSwap, Mixing, ProbeSublayer, without_tokens
from .site import TOO_MANY_STREAMS

SITES = ("attn_hyper_connection", "mlp_hyper_connection")
SUBLAYERS = ("self_attn", "linear_attn", "mlp")


@dataclass(frozen=True)
class GatedSiteSwap(OutputGateSwap):
    """Fuses the sigmoid by which a site weighs its normalised streams."""

    switch = HyperLayerSwap.switch

    def probe_call(self, module: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        width = module.hc_count * WIDTH
        children = {
            name: small_linear(width, module.hc_count if outputs == module.hc_count else width)
            for name, outputs in linear_children(module).items()
        }
        small = probe_copy(module, children=children | {"hc_norm": nn.Identity()}, hidden_size=WIDTH)
        return small, (noise(1, 4, width),)


def _open(mixing: Mixing, site: nn.Module, given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, streams, post = site(given if mixing.site is None else mixing.close(given).flatten(-2))
    mixing.streams = streams.unflatten(-1, (post.shape[-1], x.shape[-1]))
    mixing.site = OpenSite(mixing.streams, post, None)
    return x, without_tokens(streams), without_tokens(post)


def _with_fused_sums(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    mixing = Mixing(None)
    children = {
        name: Proxy(child, functools.partial(_open if name in SITES else Mixing.run_sublayer, mixing, child))
        for name in (*SITES, *SUBLAYERS)
        if (child := getattr(module, name, None)) is not None
    }
    return mixing.close(inner(Proxy(module, **children), *args, **kwargs)).flatten(-2)


class _ProbeSite(nn.Module):
    hc_count = 2

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x[..., WIDTH:].cos(), x, x[..., : self.hc_count].sin()


@dataclass(frozen=True)
class GatedLayerSwap(KernelSwap):
    switch = HyperLayerSwap.switch
    kernel = HyperLayerSwap.kernel

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        if any(getattr(module, name).hc_count > MAX_STREAMS for name in SITES):
            raise Unsupported(Code.SIZE, TOO_MANY_STREAMS)
        return _with_fused_sums

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        children: dict[str, nn.Module] = {
            name: _ProbeSite() if name in SITES else ProbeSublayer(extras=name == "self_attn")
            for name in children_of(module)
        }
        small = probe_copy(module, children=children)
        compare_swap(small, upstream, self, noise(1, 4, 2 * WIDTH), None)
