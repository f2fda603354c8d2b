"""fp8 at any size and on any machine, and its products in plain PyTorch."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from kernelgraft.swaps.linear import fp8_limits


@pytest.fixture
def fp8_anywhere(monkeypatch):
    monkeypatch.setattr(fp8_limits, "LIMITS", fp8_limits.NO_LIMITS)


def in_fp8(x):
    amax = x.detach().abs().max().double() if x.numel() else torch.tensor(0.0)
    scale = 2.0 ** (amax / 448).log2().ceil().item() if amax else 1.0
    return (x.double() / scale).float().to(torch.float8_e4m3fn).to(x.dtype) * scale


class PlainFP8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(in_fp8(x), in_fp8(weight))
        return in_fp8(x) @ in_fp8(weight).t()

    @staticmethod
    def backward(ctx, dy):
        (x, weight), dy = ctx.saved_tensors, in_fp8(dy)
        return dy @ weight, dy.flatten(0, -2).t() @ x.flatten(0, -2)


@contextlib.contextmanager
def plain_fp8_products(chosen):
    """`F.linear` rounds its operands to fp8, in both passes, if its weight is `chosen`."""
    stock = F.linear

    def linear(x, weight, bias=None):
        if not chosen(weight):
            return stock(x, weight, bias)
        y = PlainFP8Linear.apply(x, weight)
        return y if bias is None else y + bias

    with mock.patch.object(F, "linear", linear):
        yield
