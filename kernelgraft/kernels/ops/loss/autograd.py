"""When the loss's gradients are made.

A summed loss makes them in the forward pass, while the logits exist, and only scales them in backward: three
matmuls. Per-token losses, and a second backward pass, make the logits again: four. With `Speculation`,
per-token losses take three as well.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import may_synchronize
from ...runtime.function import OpFunction, OpInfo
from ...runtime.launch import refuse_double_backward
from .kernels import scale_in_place
from .passes import linear_cross_entropy_chunks
from .reference import Options, Scores, reference_in_chunks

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


def _fill(
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
    options: Options,
    scores: Scores,
    gradients: Gradients,
    scale: Tensor | None,
    entropy_scale: Tensor | None = None,
) -> None:
    arguments = *inputs, scale, entropy_scale, *scores, *gradients, *options
    linear_cross_entropy_chunks(*arguments)


class LinearCrossEntropyFunction(OpFunction):
    """The sum of the losses, over `divisor`."""

    @staticmethod
    def reference(
        x: Tensor, weight: Tensor, bias: Any, target: Tensor, divisor: Tensor, options: Options, *_: Any,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        return reference_in_chunks(x, weight, bias, target, options, (), dtype=dtype)[0].sum() / divisor

    @classmethod
    def info_for(cls, *args: Any) -> OpInfo:
        return OpInfo("the loss", "fused_loss", ("value",), keywords={"dtype": args[0].dtype}, is_loss=True)

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        divisor: Tensor,
        options: Options,
        grad_enabled: bool,
    ) -> Tensor:
        needed = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
        float16 = x.dtype == torch.float16
        scale = None
        gradients: Gradients = (None, None, None)
        # z-loss has no bound on its gradient, so no fixed float16 scale is safe with it.
        if grad_enabled and any(needed) and not (float16 and options.z_loss):
            scale = torch.full_like(divisor, _float16_scale(options)) if float16 else divisor.reciprocal()
            gradients = _empty_gradients(x, weight, needed, wide=float16)
        losses = x.new_empty(x.shape[0], dtype=torch.float32)
        _fill((x, weight, bias, target), options, Scores(losses), gradients, scale)

        ctx.save_for_backward(x, weight, bias, target, divisor)
        ctx.options, ctx.needed = options, needed
        # Not saved for backward: checkpointing and offloading must not touch what is scaled in place.
        ctx.gradients = None if scale is None else gradients
        ctx.materialize_grads = False
        return losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy")
        if dloss is None:
            return (None,) * 7
        x, weight, bias, target, divisor = ctx.saved_tensors
        gradients = ctx.gradients
        if gradients is None:
            gradients = _empty_gradients(x, weight, ctx.needed, wide=False)
            scale = dloss / divisor
            _fill((x, weight, bias, target), ctx.options, Scores(), gradients, scale)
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


@dataclass
class Speculation:
    """Make the gradients of per-token losses in the forward pass, and only scale them in the backward pass.

    That works if the entropy gets no gradient, and if the head is frozen or every loss gets the same one,
    which takes a host sync to see. Otherwise they are made again, and later calls do not speculate.
    """

    holds: bool = True


def _scaled(early: Gradients, dloss: Tensor) -> Gradients | None:
    """The gradients for `dloss`, from those for a gradient of one, if they can be had."""
    dx, *of_the_head = early
    if any(gradient is not None for gradient in of_the_head):
        if not may_synchronize(dloss) or not (dloss == dloss[0]).all():
            return None
        for gradient in of_the_head:
            if gradient is not None:
                scale_in_place(gradient, dloss[:1].clone())
    if dx is not None:
        dx.mul_(dloss[:, None])
    return early


class TokenScoresFunction(OpFunction):
    """Each token's loss, and then its `wanted` scores."""

    reference = staticmethod(reference_in_chunks)

    @classmethod
    def info_for(cls, *args: Any) -> OpInfo:
        x, _, _, _, _, wanted, _ = args
        # Which entry is the likeliest may hang on a rounding.
        outputs = "value", *(None if name == "is_top" else name for name in wanted)
        return LinearCrossEntropyFunction.info_for(x)._replace(outputs=outputs)

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: Options,
        wanted: tuple[str, ...],
        speculation: Speculation | None,
    ) -> tuple[Tensor, ...]:
        needed = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
        scale = None
        gradients: Gradients = (None, None, None)
        # Small probabilities would underflow in float16, whose loss scale arrives only in backward.
        if (
            speculation is not None
            and speculation.holds
            and any(needed)
            and len(x)
            and x.dtype != torch.float16
        ):
            scale = x.new_ones((), dtype=torch.float32)
            gradients = _empty_gradients(x, weight, needed, wide=False)
        made = {name: x.new_empty(x.shape[0], dtype=torch.float32) for name in ("loss", *wanted)}
        _fill((x, weight, bias, target), options, Scores(**made), gradients, scale)

        ctx.save_for_backward(x, weight, bias, target)
        ctx.options, ctx.needed, ctx.wanted, ctx.speculation = options, needed, wanted, speculation
        ctx.gradients = None if scale is None else gradients
        ctx.materialize_grads = False
        if constant := [y for name, y in made.items() if name not in ("loss", "entropy")]:
            ctx.mark_non_differentiable(*constant)
        return tuple(made.values())

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy")
        dentropy = others[ctx.wanted.index("entropy")] if "entropy" in ctx.wanted else None
        if dloss is None:
            if dentropy is None:
                return (None,) * 7
            dloss = torch.zeros_like(dentropy)
        x, weight, bias, target = ctx.saved_tensors
        gradients = None
        if ctx.gradients is not None:
            gradients = _scaled(ctx.gradients, dloss) if dentropy is None else None
            ctx.gradients = None
            if gradients is None:
                ctx.speculation.holds = False
        if gradients is None:
            gradients = _empty_gradients(x, weight, ctx.needed, wide=False)
            _fill((x, weight, bias, target), ctx.options, Scores(), gradients, dloss, dentropy)
        return *gradients, None, None, None, None
