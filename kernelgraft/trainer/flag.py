"""Make the stock `transformers.Trainer` honour `use_kernelgraft`, and `apply_kernels()` with no model."""

import contextlib
import functools
import inspect
import weakref
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from ..graft.classes import swaps_of
from ..graft.libraries import trl
from ..patching import future
from ..patching.announce import show, show_summary
from ..patching.apply import Patch, patch_model
from ..patching.report import report
from ..patching.table import NothingToSwap, read_switches
from ..step.decoder import release_graphs
from ..swaps.loss.fused import loss_only
from . import loss_filter, walks, with_trl
from .first_batch import VERIFY, VerifyFirstBatch

# By id, the arguments that `apply_kernels()` has flagged. They get saved, so they bear no mark.
_adopted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _asks(args: Any) -> bool:
    return bool(getattr(args, "use_kernelgraft", False))


def _has_flag(args: Any) -> bool:
    return _asks(args) or id(args) in _adopted


def _patch(model: nn.Module, args: Any, **changes: bool) -> Patch | None:
    if not _asks(args):
        return future.adopt(model)
    settings = {name: value for name, value in (args.kernelgraft_config or {}).items() if name != VERIFY}
    settings |= changes
    strict = settings.pop("strict", False)
    return patch_model(model, read_switches(settings), strict)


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
        # Under `torch_compile`, only the wrapper shows that the model is compiled.
        model: Any = trainer.model_wrapped if trainer.args.torch_compile else trainer.model
        found = report(model)
        entries = *found.swapped, *found.left, *found.step
        fates = [(e.switch, e.module_class, e.kernel, e.reason) for e in entries]
        if fates != self.shown:
            self.shown = fates
            show(str(found))

    def on_train_begin(self, args: Any, *_: Any, **kwargs: Any) -> None:
        trainer = self.trainer()
        if self.done or trainer is None:
            return
        self.done = True
        if args.use_liger_kernel and trainer.model is not None:
            # Patching again warns of what Liger has taken, or raises under `strict`.
            _patch(trainer.model, args)
        # With the same kernels, the policy and its reference round alike, so that they start out equal.
        for model, teaches in with_trl.reference_models(trainer):
            # A teacher may be of any architecture, and strict programs have run with theirs unpatched.
            changes = {"fused_loss": False} | ({"strict": False} if teaches else {})
            with contextlib.suppress(NothingToSwap):
                _patch(model, args, **changes)
        self.show_report(trainer)

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        trainer = self.trainer()
        if trainer is not None and trainer.model is not None:
            release_graphs(trainer.model)
            if trainer.is_world_process_zero():
                show_summary(trainer.model)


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
    init, signature = Trainer.__init__, inspect.signature(Trainer.__init__)
    call_model_init, prediction_step = Trainer.call_model_init, Trainer.prediction_step

    @functools.wraps(init)
    def patched_init(self: Trainer, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        model, arguments = given.get("model"), given.get("args")
        _adopted.pop(id(arguments), None)
        if not (_asks(arguments) or future.takes_every_model()):
            return init(self, *args, **kwargs)
        patch = None if model is None else _patch(model, arguments)
        try:
            init(self, *args, **kwargs)
        except BaseException:
            if patch is not None:
                patch._restore()
            raise
        if not _asks(arguments):
            if self.model is None or not any(map(swaps_of, self.model.modules())):
                return
            _adopted[id(self.args)] = self.args
        callback = _AfterSetUp(self)
        self.add_callback(callback)
        if _asks(arguments) and (getattr(arguments, "kernelgraft_config", None) or {}).get(VERIFY):
            self.add_callback(VerifyFirstBatch(self))
        if _asks(arguments) and not self.args.use_liger_kernel and not trl.is_trainer(self):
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
        with loss_only(model) if prediction_loss_only and _has_flag(self.args) else contextlib.nullcontext():
            return prediction_step(self, model, inputs, prediction_loss_only, *args, **kwargs)

    Trainer.__init__ = patched_init  # type: ignore[method-assign, assignment]
    Trainer.call_model_init = patched_call_model_init  # type: ignore[method-assign, assignment]
    Trainer.prediction_step = patched_prediction_step  # type: ignore[method-assign, assignment]
    walks.install(_has_flag)
    Trainer.train = _running(Trainer.train, loss_filter.without_host_sync)  # type: ignore[method-assign]
    Trainer.evaluate = _running(Trainer.evaluate)  # type: ignore[method-assign]
