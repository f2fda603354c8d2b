"""Swaps for the modules that make a hyper-connection's coefficients and collapse its streams."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.classes import swaps_of, upstream_class
from ...graft.fallbacks import Code, Unsupported, unsupported_tensor, warning
from ...graft.guard import Reader
from ...graft.probe import WIDTH, noise, probe_copy, rows_of_every_scale
from ...graft.swap import Forward, Part, Recognition
from ...kernels.ops.mhc.reference import Settings, part_sizes
from ...kernels.ops.mhc.site import MAX_STREAMS, OpenSite, enter, open_site
from ...kernels.runtime.torch_private import parameters_of
from ..children import SHARDING, check_skippable, interception, view_for_backward
from ..leaf import Leaf, LeafSwap
from ..norm import NormModule, epsilon_of

# The keyword by which a layer asks our forward for an `OpenSite`.
_OPEN = "_kernelgraft_open"
# Upstream's layers mix the streams by the transpose of res.
TRANSPOSED = True
TOO_MANY_STREAMS = f"it has more than {MAX_STREAMS} streams"
# A model's own epsilon is too small for a probe to see where it is added.
PROBE_EPS = 0.05


class SiteModule(nn.Module):
    """For annotations: upstream's site. It has Sinkhorn iterations if it has res, and else a magnitude."""

    input_norm: NormModule
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_post_magnitude: float


@dataclass(eq=False)
class Site:
    """Returns the collapsed streams, after post and res where the module has them."""

    swap: "HyperHeadSwap"
    hooked: bool

    def arguments(self, module: SiteModule) -> tuple[Tensor, Tensor, Tensor, Settings]:
        weight, bias, scale = (getattr(module, name) for name in self.swap.parameters)
        if not self.hooked:
            weight, scale = view_for_backward(weight), view_for_backward(scale)
        return weight, bias, scale, self.swap.settings(module)

    def __call__(self, module: SiteModule, x: Tensor) -> Any:
        entry = enter("mhc", x, *self.arguments(module), collapses=True)
        collapsed, *coefficients = (tensor for tensor in entry if tensor is not None)
        return (*coefficients, collapsed) if coefficients else collapsed


@dataclass(eq=False)
class OpeningSite:
    """A site that a layer of ours may ask for an `OpenSite`."""

    site: Site
    plain: Leaf

    def __call__(self, inner: Forward, module: SiteModule, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(_OPEN, False) and unsupported_tensor(*args, *parameters_of(module).values()) is None:
            return open_site(args[0], *self.site.arguments(module), TRANSPOSED)
        return self.plain(inner, module, *args, **kwargs)


@dataclass(frozen=True)
class HyperHeadSwap(LeafSwap):
    """The final collapse of the streams, which has only the pre coefficients."""

    switch = "mhc"
    kernel = "mhc_pre_aggregate"

    parameters: tuple[str, str, str] = ("hc_fn", "hc_base", "hc_scale")
    eps: str = "eps"
    parts: int = 1

    def settings(self, module: SiteModule) -> Settings:
        return Settings(float(epsilon_of(module.input_norm)), float(getattr(module, self.eps)))

    def formula(self, module: SiteModule, found: Recognition) -> Site:
        if module.hc_mult > MAX_STREAMS:
            raise Unsupported(Code.SIZE, TOO_MANY_STREAMS)
        norm = found.reader.child(module, "input_norm")
        check_skippable(norm, "norm", found.reader)
        if upstream_class(norm).__module__ != upstream_class(module).__module__ or parameters_of(norm):
            raise warning(Code.REPLACED, f"its norm is now a {type(norm).__name__}, which runs")
        return Site(self, found.reader.is_hooked(module))

    def small_copy(self, module: SiteModule) -> nn.Module:
        outputs = sum(part_sizes(module.hc_mult, self.parts))
        values = noise(outputs, module.hc_mult * WIDTH) / WIDTH, noise(outputs), 1 + noise(self.parts) / 4
        parameters = dict(zip(self.parameters, values, strict=True))
        children = {"input_norm": probe_copy(module.input_norm)}
        return probe_copy(module, parameters, children, **{self.eps: PROBE_EPS})

    def probe_inputs(self, module: SiteModule) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(module.hc_mult, WIDTH),)


@dataclass(frozen=True)
class HyperConnectionSwap(HyperHeadSwap):
    """A site: post, res and the collapsed streams. Two `parts` mean no res, and an epsilon in post."""

    kernel = "mhc_site"
    own_keywords = (_OPEN,)

    parameters: tuple[str, str, str] = ("fn", "base", "scale")
    eps: str = "hc_eps"
    parts: int = 3

    def settings(self, module: SiteModule) -> Settings:
        settings = super().settings(module)
        if self.parts == 2:
            return settings._replace(post_mult=float(module.hc_post_magnitude), post_eps=settings.pre_eps)
        return settings._replace(sinkhorn_eps=settings.pre_eps, iterations=module.hc_sinkhorn_iters)

    def recognise(self, module: SiteModule, found: Recognition) -> Part:
        site = self.formula(module, found)
        return OpeningSite(site, Leaf(self.kernel, self.inputs, site))


def is_fusable(site: nn.Module, reader: Reader) -> bool:
    """Whether `site` is ours, and no hook can see or change its results, so that its layer may fuse it."""
    reader.attribute(site, "__class__")
    ours = any(isinstance(swap, HyperConnectionSwap) for swap in swaps_of(site))
    return ours and not interception(site, reader, SHARDING)


def call_site(site: nn.Module, streams: Tensor, fusable: bool) -> tuple[Tensor, OpenSite]:
    """Call a hyper-connection module, patched or not. Returns the sub-layer's input, and the site."""
    result = site(streams, **{_OPEN: True}) if fusable else site(streams)
    if isinstance(result[-1], OpenSite):
        return result
    post, *res, collapsed = result
    return collapsed, OpenSite(streams, post, res[0] if res else None)
