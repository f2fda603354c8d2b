"""The fp8 switch on whole models. The truth is the unpatched model with plain fp8 products."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from support import DEVICE, launches
from support.accuracy import ALLOWANCE, relative_error
from support.fp8 import fp8_anywhere, plain_fp8_products  # noqa: F401
from support.guards import codes_left, codes_of_calls
from support.models import LEADS, LLAMA, NEMOTRON, slow_unless, with_lora
from support.steps import a_batch, assert_bit_identical, step, unpatched_copy
from support.training import arguments, logged_losses, make_trainer

from kernelgraft import apply_kernels, report, verify
from kernelgraft.kernels.ops.linear import casts, fp8
from kernelgraft.kernels.runtime.device import has_fp8_matmul
from kernelgraft.swaps.linear import fp8_limits
from kernelgraft.swaps.linear.fp8 import names_in_fp8

anywhere = pytest.mark.usefixtures("fp8_anywhere")
WIDTHS = {"hidden_size": 64, "intermediate_size": 96}


def in_fp8(row=LLAMA, lora=False, **changes):
    model = row.build(**row.shallow | WIDTHS | changes)
    model = with_lora(model) if lora else model
    apply_kernels(model, strict=True, fp8=True)
    return model


def matmuls_of(model, **options):
    with launches() as launched:
        step(model, **options)
    return launched["fp8_matmul"]


@anywhere
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("row", [slow_unless(row in (LLAMA, NEMOTRON), row) for row in LEADS], ids=repr)
def test_every_gradient_is_as_accurate_as_with_plain_fp8(row, lora):
    model, choices = in_fp8(row, lora), {}
    plain = unpatched_copy(model)
    chosen = {
        id(plain.get_submodule(f"{path}.{name}").weight)
        for path, module in model.named_modules()
        for name in names_in_fp8(module)
    }
    truth = step(plain, choices=choices)
    with plain_fp8_products(lambda weight: id(weight) in chosen):
        expected = step(plain, choices=choices)
    with launches() as launched:
        found = step(model, choices=choices)
    assert launched["fp8_matmul"] and found.keys() == truth.keys()
    errors = {name: relative_error(expected[name], truth[name]) for name in truth if name != "loss"}
    typical = torch.tensor(list(errors.values())).median()
    for name, error in errors.items():
        assert relative_error(found[name], truth[name]) <= 2 * ALLOWANCE * max(error, typical), name


@anywhere
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("row", "layers", "passes"), [(LLAMA, 7, 6), (NEMOTRON, 6, 6)], ids=["llama", "nemotron"]
)
def test_only_the_layers_run_in_fp8_and_norms_and_activations_take_the_amax(row, layers, passes, autocast):
    model = in_fp8(row)
    with launches() as launched:
        step(model, autocast=autocast)
    assert launched["fp8_matmul"] == 3 * layers
    # Attention's output, and the gradients of q, k, v and of both blocks' outputs.
    assert launched["amax"] == layers + passes
    assert [entry.switch for entry in report(model).swapped].count("fp8") == 2
    assert "fp8" not in dict(codes_left(model))


@anywhere
def test_it_is_off_by_default_and_can_be_turned_off_again():
    model = LLAMA.build(**LLAMA.shallow | WIDTHS)
    apply_kernels(model)
    expected = step(model)
    assert "fp8" not in str(report(model))
    with apply_kernels(model, fp8=True):
        assert matmuls_of(model)
    assert_bit_identical(step(model), expected)


def test_small_layers_stay_in_16_bits():
    model = in_fp8()
    assert codes_left(model).count(("fp8", "size")) == 2 and not matmuls_of(model)


@pytest.mark.skipif(has_fp8_matmul(torch.device(DEVICE)), reason="this GPU has fp8")
def test_other_hardware_stays_in_16_bits(monkeypatch):
    monkeypatch.setattr(fp8_limits, "LIMITS", dataclasses.replace(fp8_limits.NO_LIMITS, needs_hardware=True))
    model = in_fp8()
    assert codes_left(model).count(("fp8", "hardware")) == 2 and not matmuls_of(model)


def test_few_tokens_stay_in_16_bits(monkeypatch):
    monkeypatch.setattr(fp8_limits, "LIMITS", dataclasses.replace(fp8_limits.NO_LIMITS, rows=1000))
    model = in_fp8()
    assert not matmuls_of(model) and set(codes_of_calls(model, "fp8")) == {"size"}
    assert "1,000 tokens" in str(report(model))


@anywhere
def test_widths_that_16_does_not_divide_stay_in_16_bits():
    model = in_fp8(intermediate_size=100)
    assert matmuls_of(model) == 3 * 4 and ("fp8", "size") in codes_left(model)


@anywhere
def test_a_hooked_layer_is_called():
    model, calls = in_fp8(), []
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    assert matmuls_of(model) == 3 * 6 and calls == [1] and ("fp8", "hook") in codes_left(model)


@anywhere
def test_the_report_says_that_compiled_layers_stay_in_16_bits():
    model = in_fp8()
    model.model.layers[0].compile(backend="eager")
    assert codes_left(model).count(("fp8", "compiled")) == 2 and not matmuls_of(model)


def _load(model):
    model.load_state_dict({name: 3 * value for name, value in model.state_dict().items()})


def _fused_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    model(**a_batch()).loss.backward()
    optimizer.step()


@anywhere
@pytest.mark.parametrize(
    ("lora", "change"),
    [(True, _load), (True, lambda model: model.merge_adapter()), (False, _fused_adamw)],
    ids=["load_state_dict", "a merge", "fused AdamW"],
)
def test_nothing_is_remembered_of_a_weight(lora, change):
    model = in_fp8(lora=lora)
    before = step(model)["loss"]
    change(model)
    with launches() as launched:
        found, expected = (each(**a_batch()).loss for each in (model, copy.deepcopy(model)))
    assert launched["fp8_matmul"] == 2 * 7 and found == expected != before


@anywhere
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    model = in_fp8()
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_bit_identical(step(model), expected)


@anywhere
def test_the_trainer_flag_trains_and_saves_a_plain_checkpoint(tmp_path):
    model = LLAMA.build(**LLAMA.shallow | WIDTHS)
    settings = {"use_kernelgraft": True, "kernelgraft_config": {"fp8": True}, "max_steps": 6, "bf16": True}
    trainer = make_trainer(model, arguments(tmp_path, **settings))
    with launches() as launched:
        trainer.train()
    losses = logged_losses(trainer)
    assert launched["fp8_matmul"] >= 6 * 3 * 7 and losses[-1] < losses[0]
    model.save_pretrained(tmp_path)
    assert_bit_identical(LLAMA.auto.from_pretrained(tmp_path).to(DEVICE).state_dict(), model.state_dict())


@anywhere
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_verify_judges_the_ops_in_fp8_and_the_whole_model_without(lora):
    model = in_fp8(lora=lora)
    verdict = verify(model, a_batch())
    assert verdict and "checked without fp8" in repr(verdict) and matmuls_of(model)
    with mock.patch.object(fp8, "matmul", lambda y, *a, **k: (casts.matmul(y, *a, **k), y.mul_(1.25))):
        verdict = verify(model, a_batch())
    assert (verdict.ok, verdict.module.rpartition(".")[2]) == (False, "self_attn")
