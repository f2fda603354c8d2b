"""Make the stock `transformers.Trainer` honour `use_kernelgraft`. Without the flag, nothing changes."""

import contextlib
import functools
import inspect
import logging
import sys
import weakref
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from ..graft.libraries import trl
from ..swaps.loss.fused import loss_only
from . import loss_filter, walks, with_trl
from .api import apply_kernels
from .apply import Patch
from .report import Report, report
from .table import NothingToSwap

logger = logging.getLogger("kernelgraft")


def _has_flag(args: Any) -> bool:
    return bool(getattr(args, "use_kernelgraft", False))


def _patch(model: nn.Module, args: Any) -> Patch:
    return apply_kernels(model, **(args.kernelgraft_config or {}))


def _report_of(trainer: Trainer) -> Report:
    """The model's report, with what only Trainer knows."""
    model: Any = trainer.model_wrapped if trainer.args.torch_compile else trainer.model
    found = report(model)
    if trainer.label_smoother is None and trainer.compute_loss_func is None:
        return found
    reason = "Trainer computes the loss from the logits, for label_smoothing_factor or compute_loss_func"
    losses = [entry for entry in found.swapped if entry.switch == "fused_loss"]
    return replace(
        found,
        swapped=tuple(entry for entry in found.swapped if entry not in losses),
        left=(*found.left, *(replace(entry, reason=reason) for entry in losses)),
        step=tuple(replace(e, reason=e.reason or reason) if e.switch == "unpad" else e for e in found.step),
    )


def _show(text: str) -> None:
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info(text)
    elif logger.level == logging.NOTSET:
        # Python hides INFO by default, and whoever set the flag should see what it did.
        print(text, file=sys.stderr)


class _AfterSetUp(TrainerCallback):
    """Sharding, compiling, Liger, and TRL's head and reference model all come after `Trainer.__init__`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = weakref.ref(trainer)
        self.done = False
        self.shown: list[tuple[str, str, str, str | None]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray pickles the trainer, and a weak reference cannot be pickled.
        return TrainerCallback, ()

    def show_report(self, trainer: Trainer) -> None:
        """Unless the last one said the same of every module."""
        if trainer.model is None or not trainer.is_world_process_zero():
            return
        found = _report_of(trainer)
        entries = *found.swapped, *found.left, *found.step
        fates = [(e.switch, e.module_class, e.kernel, e.reason) for e in entries]
        if fates != self.shown:
            self.shown = fates
            _show(str(found))

    def on_train_begin(self, args: Any, *_: Any, **kwargs: Any) -> None:
        trainer = self.trainer()
        if self.done or trainer is None:
            return
        self.done = True
        if args.use_liger_kernel and trainer.model is not None:
            # Patching again warns of what Liger has taken, or raises under `strict`.
            _patch(trainer.model, args)
        # With the same kernels, the policy and its reference round alike, so that they start out equal.
        for model, teaches in with_trl.models_beside(trainer):
            # A teacher may be of any architecture, and strict programs have run with theirs unpatched.
            changes = {"fused_loss": False} | ({"strict": False} if teaches else {})
            with contextlib.suppress(NothingToSwap):
                apply_kernels(model, **(args.kernelgraft_config or {}) | changes)
        self.show_report(trainer)


def _running(method: Any, around: Any = contextlib.nullcontext) -> Any:
    """For the methods that start a run, which come after any subclass's constructor."""

    @functools.wraps(method)
    def run(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if not _has_flag(self.args):
            return method(self, *args, **kwargs)
        with_trl.take_heads(self)
        with around(self):
            return method(self, *args, **kwargs)

    return run


@functools.cache
def install() -> None:
    init, call_model_init, prediction_step = (
        Trainer.__init__,
        Trainer.call_model_init,
        Trainer.prediction_step,
    )
    signature = inspect.signature(init)

    @functools.wraps(init)
    def patched_init(self: Trainer, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        model, arguments = given.get("model"), given.get("args")
        if not _has_flag(arguments):
            return init(self, *args, **kwargs)
        patch = None if model is None else _patch(model, arguments)
        try:
            init(self, *args, **kwargs)
        except BaseException:
            if patch is not None:
                patch._restore()
            raise
        callback = _AfterSetUp(self)
        self.add_callback(callback)
        if not self.args.use_liger_kernel and not trl.is_trainer(self):
            callback.show_report(self)

    @functools.wraps(call_model_init)
    def patched_call_model_init(self: Trainer, *args: Any, **kwargs: Any) -> nn.Module:
        model = call_model_init(self, *args, **kwargs)
        if _has_flag(self.args):
            _patch(model, self.args)
        return model

    @functools.wraps(prediction_step)
    def patched_prediction_step(
        self: Trainer, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if not (prediction_loss_only and _has_flag(self.args)):
            return prediction_step(self, model, inputs, prediction_loss_only, *args, **kwargs)
        with loss_only(model):
            return prediction_step(self, model, inputs, prediction_loss_only, *args, **kwargs)

    Trainer.__init__ = patched_init  # type: ignore[method-assign, assignment]
    Trainer.call_model_init = patched_call_model_init  # type: ignore[method-assign, assignment]
    Trainer.prediction_step = patched_prediction_step  # type: ignore[method-assign, assignment]
    walks.install(_has_flag)
    Trainer.train = _running(Trainer.train, loss_filter.on_the_device)  # type: ignore[method-assign]
    Trainer.evaluate = _running(Trainer.evaluate)  # type: ignore[method-assign]
