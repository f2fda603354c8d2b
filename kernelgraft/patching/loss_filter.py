"""Trainer's `logging_nan_inf_filter`, computed on the device.

Trainer asks on the host whether each loss is finite, and so waits for the whole backward pass. The GPU then
idles while Python clips, steps the optimizer and collates the next batch.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ..kernels.runtime.torch_private import tree_map_only


class _Finite(Tensor):
    """A loss that says that it is finite without being read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        args, kwargs = tree_map_only(cls, lambda x: x.as_subclass(Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)


def _filtered(trainer: Trainer, loss: Tensor) -> Tensor:
    """As in Trainer, the mean since the last log stands in for a loss that is not finite."""
    total, logged_at = (getattr(trainer, name, None) for name in ("_tr_loss", "_globalstep_last_logged"))
    if total is None or logged_at is None or type(loss) is not Tensor or loss.device != total.device:
        return loss
    mean = total / (1 + trainer.state.global_step - logged_at)
    return torch.where(loss.isfinite(), loss, mean).as_subclass(_Finite)


def _trainers_loop_called() -> bool:
    """Any other caller of `training_step`, such as a subclass, may be looking for a NaN itself."""
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals.get("__name__") == Trainer.__module__


def install(has_flag: Callable[[Any], bool]) -> None:
    inner = Trainer.training_step

    @functools.wraps(inner)
    def training_step(self: Trainer, *args: Any, **kwargs: Any) -> Tensor:
        loss = inner(self, *args, **kwargs)
        if has_flag(self.args) and self.args.logging_nan_inf_filter and _trainers_loop_called():
            return _filtered(self, loss)
        return loss

    Trainer.training_step = training_step  # type: ignore[method-assign, assignment]
