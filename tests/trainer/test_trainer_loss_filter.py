"""Under the flag Trainer filters its losses without reading them, and logs what it always has."""

import math
from unittest import mock

import pytest
import torch
from support.models import LLAMA
from support.steps import collate, records
from support.training import arguments, logged_losses
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, TrainerCallback

# By the number of the call. The first has no earlier loss to take a mean of.
SPOILED = {1: math.nan, 4: math.inf, 5: math.nan, 8: -math.inf}


class Spoiling(Trainer):
    """Its losses are not finite at some calls, and its gradients are."""

    calls = 0
    loss_dtype = torch.float32

    def compute_loss(self, *args, **kwargs):
        self.calls += 1
        return super().compute_loss(*args, **kwargs).to(self.loss_dtype) + SPOILED.get(self.calls, 0)


def a_trainer(folder, kind=Spoiling, **changes):
    settings = {"max_steps": 9, "logging_steps": 3, "logging_nan_inf_filter": True}
    args = arguments(folder, per_device_train_batch_size=1, **settings | changes)
    # The kernels are beside the point, and slow in the interpreter.
    with mock.patch("kernelgraft.trainer.flag.patch_model"):
        return kind(LLAMA.build(**LLAMA.shallow), args, data_collator=collate, train_dataset=records(20))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_logged_losses_are_trainers_own(tmp_path, accumulation, dtype):
    def run(flag):
        # At a rate of zero the weights stay put, so both runs repeat on a GPU too.
        trainer = a_trainer(
            tmp_path, use_kernelgraft=flag, gradient_accumulation_steps=accumulation, learning_rate=0.0
        )
        trainer.loss_dtype = dtype
        mean = trainer.train().training_loss
        return [*logged_losses(trainer), mean]

    ours = run(True)
    assert ours == run(False)
    assert len(ours) == 4 and all(map(math.isfinite, ours))


def test_with_the_filter_off_a_nan_is_logged(tmp_path):
    trainer = a_trainer(tmp_path, logging_nan_inf_filter=False, max_steps=3)
    trainer.train()
    assert math.isnan(logged_losses(trainer)[0])


def test_a_subclass_gets_the_real_loss(tmp_path):
    seen = []

    class Watching(Spoiling):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            seen.append(bool(torch.isnan(loss)))
            return loss

    trainer = a_trainer(tmp_path, Watching, max_steps=3)
    trainer.train()
    assert seen == [True, False, False]
    assert math.isfinite(logged_losses(trainer)[0])


class Reads(TorchDispatchMode, TrainerCallback):
    """Counts the values that the host reads from the end of a backward pass to the optimizer's step."""

    count, counting = 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += self.counting and func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **kwargs or {})

    def start(self, *_):
        self.counting = True

    def on_pre_optimizer_step(self, *_, **__):
        self.counting = False


class Overriding(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


@pytest.mark.parametrize(
    ("flag", "kind", "expected"), [(True, Trainer, 0), (True, Overriding, 0), (False, Trainer, 4)]
)
def test_the_host_reads_nothing_after_the_backward_pass(tmp_path, flag, kind, expected):
    trainer, reads = a_trainer(tmp_path, kind, use_kernelgraft=flag, max_steps=2), Reads()
    trainer.add_callback(reads)
    trainer.model.get_input_embeddings().weight.register_post_accumulate_grad_hook(reads.start)
    with reads:
        trainer.train()
    assert reads.count == expected
    assert "training_step" not in vars(trainer)
