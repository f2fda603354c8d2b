"""The mHC ops as modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .api import mhc_coefficients, mhc_post_residual, mhc_pre_aggregate, mhc_site
from .reference import part_sizes
from .site import MAX_STREAMS

# The paper's starting value: the input moves the coefficients only a little at first.
INITIAL_SCALE = 0.01
# Each stream starts by keeping about 95% of itself, at four streams.
INITIAL_DIAGONAL = 4.0


class SiteParameters(nn.Module):
    """A site's parameters and options. It starts as a plain residual: pre sums to one, and post is one."""

    def __init__(
        self,
        width: int,
        streams: int = 4,
        *,
        norm_eps: float = 1e-6,
        pre_eps: float = 1e-6,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        iterations: int = 20,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if width < 1 or not 1 <= streams <= MAX_STREAMS:
            raise ValueError(
                f"expected a positive width and 1 to {MAX_STREAMS} streams, not {width}, {streams}"
            )
        self.width, self.streams = width, streams
        self.options: dict[str, Any] = {
            "norm_eps": norm_eps,
            "pre_eps": pre_eps,
            "sinkhorn_eps": sinkhorn_eps,
            "post_mult": post_mult,
            "iterations": iterations,
        }
        outputs = sum(part_sizes(streams))
        self.weight = nn.Parameter(torch.empty(outputs, streams * width, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, device=device, dtype=dtype))
        self.scale = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        n = self.streams
        self.weight.normal_(std=self.weight.shape[1] ** -0.5)
        self.scale.fill_(INITIAL_SCALE)
        shares = 1 / torch.tensor([n, self.options["post_mult"]], dtype=torch.float32, device="cpu")
        gates = shares.logit(eps=0.01).repeat_interleave(n)
        self.bias.copy_(torch.cat((gates, INITIAL_DIAGONAL * torch.eye(n, device="cpu").flatten())))

    def extra_repr(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.width}, streams={self.streams}, {options}"


class MHCCoefficients(SiteParameters):
    """`mhc_coefficients` as a module."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mhc_coefficients(x, self.weight, self.bias, self.scale, **self.options)


class MHCSite(SiteParameters):
    """Wraps `sublayer`, which maps [..., width] to [..., width], so that it maps streams to streams.

    It takes the place of `x + sublayer(x)`. The other options are those of `MHCCoefficients`.
    """

    def __init__(
        self,
        sublayer: Callable[..., Any],
        width: int,
        streams: int = 4,
        *,
        transposed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(width, streams, **options)
        self.sublayer = sublayer
        self.options["transposed"] = transposed

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The new streams. Further arguments go to the sub-layer."""

        def sublayer(collapsed: Tensor) -> Any:
            return self.sublayer(collapsed, *args, **kwargs)

        return mhc_site(x, sublayer, self.weight, self.bias, self.scale, **self.options)


class MHCPreAggregate(nn.Module):
    """`mhc_pre_aggregate` as a module."""

    def forward(self, x: Tensor, pre: Tensor) -> Tensor:
        return mhc_pre_aggregate(x, pre)


class MHCPostResidual(nn.Module):
    """`mhc_post_residual` as a module."""

    def __init__(self, *, transposed: bool = False) -> None:
        super().__init__()
        self.transposed = transposed

    def forward(self, x: Tensor, f: Tensor, post: Tensor, res: Tensor | None) -> Tensor:
        return mhc_post_residual(x, f, post, res, transposed=self.transposed)

    def extra_repr(self) -> str:
        return f"transposed={self.transposed}"
