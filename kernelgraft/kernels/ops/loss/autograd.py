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
from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from .kernels import scale_in_place
from .passes import InputGradients, Inputs, linear_cross_entropy_chunks
from .reference import Options, Scores, reference_in_chunks

# A float16 loss scale arrives only in backward. Until then this one keeps small probabilities from underflow.
FLOAT16_SCALE = 2.0**14


def _float16_scale(options: Options) -> float:
    """The logits' scale multiplies their gradient too, which must neither overflow nor vanish."""
    return FLOAT16_SCALE / options.logit_scale


def _run(ctx: Any, inputs: Inputs, scores: Scores, dscores: Scores, wide: bool = False) -> Gradients:
    """Fill `scores`, and return the gradients for `dscores`, if any. With `wide`, all are in float32."""
    (x, weight, _, _), gradients = inputs, InputGradients()
    if dscores.loss is not None:
        needed, narrow = ctx.needs_input_grad, not wide and weight.dtype == x.dtype
        gradients = InputGradients(
            x.new_empty(x.shape, dtype=torch.float32 if wide else x.dtype) if needed[0] else None,
            weight.new_empty(weight.shape, dtype=x.dtype if narrow else torch.float32) if needed[1] else None,
            weight.new_empty(weight.shape[0], dtype=torch.float32) if needed[2] else None,
        )
    linear_cross_entropy_chunks(inputs, ctx.options, scores, dscores, gradients)
    return () if dscores.loss is None else tuple(gradients)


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
        ctx.save_for_backward(x, weight, bias, target, divisor)
        ctx.options, ctx.materialize_grads = options, False
        float16, scale = x.dtype == torch.float16, None
        # z-loss has no bound on its gradient, so no fixed float16 scale is safe with it.
        if grad_enabled and True in ctx.needs_input_grad and not (float16 and options.z_loss):
            scale = torch.full_like(divisor, _float16_scale(options)) if float16 else divisor.reciprocal()
        losses = x.new_empty(x.shape[0], dtype=torch.float32)
        # Not saved for backward: checkpointing and offloading must not touch what is scaled in place.
        ctx.gradients = _run(ctx, Inputs(x, weight, bias, target), Scores(losses), Scores(scale), float16)
        return losses.sum() / divisor

    @staticmethod
    @checked_backward("linear_cross_entropy")
    def backward(ctx: Any, dloss: Tensor) -> Gradients:
        x, weight, bias, target, divisor = ctx.saved_tensors
        if not ctx.gradients:
            return _run(ctx, Inputs(x, weight, bias, target), Scores(), Scores(dloss / divisor))
        if x.dtype == torch.float16:
            # A divisor of zero means that no token counted, and the zero gradients must stay zeros.
            dloss = torch.where(divisor == 0, 0.0, dloss / (divisor * _float16_scale(ctx.options)))
        if torch.compiler.is_compiling():
            return tuple(None if g is None else (g * dloss).to(g.dtype) for g in ctx.gradients)
        gradients, ctx.gradients = ctx.gradients, ()
        for gradient in gradients:
            if gradient is not None:
                scale_in_place(gradient, dloss)
        return gradients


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
        ctx.save_for_backward(x, weight, bias, target)
        ctx.options, ctx.wanted, ctx.speculation, ctx.materialize_grads = options, wanted, speculation, False
        speculates, scale = speculation is not None and speculation.holds and len(x) > 0, None
        # Small probabilities would underflow in float16, whose loss scale arrives only in backward.
        if speculates and True in ctx.needs_input_grad and x.dtype != torch.float16:
            scale = x.new_ones((), dtype=torch.float32)
        made = {name: x.new_empty(x.shape[0], dtype=torch.float32) for name in ("loss", *wanted)}
        ctx.gradients = _run(ctx, Inputs(x, weight, bias, target), Scores(**made), Scores(scale))
        if constant := [y for name, y in made.items() if name not in ("loss", "entropy")]:
            ctx.mark_non_differentiable(*constant)
        return tuple(made.values())

    @staticmethod
    @checked_backward("linear_cross_entropy")
    def backward(ctx: Any, dloss: Tensor | None, *others: Any) -> Gradients:
        inputs = Inputs(*ctx.saved_tensors)
        dentropy: Any = others[ctx.wanted.index("entropy")] if "entropy" in ctx.wanted else None
        dloss = torch.zeros_like(dentropy) if dloss is None else dloss
        if ctx.gradients:
            scaled = _scaled(ctx.gradients, dloss) if dentropy is None else None
            ctx.gradients = ()
            if scaled is not None:
                return scaled
            ctx.speculation.holds = False
        return _run(ctx, inputs, Scores(), Scores(dloss, dentropy))
