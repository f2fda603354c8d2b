"""`kernelgraft_config={"verify": true}`: verify the model on Trainer's first batch, before training."""

import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback

from ..patching.announce import show
from ..swaps.loss.fused import fused_loss_of
from ..verify import verify
from ..verify.step import is_sharded

VERIFY = "verify"


class _Called(Exception):
    pass


def _first_call(model: nn.Module, compute_loss: Callable[[], Any]) -> dict[str, Any]:
    """What `compute_loss` gives the model. It gets no further, so it logs nothing and waits for no rank."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            raise _Called(
                module, dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
            )

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if module is model or isinstance(module, PreTrainedModel):
                hooks.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True, prepend=True))
        try:
            compute_loss()
        except _Called as called:
            module, batch = called.args
        else:
            raise RuntimeError("kernelgraft cannot verify this job: its compute_loss never called the model")
    if any(map(fused_loss_of, model.modules())) and not any(map(fused_loss_of, module.modules())):
        # The trainer calls the decoder, and makes its loss from the head itself.
        return _with_labels(batch)
    return batch


def _with_labels(batch: dict[str, Any]) -> dict[str, Any]:
    tokens, mask = batch.get("input_ids"), batch.get("attention_mask")
    if tokens is None or mask is None:
        return batch | {"labels": tokens}
    return batch | {"labels": tokens.masked_fill(mask * F.pad(mask[:, :-1], (1, 0)) == 0, -100)}


class VerifyFirstBatch(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = weakref.ref(trainer)
        self.verified: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray pickles the trainer, and a weak reference cannot be pickled.
        return TrainerCallback, ()

    def _verify(self, trainer: Any, compute_loss: Callable[[], Any]) -> None:
        with trainer.accelerator.autocast():
            verdict = verify(trainer.model, _first_call(trainer.model, compute_loss))
        if not verdict:
            raise RuntimeError(f"kernelgraft stops this job, because verify found a {verdict}")
        self.verified.add(trainer.model)
        if trainer.is_world_process_zero():
            show(f"kernelgraft verified the first batch. {verdict}")

    def on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        trainer: Any = self.trainer()
        if trainer is None or trainer.model in self.verified:
            return
        if is_sharded(trainer.model) or trainer.is_deepspeed_enabled:
            raise ValueError(
                "kernelgraft_config: verify cannot run under FSDP or DeepSpeed, whose ranks must take the "
                "same passes. Verify one step without them, and then turn it off"
            )
        own, theirs = vars(trainer).get("compute_loss"), trainer.compute_loss

        def first(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            del trainer.compute_loss
            if own is not None:
                trainer.compute_loss = own
            self._verify(trainer, lambda: theirs(trainer.model, copy.copy(inputs), *args, **kwargs))
            return theirs(model, inputs, *args, **kwargs)

        trainer.compute_loss = first

    def on_pre_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        trainer = self.trainer()
        if trainer is not None and trainer.model not in self.verified:
            raise RuntimeError(
                "kernelgraft cannot verify this job: its training_step never calls compute_loss"
            )
