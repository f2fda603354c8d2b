"""The convolution's autograd function, which saves only its inputs."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .kernels import Inputs, conv_backward, conv_forward
from .reference import reference


class ConvFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("the convolution", "linear_attention")

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, silu: bool
    ) -> Tensor:
        y = empty_rows(x)
        conv_forward(Inputs(x, weight, bias, starts), y, silu)
        ctx.save_for_backward(x, weight, bias, starts)
        ctx.silu = silu
        ctx.materialize_grads = False
        return y

    @staticmethod
    @checked_backward("causal_conv1d")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight, bias, starts = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        (width, taps), sums = weight.shape, None
        dx = empty_rows(x) if needs_dx else None
        if needs_dweight or needs_dbias:
            sums = x.new_empty((taps + int(needs_dbias), width), dtype=torch.float32)
        conv_backward(Inputs(x, weight, bias, starts), dy, dx, sums, ctx.silu)
        if sums is None:
            return (dx,)
        dweight = empty_rows(weight).copy_(sums[:taps].T) if needs_dweight else None
        return dx, dweight, sums[taps] if needs_dbias else None
