"""When the loss's gradients are made.

A summed loss makes them in the forward pass, while the logits exist, and only scales them in backward: three
matmuls. Per-token losses, and a second backward pass, make the logits again: four.
"""

from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from .kernels import scale_in_place
from .passes import linear_cross_entropy_chunks
from .reference import Options

# A float16 loss scale arrives only in backward. Until then this one keeps small probabilities from underflow.
FLOAT16_SCALE = 2.0**14

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _float16_scale(options: Options) -> float:
    """The logits' scale multiplies their gradient too, which must neither overflow nor vanish."""
    return FLOAT16_SCALE / options.logit_scale


def _empty_gradients(x: Tensor, weight: Tensor, needed: tuple[bool, ...], *, wide: bool) -> Gradients:
    narrow = not wide and weight.dtype == x.dtype
    return (
        x.new_empty(x.shape, dtype=torch.float32 if wide else x.dtype) if needed[0] else None,
        weight.new_empty(weight.shape, dtype=x.dtype if narrow else torch.float32) if needed[1] else None,
        weight.new_empty(weight.shape[0], dtype=torch.float32) if needed[2] else None,
    )


class LinearCrossEntropyFunction(torch.autograd.Function):
    """Per-token losses, or their sum over `divisor` if that is given."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        divisor: Tensor | None,
        options: Options,
        grad_enabled: bool,
    ) -> Tensor:
        needed = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
        float16 = x.dtype == torch.float16
        scale = None
        gradients: Gradients = (None, None, None)
        # z-loss has no bound on its gradient, so no fixed float16 scale is safe with it.
        if divisor is not None and grad_enabled and any(needed) and not (float16 and options.z_loss):
            scale = torch.full_like(divisor, _float16_scale(options)) if float16 else divisor.reciprocal()
            gradients = _empty_gradients(x, weight, needed, wide=float16)
        losses = x.new_empty(x.shape[0], dtype=torch.float32)
        dx, dweight, dbias = gradients
        linear_cross_entropy_chunks(x, weight, bias, target, scale, losses, dx, dweight, dbias, *options)

        ctx.save_for_backward(x, weight, bias, target, divisor)
        ctx.options, ctx.needed = options, needed
        # Not saved for backward: checkpointing and offloading must not touch what is scaled in place.
        ctx.gradients = None if scale is None else gradients
        ctx.materialize_grads = False
        return losses if divisor is None else losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy")
        if dloss is None:
            return (None,) * 7
        x, weight, bias, target, divisor = ctx.saved_tensors
        gradients = ctx.gradients
        if gradients is None:
            gradients = _empty_gradients(x, weight, ctx.needed, wide=False)
            scale = dloss if divisor is None else dloss / divisor
            linear_cross_entropy_chunks(x, weight, bias, target, scale, None, *gradients, *ctx.options)
            return *gradients, None, None, None, None

        if x.dtype == torch.float16:
            # A divisor of zero means that no token counted, and the zero gradients must stay zeros.
            dloss = torch.where(divisor == 0, 0.0, dloss / (divisor * _float16_scale(ctx.options)))
        if torch.compiler.is_compiling():
            gradients = tuple(None if g is None else (g * dloss).to(g.dtype) for g in gradients)
        else:
            ctx.gradients = None
            for gradient in gradients:
                if gradient is not None:
                    scale_in_place(gradient, dloss)
        return *gradients, None, None, None, None
