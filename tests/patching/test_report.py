"""Before the first step, the report names what will run, and gives reasons that a user can act on."""

import types
from unittest import mock

import pytest
import torch
from support import DEVICE, besides_attention, launches
from support.guards import codes_left, layer_of, warns_when_patching
from support.models import DEEPSEEK_V4, LLAMA, QWEN3_NEXT, Model, with_lora
from support.steps import a_batch
from torch import nn

from kernelgraft import apply_kernels, report
from kernelgraft.extend import add_architecture
from kernelgraft.graft.fallbacks import Code
from kernelgraft.patching.table import ARCHITECTURES


@pytest.fixture(autouse=True)
def _added_architectures_are_forgotten():
    with mock.patch.dict(ARCHITECTURES):
        yield


def llama(**changes):
    return LLAMA.build(**LLAMA.shallow, **changes)


def fates(entries):
    return {(entry.switch, entry.module_class) for entry in entries}


def only_reason(model, code):
    with warns_when_patching():
        apply_kernels(model)
    ((found, reason),) = {(entry.code, entry.reason) for entry in report(model).left}
    assert found == code
    return reason


class Quantised(nn.Linear):
    """As bitsandbytes' layers are: a subclass with a forward of its own."""

    def forward(self, x):
        return super().forward(x)


def quantised():
    model = llama()
    for module in layer_of(model).modules():
        if type(module) is nn.Linear:
            module.__class__ = Quantised
    return with_lora(model)


@pytest.mark.parametrize(
    ("build", "cause"), [(lambda: with_lora(llama(), use_dora=True), "Dora"), (quantised, "Quantised")]
)
def test_layers_that_will_be_called_are_not_named_as_fused(build, cause):
    model = build()
    apply_kernels(model, strict=True)
    before = report(model)
    unfused = {("attention", "LlamaAttention"), ("lora", "LlamaAttention"), ("lora", "LlamaMLP")}
    assert fates(before.left) == unfused | {("activation", "LlamaMLP")}
    assert fates(before.swapped).isdisjoint(unfused) and ("activation", "LlamaMLP") in fates(before.swapped)
    assert all(cause in entry.reason for entry in before.left)

    with launches() as launched, torch.autocast(DEVICE, torch.bfloat16):
        model(**a_batch(1))
    assert set(besides_attention(launched)) == set(LLAMA.forward)
    after = report(model)
    counted = {
        (e.switch, e.module_class): e.fallbacks.total() for e in after.swapped + after.left if e.fallbacks
    }
    assert counted == dict.fromkeys(fates(before.left), 1)


def test_a_module_with_one_hooked_adapter_is_listed_on_both_sides():
    model = with_lora(llama())
    layer_of(model).self_attn.o_proj.register_forward_hook(lambda *_: None)
    apply_kernels(model, strict=True)
    assert fates(report(model).left) == {("lora", "LlamaAttention")}
    assert fates(report(model).swapped) >= {("lora", "LlamaAttention"), ("attention", "LlamaAttention")}


def test_a_float64_model_runs_no_kernel():
    model = llama(dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        assert "no kernel is in use" in str(apply_kernels(model))
    assert all("float64" in entry.reason for entry in report(model).left)


def test_attention_dropout_is_known_before_the_first_step():
    model = DEEPSEEK_V4.build(**DEEPSEEK_V4.shallow, attention_dropout=0.1)
    apply_kernels(model, strict=True)
    assert codes_left(model) == [("attention", "dropout")]
    assert not report(model.eval()).left


LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16}


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_config_may_choose_between_two_rope_helpers(interleaved):
    add_architecture("deepseek_v3", attention="DeepseekV3Attention")
    config = LATENT | {"rope_interleave": interleaved, "num_hidden_layers": 1}
    model = Model("deepseek_v3", "added", {}, (), config).build()
    apply_kernels(model, strict=True)
    with launches() as launched:
        model(**a_batch(1))
    assert "rope" in launched and "rope" in {e.switch for e in report(model).swapped}
    reasons = {entry.switch: entry.reason for entry in report(model).left}
    assert ("attention", "module") in codes_left(model) and "q_proj" in reasons["attention"]


def test_a_norm_whose_epsilon_has_another_name():
    class LlamaRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.epsilon = nn.Parameter(torch.ones(48)), 1e-6

        def forward(self, x):
            return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.epsilon)

    model = llama()
    model.model.norm = LlamaRMSNorm()
    reason = only_reason(model, "formula")
    assert "eps" in reason and "turn this switch off" in reason and "AttributeError" not in reason


def test_a_decoder_that_its_forward_does_not_find():
    model = llama()
    model.backbone = model._modules.pop("model")
    assert "differ in having model" in only_reason(model, "formula")


def test_experts_of_another_class():
    model = QWEN3_NEXT.build()
    for layer in model.model.layers:
        layer.mlp.experts = type("FP8Experts", (nn.Module,), {})()
    assert "FP8Experts" in only_reason(model, "module")


def forward_from(package, model):
    namespace = {"__name__": package}
    exec("def forward(self, *args, **kwargs): ...", namespace)
    model.forward = types.MethodType(namespace["forward"], model)
    return model


def test_a_forward_on_the_instance_is_traced_to_its_package():
    assert "someones.trainer" in only_reason(forward_from("someones.trainer", llama()), "replaced")
    apply_kernels(model := forward_from("trl.trainer.sft_trainer", llama()), strict=True)
    assert codes_left(model) == [("fused_loss", "trl_head")]


def test_a_forward_set_on_the_patched_class():
    apply_kernels(model := llama())
    type(model.model.norm).forward = lambda self, x: x
    assert codes_left(model) == [("norm", "replaced")] and "patched class" in str(report(model))


@pytest.mark.parametrize("in_place", [False, True])
def test_what_is_left_to_the_compiler(in_place):
    apply_kernels(model := with_lora(llama()), strict=True)
    if in_place:
        layer_of(model).compile()
    left = codes_left(model if in_place else torch.compile(model))
    assert set(left) == {("attention", "compiled"), ("lora", "compiled")}


def test_a_layer_in_float64_is_told_to_change_its_dtype():
    model = LLAMA.build(**LLAMA.shallow)
    apply_kernels(model)
    model.model.layers[0].self_attn.q_proj.double()
    assert codes_left(model) == [("attention", "dtype")]


def test_a_fallback_has_a_code_and_a_remedy():
    model = LLAMA.build()
    apply_kernels(model)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="cannot use its kernel"):
        model(**a_batch())
    (entry,) = (entry for entry in report(model).left if entry.switch == "fused_loss")
    assert (entry.code, entry.fallback_codes, entry.remedy) == ("hook", {"hook": 1}, "remove the hook")
    assert all(code.remedy and Code(code.name.lower()) is code for code in Code)
