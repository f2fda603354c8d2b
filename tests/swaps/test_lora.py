"""The `lora` switch, and the grouped projections that it feeds."""

import copy

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from support import DEVICE, launches
from support.guards import codes_of_calls
from support.models import LEADS, LLAMA, NEMOTRON, with_lora
from support.runs import assert_same_runs
from support.steps import a_batch, assert_bit_identical, assert_same_step, step, unpatched_copy

from kernelgraft import apply_kernels, report
from kernelgraft.kernels.runtime import recompute

GROUP, MLP = "LinearGroupFunctionBackward", "MLPFunctionBackward"


def fused_steps(model):
    """How many groups and MLPs the autograd graph of a step holds."""
    loss = model(**a_batch()).loss
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return tuple(sum(node.name() == name for node in seen) for name in (GROUP, MLP))


def adapted_llama(unpad=True, **options):
    model = with_lora(LLAMA.build(**LLAMA.shallow), **options)
    apply_kernels(model, strict=True, unpad=unpad)
    return model


@pytest.mark.parametrize("row", LEADS, ids=repr)
def test_adapters_added_after_the_patch_are_fused(row):
    model = row.build(**row.shallow)
    assert "lora" not in str(apply_kernels(model, strict=True))
    model = with_lora(model)
    assert fused_steps(model)[0] > 1
    assert "fused LoRA" in str(report(model))
    assert not codes_of_calls(model, "lora")
    assert_same_step(model)


def test_the_switches():
    model = adapted_llama()
    assert fused_steps(model) == (2, 1)
    apply_kernels(model, attention=False, activation=False)
    assert fused_steps(model) == (7, 0)
    apply_kernels(model, lora=False)
    assert fused_steps(model) == (0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"v_proj": 4},
        },
        {"alpha_pattern": {"k_proj": 3, "down_proj": 5}, "use_rslora": True},
    ],
    ids=["some-layers", "own-scales"],
)
def test_uneven_adapters(options):
    model = adapted_llama(**options)
    assert fused_steps(model)[1] == 1
    assert_same_step(model, autocast=torch.bfloat16)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["kept", "checkpointed", "reentrant"])
def test_dropout_drops_what_peft_drops_and_breaks_up_no_group(reentrant):
    # A packed batch would draw other masks.
    model = adapted_llama(unpad=False, lora_dropout=0.4)
    assert fused_steps(model) == (2, 1)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(step(model), step(unpatched_copy(model)))


@pytest.mark.parametrize("autocast", [torch.bfloat16, None], ids=["autocast", "no-autocast"])
def test_float32_adapters_with_dropout_on_bf16_weights(autocast):
    def run(version):
        model = with_lora(version.build(LLAMA, dtype=torch.bfloat16), lora_dropout=0.4)
        with launches() as launched:
            # A flattened batch would draw other masks.
            results = step(version.patch(model, unpad=False), autocast=autocast)
        assert launched["lora_down"] == (4 if version.patched and autocast else 0)
        assert not version.patched or not codes_of_calls(model, "lora")
        return results

    assert_same_runs(LLAMA, run, torch.bfloat16)


def second_adapter(model):
    model.add_adapter("other", LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def hook_on(path):
    def change(model):
        part = model.base_model.model.model.layers[0].self_attn.get_submodule(path)
        part.register_forward_hook(lambda module, args, output: 2 * output)

    return change


@pytest.mark.parametrize(
    ("options", "change", "code"),
    [
        ({"use_dora": True}, None, "adapter"),
        ({}, second_adapter, "adapter"),
        ({}, hook_on("q_proj"), "hook"),
        ({}, hook_on("q_proj.base_layer"), "hook"),
        ({}, hook_on("o_proj.lora_B.default"), "hook"),
        ({}, hook_on("o_proj.lora_dropout.default"), "hook"),
        ({}, lambda model: model.get_base_model().model.layers[0].mlp.up_proj.lora_A.half(), None),
    ],
    ids=["dora", "two-adapters", "layer-hook", "base-hook", "adapter-hook", "dropout-hook", "other-dtype"],
)
def test_anything_else_goes_through_peft(options, change, code):
    model = adapted_llama(**options)
    if change is not None:
        change(model)
    if code is None:
        with pytest.raises(RuntimeError, match="dtype"):
            step(model)
        assert set(codes_of_calls(model, "lora")) == {"dtype"}
    else:
        assert_same_step(model)
        assert set(codes_of_calls(model, "lora")) == {code}


def test_a_changed_formula_in_peft_is_noticed(monkeypatch):
    forward = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda self, x: forward(self, x) + 0.01)
    model = adapted_llama()
    assert_same_step(model)
    assert set(codes_of_calls(model, "lora")) == {"formula"}


def test_a_replaced_linear_function_is_still_called(monkeypatch):
    model, stock = adapted_llama(), torch.nn.functional.linear
    expected = step(model)["loss"]
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: stock(*args))
    with pytest.warns(UserWarning, match="F.linear"):
        assert fused_steps(model) == (0, 0)
    torch.testing.assert_close(step(model)["loss"], expected)


def test_a_failed_call_leaves_the_children_in_place():
    model = adapted_llama()
    attention = model.base_model.model.model.layers[0].self_attn
    with pytest.raises(ValueError, match=r"expected A of shape \(4, 5\)"):
        attention(torch.zeros(1, 2, 5, device=DEVICE))
    assert type(attention.q_proj) is Linear


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON], ids=repr)
def test_a_large_norm_output_is_made_again_instead_of_saved(row, monkeypatch):
    model = row.build()
    apply_kernels(model, strict=True)
    saving = step(copy.deepcopy(model))
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    with launches() as launched:
        assert_bit_identical(step(model), saving)
    # Before the projections, and before a gated MLP.
    assert launched["norm_forward"] == row.forward["norm_forward"] + (4 if row is LLAMA else 2)
