"""Disturb a model by as much as rounding does, to learn how far that alone moves its gradients."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..kernels.runtime.device import autocast_dtype, has_float64
from ..kernels.runtime.torch_private import parameters_of, tree_map_only

# Kernels and PyTorch sum in different orders and use different exponentials, which costs a few float32 steps.
FLOAT32_UNIT = 4 * torch.finfo(torch.float32).eps
# A matrix with this many rows is taken for a head.
VOCABULARY_FROM = 2**14


def softmax_unit(loss: Any) -> float:
    """The relative error of a small loss and its gradient, from rounding a probability next to one."""
    return FLOAT32_UNIT / max(float(loss.abs().mean()), FLOAT32_UNIT)


def disturbed(tensor: Tensor, unit: float, seed: int) -> Tensor:
    # Seeded per module, so that a checkpointed layer sees the same noise when it runs again.
    generator = torch.Generator(tensor.device).manual_seed(seed)
    factor = torch.empty_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).uniform_(
        1 - unit, 1 + unit, generator=generator
    )
    return (factor * tensor).to(tensor.dtype)


class _Disturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, unit: float, seed: int) -> Tensor:
        ctx.unit, ctx.seed = unit, seed
        return disturbed(tensor, unit, seed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return disturbed(gradient, ctx.unit, ctx.seed + 1), None, None


class RoundingNoise(contextlib.ExitStack):
    """While active, the outputs of modules with parameters, and their gradients, are off by a rounding."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        super().__init__()
        # The coarsest relative step that was met.
        self.unit = FLOAT32_UNIT
        owners = [module for module in model.modules() if parameters_of(module)]
        self._seeds = {module: 2 * (seed * len(owners) + position) for position, module in enumerate(owners)}
        for module in owners:
            self.enter_context(module.register_forward_hook(self._disturb))

    def _disturb(self, module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) is tuple:
            return tuple(self._disturb(module, args, item) for item in output)
        # Under the fused loss, the head returns the loss.
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.ndim:
            return output
        unit = max(torch.finfo(autocast_dtype(output) or output.dtype).eps / 2, FLOAT32_UNIT)
        self.unit = max(self.unit, unit)
        return _Disturb.apply(output, unit, self._seeds[module])


def _sums_over_a_vocabulary(func: Any, args: Any) -> bool:
    if func is F.cross_entropy:
        return args[0].dtype == torch.float32 and has_float64(args[0].device)
    # The head's weight comes second in Transformers' matmul, and third in the fused loss's.
    place = 1 if func is F.linear else 2 if func is torch.addmm else len(args)
    return any(
        w.is_cpu and (autocast_dtype(w) or w.dtype) == torch.float32 and len(w) >= VOCABULARY_FROM
        for w in args[place : place + 1]
    )


class ExactVocabularySums(TorchFunctionMode):
    """While active, `F.cross_entropy` works in float64, and on a CPU so do the head's matmuls.

    Float32's softmax is off by far more than a rounding over a real vocabulary, and at a low loss. So is a
    CPU's matmul for some small numbers of rows, which it sums term by term. Both err always the same way, so
    no noise shows it, and the fused loss would be blamed for the difference.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _sums_over_a_vocabulary(func, args):
            return func(*args, **kwargs)
        out = kwargs.get("out")
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs)
        )
        exact = func(*args, **kwargs)
        return exact.float() if out is None else out.copy_(exact)
