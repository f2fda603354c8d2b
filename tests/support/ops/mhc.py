"""Hyper-connections."""

from functools import partial

import torch

from kernelgraft import kernels

from .row import row, wide


def plain_coefficients(
    x, weight, bias, scale, norm_eps=1e-6, pre_eps=1e-6, sinkhorn_eps=1e-6, post_mult=2.0, iterations=20
):
    n, flat = x.shape[-2], wide(x).flatten(-2)
    z = flat / (flat.square().mean(-1, keepdim=True) + norm_eps).sqrt() @ wide(weight).T
    scale = wide(scale)
    logits = z * torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)]) + wide(bias)
    res = logits[..., 2 * n :].unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    for done in range(iterations):
        if done:
            res = res / (res.sum(-1, keepdim=True) + sinkhorn_eps)
        res = res / (res.sum(-2, keepdim=True) + sinkhorn_eps)
    return logits[..., :n].sigmoid() + pre_eps, post_mult * logits[..., n : 2 * n].sigmoid(), res


def plain_pre_aggregate(x, pre):
    return torch.einsum("...i,...ic->...c", wide(pre), wide(x)).to(x.dtype)


def plain_post_residual(x, f, post, res, transposed=False):
    pattern = "...ij,...ic->...jc" if transposed else "...ji,...ic->...jc"
    mixed = wide(x) if res is None else torch.einsum(pattern, wide(res), wide(x))
    return (mixed + post[..., None] * wide(f)[..., None, :]).to(torch.promote_types(x.dtype, f.dtype))


def plain_site(x, sublayer, weight, bias, scale, transposed=False, **options):
    pre, post, res = plain_coefficients(x, weight, bias, scale, **options)
    return plain_post_residual(x, sublayer(plain_pre_aggregate(x, pre)), post, res, transposed)


def parameter_inputs(draw, n=4, dtype=None):
    """The biases are large, so that res is far from symmetric."""
    outputs, width = 2 * n + n * n, n * draw.width
    return {
        "x": draw.rows(n, draw.width),
        "weight": draw.leaf(outputs, width, scale=width**-0.5, dtype=dtype),
        "bias": draw.leaf(outputs, dtype=dtype),
        "scale": draw.leaf(3, scale=0.2, shift=0.8, dtype=dtype),
    }


def pre_inputs(draw, n=4):
    return {"x": draw.rows(n, draw.width), "pre": draw.rows(n, dtype=torch.float32)}


def post_inputs(draw, n=4, res=True):
    shares = partial(draw.rows, dtype=torch.float32)
    return {
        "x": draw.rows(n, draw.width),
        "f": draw.rows(),
        "post": shares(n),
        "res": shares(n, n) if res else None,
    }


MIX = ("mhc_mix_forward", "mhc_mix_backward")
COEFFICIENTS = ("mhc_project", "mhc_coefficients_forward", "mhc_coefficients_backward", "mhc_stream_gradient")
# The interpreter pays for every round.
SITE = {"sublayer": torch.sin, "iterations": 3}
OPTIONS = {"norm_eps": 0.1, "pre_eps": 0.05, "sinkhorn_eps": 0.02, "post_mult": 1.5, "iterations": 4}

OPS = [
    row(
        "mhc_coefficients", kernels.mhc_coefficients, plain_coefficients, parameter_inputs, COEFFICIENTS,
        OPTIONS,
    ),
    row("mhc_pre_aggregate", kernels.mhc_pre_aggregate, plain_pre_aggregate, pre_inputs, MIX),
    row("mhc_post_residual", kernels.mhc_post_residual, plain_post_residual, post_inputs, MIX),
    row(
        "mhc_post_residual-transposed", kernels.mhc_post_residual, plain_post_residual,
        partial(post_inputs, n=3), MIX, {"transposed": True}, main=False,
    ),
    row(
        "mhc_post_residual-no-res", kernels.mhc_post_residual, plain_post_residual,
        partial(post_inputs, res=False), MIX, main=False,
    ),
    row(
        "mhc_site", kernels.mhc_site, plain_site, partial(parameter_inputs, dtype=torch.float32),
        (*COEFFICIENTS, *MIX), {"transposed": True, **SITE}, widths=(2100,),
    ),
]  # fmt: skip
