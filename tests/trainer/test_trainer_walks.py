"""Under the flag Trainer does not walk the model at each step, and nothing else about its steps changes."""

import copy
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from support import DEVICE
from support.models import LLAMA
from support.training import arguments, make_trainer
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback

from kernelgraft.trainer import walks

SHADOWED = {"train", "parameters", "num_parameters", "zero_grad"}
STEPS = 4


class AfterStep(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, model, **kwargs):
        self.act(model, state.global_step)


def a_trainer(folder, act, model=None, **changes):
    model = model or LLAMA.build(lora=True, **LLAMA.shallow)
    args = arguments(folder, max_steps=STEPS, per_device_train_batch_size=1, **changes)
    # The kernels are beside the point, and slow in the interpreter.
    with mock.patch("kernelgraft.trainer.flag.patch_model"):
        return make_trainer(model, args, callbacks=[AfterStep(act)])


def layer_of(model):
    return model.get_base_model().model.layers[0]


def walks_in_the_last_step(folder, **changes):
    counted = Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_globals is vars(torch.nn.modules.module):
            counted[frame.f_code.co_name] += 1

    try:
        a_trainer(
            folder, lambda _, step: sys.setprofile(note if step == STEPS - 1 else None), **changes
        ).train()
    finally:
        sys.setprofile(None)
    assert counted["zero_grad"] == 1
    return {"train", "named_modules"} & counted.keys()


@pytest.mark.parametrize("changes", [{}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}], ids=str)
def test_a_step_does_not_walk(tmp_path, changes):
    assert not walks_in_the_last_step(tmp_path, **changes)


def test_without_the_flag_it_walks(tmp_path):
    assert walks_in_the_last_step(tmp_path, use_kernelgraft=False) == {"train", "named_modules"}


def add_adapter(model):
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def replace_parameter(model):
    norm = layer_of(model).input_layernorm
    norm.weight = nn.Parameter(norm.weight.detach() * 2)


def replace_data(model):
    model.get_base_model().spare.data = torch.ones(9, device=DEVICE)


def freeze_and_unfreeze(model):
    layer_of(model).mlp.requires_grad_(False)
    layer_of(model).input_layernorm.requires_grad_(True)


def one_module_in_eval(model):
    layer_of(model).mlp.up_proj.eval()


def add_scripted_module(model):
    layer_of(model).extra = torch.jit.script(nn.Linear(2, 2, device=DEVICE)).eval()


class AlwaysInEval(nn.Identity):
    def train(self, mode=True):
        return super().train(False)


def override_train_in_a_class(model):
    layer_of(model).extra = AlwaysInEval()


def override_train_in_an_instance(model):
    mlp = layer_of(model).mlp
    mlp.train = lambda mode=True: nn.Module.train(mlp, False)


def override_parameters(model):
    model.parameters = lambda: layer_of(model).mlp.parameters()


def override_zero_grad(model):
    model.zero_grad = lambda: nn.Module.zero_grad(model, set_to_none=False)


CHANGES = [
    add_adapter,
    replace_parameter,
    replace_data,
    freeze_and_unfreeze,
    one_module_in_eval,
    pytest.param(add_scripted_module, marks=pytest.mark.filterwarnings("ignore:.*torch.jit.script")),
    override_train_in_a_class,
    override_train_in_an_instance,
    override_parameters,
    override_zero_grad,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_seen(tmp_path, change):
    def run(flag):
        states = []

        def act(model, step):
            states.append([(name, module.training) for name, module in model.named_modules()])
            states.append([name for name, value in model.named_parameters() if value.grad is not None])
            if step == 2:
                change(model)

        model = LLAMA.build(lora=True, **LLAMA.shallow)
        model.get_base_model().spare = nn.Parameter(torch.ones(3, device=DEVICE))
        trainer = a_trainer(tmp_path, act, model, use_kernelgraft=flag)
        trainer.train()
        logs = [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history[:STEPS]]
        return states, logs, trainer.state.total_flos

    assert run(True) == run(False)


def test_train_runs_again_when_the_hubs_kernels_are_switched():
    model = LLAMA.build(**LLAMA.shallow)
    epoch, wanted = walks._CachedWalks(None, model), mock.PropertyMock()
    with (
        mock.patch.object(PreTrainedModel, "use_kernels", wanted),
        mock.patch.object(nn.Module, "children") as walk,
    ):
        # An empty value is false, so nothing is fetched.
        for value, calls in [(False, 1), (False, 1), (None, 2), (None, 2)]:
            wanted.return_value, walk.__module__ = value, nn.Module.__module__
            epoch.train(model)
            assert walk.call_count == calls


def test_callbacks_hooks_and_copies_see_the_real_model(tmp_path):
    seen = []

    def look(*args, **kwargs):
        seen.append(SHADOWED & vars(trainer.model).keys())

    events = {name: look for name in vars(TrainerCallback) if name.startswith("on_")}
    trainer = a_trainer(tmp_path, lambda model, _: seen.append(SHADOWED & vars(copy.deepcopy(model)).keys()))
    trainer.add_callback(type("Looking", (TrainerCallback,), events))
    trainer.model.register_forward_pre_hook(look)
    trainer.train()
    assert len(seen) > 6 * STEPS
    assert not any(seen)


@pytest.mark.parametrize("failing", ["_prepare_context_parallel_inputs", "_get_learning_rate"])
def test_nothing_stays_on_the_model_after_an_exception(tmp_path, failing):
    def fail(*args):
        raise KeyError(len(SHADOWED & vars(trainer.model).keys()))

    trainer = a_trainer(tmp_path, None)
    with mock.patch.object(Trainer, failing, fail), pytest.raises(KeyError, match="1"):
        trainer.train()
    assert not SHADOWED & vars(trainer.model).keys()


def test_a_method_that_a_version_lacks_is_not_added():
    walks._wrap(TrainerCallback, "on_nothing", print)
    assert not hasattr(TrainerCallback, "on_nothing")
