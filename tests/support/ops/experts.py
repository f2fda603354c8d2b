"""The glue of a mixture of experts."""

import torch

from kernelgraft import kernels

from .row import row, wide

EXPERTS, CHOICES = 5, 3


def choices_for(draw):
    """Some are −1 or `EXPERTS`, which stand for no expert."""
    return draw.integers(EXPERTS + 2, draw.batch * draw.tokens, CHOICES) - 1


def plain_order(choices):
    real = (choices >= 0) & (choices < EXPERTS)
    return torch.where(real, choices, EXPERTS).flatten().argsort(stable=True), real


def plain_gather(x, choices):
    order, real = plain_order(choices)
    return (wide(x)[order // CHOICES] * real.flatten()[order, None]).to(x.dtype)


def plain_sum(rows, choices, weights):
    order, real = plain_order(choices)
    by_token = wide(rows)[order.argsort()].unflatten(0, choices.shape)
    return (by_token * (weights * real)[..., None]).sum(1).to(rows.dtype)


def our_gather(x, choices):
    return kernels.gather_by_expert(x, kernels.sort_by_expert(choices, EXPERTS)[0])


def our_sum(rows, choices, weights):
    return kernels.sum_from_experts(rows, kernels.sort_by_expert(choices, EXPERTS)[0], weights)


def gather_inputs(draw):
    choices = choices_for(draw)
    choices[:1] = torch.arange(CHOICES)
    return {"x": draw.leaf(len(choices), draw.width), "choices": choices}


def sum_inputs(draw):
    choices = choices_for(draw)
    return {
        "rows": draw.leaf(choices.numel(), draw.width),
        "choices": choices,
        "weights": draw.leaf(*choices.shape),
    }


GLUE = ("experts_spread", "experts_collect")

OPS = [
    row("gather_by_expert", our_gather, plain_gather, gather_inputs, GLUE, widths=(20000,)),
    row("sum_from_experts", our_sum, plain_sum, sum_inputs, GLUE, widths=(20000,)),
]
