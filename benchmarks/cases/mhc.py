"""Hyper-connections: the three ops, a whole site around an identity, and their cost in a model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.toolkit.mhc_model import LanguageModel, PlainSite
from kernelgraft import kernels

from ..case import OURS, RESIDUALS, OpCase, Step, beside_eager, liger, random

BATCH, STREAMS, WIDTH = 4, 4, 4096
SIZES = (STREAMS, STREAMS, STREAMS**2)
EPS = 1e-6

wide = partial(random, dtype=torch.float32)


def eager_coefficients(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    flat = x.flatten(-2).float()
    z = F.linear(flat * (flat.square().mean(-1, keepdim=True) + EPS).rsqrt(), weight.float())
    pre, post, res = (z * s + b for z, s, b in zip(z.split(SIZES, -1), scale, bias.split(SIZES), strict=True))
    res = res.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + EPS
    for dim in (-2, *(-1, -2) * 19):
        res = res / (res.sum(dim, keepdim=True) + EPS)
    return pre.sigmoid() + EPS, 2 * post.sigmoid(), res


def eager_pre(x: Tensor, pre: Tensor) -> Tensor:
    return (pre[..., None] * x).sum(-2).to(x.dtype)


def eager_post(x: Tensor, f: Tensor, post: Tensor, res: Tensor) -> Tensor:
    return post.to(x.dtype)[..., None] * f[..., None, :] + res.to(x.dtype) @ x


def site_from(coefficients: Any, aggregate: Any, mix: Any) -> Any:
    def site(x: Tensor, *parameters: Tensor) -> Tensor:
        pre, post, res = coefficients(x, *parameters)
        return mix(x, aggregate(x, pre).to(x.dtype), post, res).to(x.dtype)

    return site


LIGER_COEFFICIENTS, LIGER_PRE, LIGER_POST = (liger(f"mhc_{name}") for name in ("coeffs", "pre", "post_res"))


def liger_coefficients(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    return LIGER_COEFFICIENTS(x, weight.T.to(x.dtype).contiguous(), bias, *scale, pre_eps=EPS)


def cases(tokens: int) -> list[OpCase]:
    def case(name: str, inputs: Any, ours: Any, eager: Any, ligers: Any, rows: int) -> OpCase:
        return OpCase(
            f"mhc_{name} T={tokens}",
            lambda: (random(BATCH, tokens, STREAMS, WIDTH), *inputs()),
            beside_eager(ours, eager, {"Liger": ligers}),
            rows * BATCH * tokens * WIDTH * 2,
            point=(f"mhc_{name}", BATCH * tokens),
        )

    def parameters(dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
        return random(sum(SIZES), STREAMS * WIDTH, scale=0.01, dtype=dtype), wide(sum(SIZES)), wide(3)

    def mixers() -> tuple[Tensor, ...]:
        return (
            random(BATCH, tokens, WIDTH),
            wide(BATCH, tokens, STREAMS),
            wide(BATCH, tokens, STREAMS, STREAMS),
        )

    sites = (
        lambda x, *parameters: kernels.mhc_site(x, lambda collapsed: collapsed, *parameters),
        site_from(eager_coefficients, eager_pre, eager_post),
        site_from(liger_coefficients, LIGER_PRE, LIGER_POST),
    )
    found = [
        case(
            "coefficients", parameters, kernels.mhc_coefficients, eager_coefficients, liger_coefficients, 12
        ),
        case("pre_aggregate", lambda: mixers()[1:2], kernels.mhc_pre_aggregate, eager_pre, LIGER_PRE, 14),
        case("post_residual", mixers, kernels.mhc_post_residual, eager_post, LIGER_POST, 23),
        case("site", parameters, *sites, 37),
    ]
    if tokens == 128:
        found.append(replace(found[-1], name=f"{found[-1].name}, wall time", by_wall_time=True, point=None))
    if tokens == 2048:
        found.append(
            replace(case("site, fp32 weight,", partial(parameters, torch.float32), *sites, 37), point=None)
        )
    return found


class Residual(torch.nn.Module):
    """What a site replaces."""

    def __init__(self, sublayer: torch.nn.Module, width: int, streams: int) -> None:
        super().__init__()
        self.sublayer = sublayer

    def forward(self, x: Tensor) -> Tensor:
        return x + self.sublayer(x)


class OneStreamModel(LanguageModel):
    def through_sites(self, x: Tensor) -> Tensor:
        return self.sites(x)


CONNECTIONS = {OURS: kernels.MHCSite, "eager": PlainSite, RESIDUALS: Residual}


@dataclass(frozen=True)
class ExampleCase:
    """The mHC example's model in bf16, with each kind of connection."""

    name: str
    width: int
    layers: int
    contenders: tuple[str, ...] = tuple(CONNECTIONS)
    by_wall_time: bool = True

    def floor_ms(self, copy_rate: float, matmul_rate: float) -> None:
        return None

    @contextlib.contextmanager
    def prepared(self, contender: str, *, rehearsal: bool = False) -> Iterator[Step]:
        torch.manual_seed(0)
        with torch.device("cuda"):
            tokens = torch.randint(32768, (BATCH, 2048))
            kind = OneStreamModel if contender == RESIDUALS else LanguageModel
            layers = 1 if rehearsal else self.layers
            model = kind(CONNECTIONS[contender], 32768, self.width, layers, 2048, STREAMS).bfloat16()

        def step() -> Tensor:
            loss = model(tokens)
            loss.backward()
            model.zero_grad(set_to_none=True)
            return loss.detach()

        yield step


CASES = [
    *sorted((*cases(128), *cases(512), *cases(2048)), key=lambda case: case.name.split(" T=")[0]),
    ExampleCase("mhc example, hidden 2048", 2048, 16),
    ExampleCase("mhc example, hidden 4096", 4096, 8),
]
