"""Makes the layers cheap under gradient checkpointing, which works through hooks on saved tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.launch import saved_tensors_are_hooked


def apply_then_complete(function: Any, *arguments: Any) -> Any:
    """`function.apply`, whose forward may leave its last products to be done once its tensors are saved.

    Checkpointing stops recomputing a layer at the last tensor saved, and so skips them.
    """
    if not saved_tensors_are_hooked():
        return function.apply(_at_once, *arguments)
    pending: list[Callable[[], None]] = []
    result = function.apply(pending.append, *arguments)
    with torch.no_grad():
        pending.pop()()
    return result


def _at_once(complete: Callable[[], None]) -> None:
    complete()


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`save_for_backward`. Parameters stay alive anyway, so they skip the hooks, which are slow Python."""
    ctx.held = None
    if saved_tensors_are_hooked():
        ctx.held = [(i, t, t._version) for i, t in enumerate(tensors) if type(t) is nn.Parameter]
        tensors = tuple([None if type(t) is nn.Parameter else t for t in tensors])
    ctx.save_for_backward(*tensors)


def saved_tensors(ctx: Any) -> Sequence[Any]:
    if not ctx.held:
        return ctx.saved_tensors
    tensors = list(ctx.saved_tensors)
    for position, parameter, version in ctx.held:
        if parameter._version != version:
            raise RuntimeError(
                "a parameter needed for the backward pass was modified by an in-place operation"
            )
        tensors[position] = parameter
    return tensors
