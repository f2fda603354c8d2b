"""A site's settings, and its formulas in plain PyTorch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.rows import upcast


class Settings(NamedTuple):
    norm_eps: float
    pre_eps: float
    post_mult: float = 2.0
    post_eps: float = 0.0
    sinkhorn_eps: float = 0.0
    iterations: int = 1


class EntryOptions(NamedTuple):
    """`collapses` returns the collapsed streams in place of pre, and `links` adds the link."""

    collapses: bool
    links: bool
    transposed: bool
    exact: bool


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    scale: Tensor


class Coefficients(NamedTuple):
    """Or their gradients. All are float32."""

    pre: Tensor
    post: Tensor | None
    res: Tensor | None


class Entry(NamedTuple):
    """What the first half of a site makes. A field is None where the site or its options lack it."""

    pre: Any
    collapsed: Any
    post: Any
    res: Any
    link: Any


def part_sizes(streams: int, parts: int = 3) -> tuple[int, ...]:
    """The sizes of pre, post and res. A final collapse has only the first, and some sites have no res."""
    return (streams, streams, streams * streams)[:parts]


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    matrix = logits.softmax(-1) + eps
    for dim in (-2, *(-1, -2) * (iterations - 1)):
        matrix = matrix / (matrix.sum(dim, keepdim=True) + eps)
    return matrix


def entry_reference(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, settings: Settings, options: EntryOptions
) -> Entry:
    n, flat = x.shape[-2], upcast(x).flatten(-2)
    with without_autocast(x):
        z = F.linear(flat, weight.to(flat.dtype))
    z = z * torch.rsqrt(flat.square().mean(-1, keepdim=True) + settings.norm_eps)
    sizes = part_sizes(n, len(scale))
    logits = [part * s + b for part, s, b in zip(z.split(sizes, -1), scale, bias.split(sizes), strict=True)]
    pre, post, res, link = logits[0].sigmoid() + settings.pre_eps, None, None, None
    if len(logits) > 1:
        post = settings.post_mult * logits[1].sigmoid() + settings.post_eps
    if len(logits) > 2:
        res = sinkhorn(logits[2].unflatten(-1, (n, n)), settings.sinkhorn_eps, settings.iterations)
    if options.links:
        # The link carries the gradient of the streams' mix, which the site's second half leaves to this one.
        link = x if res is None else (res.mT if options.transposed else res).detach() @ x.to(res.dtype)
    if options.collapses:
        return Entry(None, pre_aggregate(x, pre), post, res, link)
    return Entry(pre, None, post, res, link)


def pre_aggregate(x: Tensor, pre: Tensor) -> Tensor:
    return (pre.unsqueeze(-1) * upcast(x)).sum(-2).to(x.dtype)


def post_residual(x: Tensor, f: Tensor, post: Tensor, res: Tensor | None, transposed: bool) -> Tensor:
    x = upcast(x)
    if res is not None:
        with without_autocast(x):
            x = (res.mT if transposed else res).to(x.dtype) @ x
    return x + post.unsqueeze(-1) * upcast(f).unsqueeze(-2)


def mix_reference(
    x: Tensor, f: Any, mix: Any, post: Any, link: Any, transposed: bool, dtype: torch.dtype
) -> Tensor:
    y = pre_aggregate(x, mix) if f is None else post_residual(x, f, post, mix, transposed)
    if link is not None:
        # It adds zeros, and so gets the gradient of y.
        link = link.clone()
        link.detach().zero_()
    return (y if link is None else y + link).to(dtype)
