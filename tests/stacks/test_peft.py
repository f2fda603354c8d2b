"""PEFT's adapters, added before and after patching."""

import contextlib

import peft
import pytest
import torch
from support import launches
from support.guards import codes_left, left_besides_linear_layers
from support.models import LEADS, LINEAR_LAYERS, LLAMA, slow_unless, with_lora
from support.runs import LOSS_KERNELS, assert_same_runs, has_experts, llama_first, slow_leads
from support.steps import a_batch, step

from kernelgraft import apply_kernels, report

SAVED = ["input_layernorm", "model.norm", "lm_head"]


def with_prompt(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def with_saved_modules(model):
    """The copies differ from their originals, or calling the wrong one would not show."""
    model = with_lora(model, modules_to_save=SAVED)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data *= 1.5
    return model


def with_lora_on_experts(model):
    return with_lora(
        model, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )


ADAPTERS = {
    "lora": with_lora,
    "dora": lambda model: with_lora(model, target_modules=LINEAR_LAYERS, use_dora=True),
    "dropout": lambda model: with_lora(model, target_modules=LINEAR_LAYERS, lora_dropout=0.3),
    "modules_to_save": with_saved_modules,
    "experts": with_lora_on_experts,
    "prompt": with_prompt,
}
either_order = pytest.mark.parametrize("patched_first", [True, False], ids=["patched-first", "wrapped-first"])


def adapted(version, row, adapt, patched_first, strict=True, **switches):
    model = version.build(row)
    if patched_first:
        return adapt(version.patch(model, strict, **switches))
    return version.patch(adapt(model), strict, **switches)


@either_order
@pytest.mark.parametrize(
    ("row", "adapter"),
    [
        slow_unless(row is LLAMA and adapter != "dora", row, adapter)
        for row in LEADS
        for adapter in ADAPTERS
        if adapter != "experts" or has_experts(row)
    ],
    ids=str,
)
def test_an_adapter_trains_as_it_does_unpatched(row, adapter, patched_first):
    def run(version):
        # A packed batch would draw other masks.
        model = adapted(version, row, ADAPTERS[adapter], patched_first, unpad=adapter != "dropout")
        results = step(model)
        assert len(results) > 1
        if version.patched:
            assert not left_besides_linear_layers(model)
            assert bool(report(model).left) == (adapter == "dora")
        return results

    # Nothing before the experts is trained, so the first layer's other kernels may have no backward pass.
    assert_same_runs(row, run, backward=adapter != "experts")


@either_order
@llama_first
def test_lora_on_the_head_trains_and_the_loss_falls_back(row, patched_first):
    def adapt(model):
        return with_lora(model, r=2, target_modules=f"lm_head|{LINEAR_LAYERS}")

    def run(version):
        with pytest.warns(match="kernelgraft") if version.patched else contextlib.nullcontext():
            model = adapted(version, row, adapt, patched_first, strict=False)
            results = step(model)
        assert [value.any() for name, value in results.items() if "lm_head.lora" in name] == [True, True]
        assert not version.patched or codes_left(model) == [("fused_loss", "head")]
        return results

    assert_same_runs(row, run, without=LOSS_KERNELS)


@either_order
@llama_first
def test_saved_norms_keep_their_kernel(row, patched_first):
    model = row.build()
    if patched_first:
        apply_kernels(model, strict=True)
    model = with_saved_modules(model)
    if not patched_first:
        apply_kernels(model, strict=True)
    with launches() as launched:
        model(**a_batch())
    assert launched["norm_forward"] == row.forward["norm_forward"]


@llama_first
def test_disable_adapter(row):
    def run(version):
        model = adapted(version, row, with_saved_modules, patched_first=True)
        with model.disable_adapter():
            without = model(**a_batch())
        enabled = model(**a_batch())
        assert not torch.allclose(without.loss, enabled.loss)
        # Read late, so that the logits must remember which head made them.
        outputs = {"disabled": without, "enabled": enabled}
        return {
            f"{state} {name}": output[name].detach()
            for state, output in outputs.items()
            for name in ("loss", "logits")
        }

    assert_same_runs(row, run, backward=False)


@either_order
@slow_leads
def test_merge_and_unload(row, patched_first):
    def run(version):
        model = adapted(version, row, with_saved_modules, patched_first)
        return step(model.merge_and_unload().requires_grad_())

    assert_same_runs(row, run)


@either_order
@pytest.mark.parametrize("row", [slow_unless(False, row) for row in LEADS if has_experts(row)], ids=repr)
def test_merging_lora_on_experts_keeps_their_kernels(row, patched_first):
    def run(version):
        model = adapted(version, row, with_lora_on_experts, patched_first)
        step(model)
        return step(model.merge_and_unload().requires_grad_())

    assert_same_runs(row, run)
