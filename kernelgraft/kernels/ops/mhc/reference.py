"""A site's settings, and its formulas in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.rows import widened


class Settings(NamedTuple):
    norm_eps: float
    pre_eps: float
    post_mult: float = 2.0
    post_eps: float = 0.0
    sinkhorn_eps: float = 0.0
    iterations: int = 1


class Coefficients(NamedTuple):
    pre: Tensor
    post: Tensor | None = None
    res: Tensor | None = None


def part_sizes(streams: int, parts: int = 3) -> tuple[int, ...]:
    """The sizes of pre, post and res. A final collapse has only the first, and some sites have no res."""
    return (streams, streams, streams * streams)[:parts]


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    matrix = logits.softmax(-1) + eps
    for dim in (-2, *(-1, -2) * (iterations - 1)):
        matrix = matrix / (matrix.sum(dim, keepdim=True) + eps)
    return matrix


def coefficients(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, settings: Settings) -> Coefficients:
    n, flat = x.shape[-2], widened(x).flatten(-2)
    with without_autocast(x):
        z = F.linear(flat, weight.to(flat.dtype))
    z = z * torch.rsqrt(flat.square().mean(-1, keepdim=True) + settings.norm_eps)
    sizes = part_sizes(n, len(scale))
    logits = [part * s + b for part, s, b in zip(z.split(sizes, -1), scale, bias.split(sizes), strict=True)]
    found = [logits[0].sigmoid() + settings.pre_eps]
    if len(logits) > 1:
        found.append(settings.post_mult * logits[1].sigmoid() + settings.post_eps)
    if len(logits) > 2:
        found.append(sinkhorn(logits[2].unflatten(-1, (n, n)), settings.sinkhorn_eps, settings.iterations))
    return Coefficients(*found)


def pre_aggregate(x: Tensor, pre: Tensor) -> Tensor:
    return (pre.unsqueeze(-1) * widened(x)).sum(-2).to(x.dtype)


def post_residual(x: Tensor, f: Tensor, post: Tensor, res: Tensor | None, transposed: bool) -> Tensor:
    x = widened(x)
    if res is not None:
        with without_autocast(x):
            x = (res.mT if transposed else res).to(x.dtype) @ x
    return x + post.unsqueeze(-1) * widened(f).unsqueeze(-2)
