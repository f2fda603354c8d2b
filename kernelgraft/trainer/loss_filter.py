"""Trainer's `logging_nan_inf_filter`, computed on the device.

Trainer asks on the host whether each loss is finite, and so waits for the whole backward pass. The GPU then
idles while Python clips, steps the optimizer and collates the next batch.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ..graft.proxy import shadowed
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


def _training_step(trainer: Trainer, inner: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    loss = inner(*args, **kwargs)
    # Any caller but Trainer's own loop may be looking for a NaN itself.
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    from_the_loop = caller is not None and caller.f_globals.get("__name__") == Trainer.__module__
    return _filtered(trainer, loss) if from_the_loop and trainer.args.logging_nan_inf_filter else loss


def without_host_sync(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Filter in the block. It wraps a subclass's `training_step`, which so still gets the real loss."""
    step = functools.partial(_training_step, trainer, trainer.training_step)
    return shadowed(trainer, "training_step", step)
