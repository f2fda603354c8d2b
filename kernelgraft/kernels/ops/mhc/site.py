"""A site in two steps, for callers that run the sub-layer themselves. It may lack res, or post too."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.device import autocast_dtype, uses_kernels
from ...runtime.rows import check_shape
from .autograd import EntryFunction, MixFunction
from .reference import Entry, EntryOptions, Settings, entry_reference, mix_reference, part_sizes

MAX_STREAMS = 8


class OpenSite(NamedTuple):
    """What `close_site` needs. With a link, `streams` is detached, and nobody may change `res` in between."""

    streams: Tensor
    post: Tensor
    res: Tensor | None
    link: Tensor | None = None


def check_streams(op: str, x: Tensor) -> None:
    if x.ndim < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS or x.shape[-1] == 0:
        raise ValueError(
            f"{op}: expected x of shape [..., streams, width] with 1 to {MAX_STREAMS} streams, "
            f"but got {tuple(x.shape)}"
        )


def enter(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    settings: Settings,
    *,
    collapses: bool,
    links: bool = False,
    transposed: bool = False,
) -> Entry:
    """The first half of a site. It makes as many of pre, post and res as `scale` has values for."""
    check_streams(op, x)
    outputs = sum(part_sizes(x.shape[-2], scale.shape[0]))
    check_shape(op, "weight", weight, (outputs, x.shape[-2] * x.shape[-1]))
    check_shape(op, "bias", bias, (outputs,))
    if not all(eps >= 0 for eps in (settings.norm_eps, settings.pre_eps, settings.sinkhorn_eps)):
        raise ValueError(f"{op}: no epsilon may be negative, but got {settings}")
    if settings.iterations < 1:
        raise ValueError(f"{op}: iterations must be at least 1, but got {settings.iterations}")
    launches = uses_kernels(op, x, weight, bias, scale)
    # Where the results are rounded to 16 bits anyway, the projection need not keep all of float32's.
    exact = autocast_dtype(x) is None and (x.dtype == torch.float32 or not collapses)
    options = EntryOptions(collapses, links and launches, transposed, exact)
    run = EntryFunction.apply if launches else entry_reference
    return Entry(*run(x, weight, bias, scale, settings, options))


def open_site(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, settings: Settings, transposed: bool
) -> tuple[Tensor, OpenSite]:
    """The sub-layer's input, and the site, which must be closed with the same `transposed`."""
    entry = enter(
        "mhc_site", x, weight, bias, scale, settings, collapses=True, links=True, transposed=transposed
    )
    streams = x if entry.link is None else x.detach()
    return entry.collapsed, OpenSite(streams, entry.post, entry.res, entry.link)


def close_site(
    op: str, site: OpenSite, f: Tensor, transposed: bool, dtype: torch.dtype | None = None
) -> Tensor:
    x, post, res, link = site
    check_streams(op, x)
    check_shape(op, "the sub-layer's output", f, (*x.shape[:-2], x.shape[-1]))
    check_shape(op, "post", post, x.shape[:-1])
    check_shape(op, "res", res, (*x.shape[:-1], x.shape[-2]))
    dtype = dtype or torch.promote_types(x.dtype, f.dtype)
    run = MixFunction.apply if uses_kernels(op, x, f, post, res) or link is not None else mix_reference
    return run(x, f, res, post, link, transposed, dtype)
