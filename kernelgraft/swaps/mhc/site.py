"""Swaps for the modules that make a hyper-connection's coefficients and collapse its streams."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import instance_forward, swaps_of
from ...graft.obstacles import has_user_hook
from ...graft.probe import WIDTH, noise, rows_of_every_scale, twin_of
from ...kernels.ops.mhc.reference import Settings, part_sizes
from ...kernels.ops.mhc.site import MAX_STREAMS, OpenSite, enter, open_site
from ...patching.table import Forward
from ..leaf import LeafSwap
from ..norm import epsilon_of

# The keyword by which a layer asks our forward for an `OpenSite`. Its value says whether res is transposed.
_OPEN = "_kernelgraft_open"
# A model's own epsilon is too small for a probe to see where it is added.
PROBE_EPS = 0.05


@dataclass(frozen=True)
class HyperHeadSwap(LeafSwap):
    """The final collapse, which has pre alone."""

    switch = "mhc"
    kernel = "mhc_pre_aggregate"

    parameters: tuple[str, str, str] = ("hc_fn", "hc_base", "hc_scale")
    eps: str = "eps"
    parts: int = 1

    def settings(self, module: Any) -> Settings:
        return Settings(float(epsilon_of(module.input_norm)), float(getattr(module, self.eps)))

    def arguments(self, module: Any) -> tuple[Tensor, Tensor, Tensor, Settings]:
        weight, bias, scale = (getattr(module, name) for name in self.parameters)
        return weight, bias, scale, self.settings(module)

    def obstacle(self, module: Any) -> str | None:
        if module.hc_mult > MAX_STREAMS:
            return f"it has more than {MAX_STREAMS} streams"
        return "its norm has a hook" if has_user_hook(module.input_norm) else None

    def run(self, module: Any, x: Tensor) -> Any:
        return enter("mhc", x, *self.arguments(module), collapses=True)[0]

    def twin(self, module: Any) -> nn.Module:
        outputs = sum(part_sizes(module.hc_mult, self.parts))
        values = noise(outputs, module.hc_mult * WIDTH) / WIDTH, noise(outputs), 1 + noise(self.parts) / 4
        parameters = dict(zip(self.parameters, values, strict=True))
        twin = twin_of(module, parameters, {"input_norm": twin_of(module.input_norm)})
        vars(twin)[self.eps] = PROBE_EPS
        return twin

    def probe_inputs(self, module: Any) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(module.hc_mult, WIDTH),)


@dataclass(frozen=True)
class HyperConnectionSwap(HyperHeadSwap):
    """Returns post, res and the collapsed streams. Two `parts` mean no res, and an epsilon in post."""

    kernel = "mhc_site"

    parameters: tuple[str, str, str] = ("fn", "base", "scale")
    eps: str = "hc_eps"
    parts: int = 3

    def settings(self, module: Any) -> Settings:
        settings = super().settings(module)
        if self.parts == 2:
            return settings._replace(post_mult=float(module.hc_post_magnitude), post_eps=settings.pre_eps)
        return settings._replace(sinkhorn_eps=settings.pre_eps, iterations=module.hc_sinkhorn_iters)

    def run(self, module: Any, x: Tensor) -> Any:
        collapsed, *coefficients = enter("mhc", x, *self.arguments(module), collapses=True)
        return *coefficients, collapsed

    def build(self, upstream: Forward) -> Forward:
        plain = super().build(upstream)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            transposed = kwargs.pop(_OPEN, None)
            if transposed is None or self.call_obstacle(module, args, kwargs):
                return plain(module, *args, **kwargs)
            return open_site(args[0], *self.arguments(module), transposed)

        return forward


def call_site(module: nn.Module, streams: Tensor, transposed: bool) -> tuple[Tensor, OpenSite]:
    """Call a hyper-connection module, whatever has become of it: the sub-layer's input, and the site.

    Only a site whose results nobody else can see or change is linked to its streams.
    """
    private = any(isinstance(swap, HyperConnectionSwap) for swap in swaps_of(module)) and not has_user_hook(
        module
    )
    if private and (torch.compiler.is_compiling() or instance_forward(module) is None):
        result = module(streams, **{_OPEN: transposed})
    else:
        result = module(streams)
    if isinstance(result[-1], OpenSite):
        return result
    return result[-1], OpenSite(streams, result[0], result[1] if len(result) > 2 else None)
