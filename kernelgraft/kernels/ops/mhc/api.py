"""The three ops, the whole site, and the way into and out of the streams."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...runtime.device import uses_kernels
from ...runtime.rows import check_shape
from .autograd import MixFunction
from .reference import Settings, mix_reference
from .site import OpenSite, check_streams, close_site, enter, open_site


def mhc_coefficients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    *,
    norm_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    iterations: int = 20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pre and post, [..., n], and res, [..., n, n], in float32, for streams `x` of shape [..., n, C].

    `weight` is [2n + n², n · C] and `bias` is [2n + n²], both in the order pre, post, res. `scale` holds one
    value for each of the three.
    """
    op = "mhc_coefficients"
    check_shape(op, "scale", scale, (3,))
    settings = Settings(norm_eps, pre_eps, post_mult, 0.0, sinkhorn_eps, iterations)
    pre, _, post, res, _ = enter(op, x, weight, bias, scale, settings, collapses=False)
    return pre, post, res


def mhc_pre_aggregate(x: Tensor, pre: Tensor) -> Tensor:
    """The sum over the streams of `pre` · `x`: [..., n, C] to [..., C]."""
    op = "mhc_pre_aggregate"
    check_streams(op, x)
    check_shape(op, "pre", pre, x.shape[:-1])
    run = MixFunction.apply if uses_kernels(op, x, pre) else mix_reference
    return run(x, None, pre, None, None, False, x.dtype)


def mhc_post_residual(
    x: Tensor, f: Tensor, post: Tensor, res: Tensor | None, *, transposed: bool = False
) -> Tensor:
    """`post` · `f` + `res` @ `x`, or `res.mT` @ `x` if `transposed`. Without `res`, `x` is added as it is."""
    return close_site("mhc_post_residual", OpenSite(x, post, res), f, transposed)


def mhc_site(
    x: Tensor,
    sublayer: Callable[[Tensor], Any],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    *,
    norm_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    iterations: int = 20,
    transposed: bool = False,
) -> Any:
    """The three ops around `sublayer`, fused: the new streams.

    If `sublayer` returns a tuple, its first item is mixed in, and the others follow the streams in a tuple.
    """
    check_shape("mhc_site", "scale", scale, (3,))
    settings = Settings(norm_eps, pre_eps, post_mult, 0.0, sinkhorn_eps, iterations)
    collapsed, site = open_site(x, weight, bias, scale, settings, transposed)
    result = sublayer(collapsed)
    f = result[0] if isinstance(result, tuple) else result
    if not isinstance(f, Tensor):
        raise TypeError(f"mhc_site: the sub-layer must return a tensor, but returned {type(f).__name__}")
    streams = close_site("mhc_site", site, f, transposed)
    return (streams, *result[1:]) if isinstance(result, tuple) else streams


def expand_streams(x: Tensor, streams: int) -> Tensor:
    """[..., C] to [..., streams, C], each stream a copy."""
    if streams < 1:
        raise ValueError(f"expand_streams: expected at least one stream, but got {streams}")
    return x.unsqueeze(-2).expand(*x.shape[:-1], streams, x.shape[-1]).contiguous()


def collapse_streams(x: Tensor) -> Tensor:
    """[..., n, C] to [..., C]: the mean of the streams, which undoes `expand_streams`."""
    return x.mean(-2)
