"""RMSNorm's forward-only forms. They are no rows of the table, whose checks all need gradients."""

import torch

from kernelgraft import kernels

from .layers import plain_rms_norm
from .row import wide

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def our_serving(x, weight=None, residual=None, **options):
    """The result, and the sum if there is one."""
    if residual is None:
        return (kernels.rms_norm(x, weight, 1e-6, **options),)
    return kernels.add_rms_norm(x, residual, weight, 1e-6, **options)


def plain_serving(x, weight=None, residual=None, input_scale=1.0, output_scale=1.0, zero_centered=False):
    total = wide(x) * input_scale
    if residual is not None:
        total = (total + residual).to(torch.promote_types(x.dtype, residual.dtype))
    y = (plain_rms_norm(wide(total), weight, zero_centered=zero_centered) / output_scale).to(x.dtype)
    return (y,) if residual is None else (y, total)


def serving_inputs(draw, residual=True):
    shape = draw.batch, draw.tokens, draw.width
    inputs = {"x": draw.constant(*shape, shift=0.5), "weight": draw.constant(draw.width)}
    return inputs | ({"residual": draw.constant(*shape)} if residual else {})
