"""Architectures added from outside the package."""

from unittest import mock

import add_architecture as example
import pytest
import torch
from support import launches
from support.models import LLAMA, Model, slow_unless, with_lora
from support.steps import a_batch, assert_same_step
from transformers.models.olmo2 import modeling_olmo2

from kernelgraft import apply_kernels, apply_kernels_to_llama, report
from kernelgraft.extend import add_architecture
from kernelgraft.patching.table import ARCHITECTURES


@pytest.fixture(autouse=True)
def _forgotten_afterwards():
    with mock.patch.dict(ARCHITECTURES):
        yield


def added(model_type, prefix, config=(), dtype=torch.float32, **kinds):
    usual = {"rms_norm": "RMSNorm", "swiglu_mlp": "MLP", "attention": "Attention", "causal_lm": "ForCausalLM"}
    names = {kind: prefix + name for kind, name in usual.items()} | kinds
    add_architecture(model_type, **{kind: name for kind, name in names.items() if name})
    return Model(model_type, "added", {}, (), dict(config)).build(dtype=dtype, num_hidden_layers=1)


def test_the_example(capsys):
    with launches() as launched:
        example.main()
    LLAMA.assert_kernels_ran(launched)
    printed = capsys.readouterr().out
    assert "UnitScale x1 -> rms_norm" in printed and "\nmatch: " in printed


@pytest.mark.parametrize(
    ("model_type", "prefix", "options", "kernels"),
    [
        # Its RoPE keeps bf16 beside float32 tables.
        ("olmo2", "Olmo2", {"dtype": torch.bfloat16}, {"rope", "swiglu_backward", "cross_entropy"}),
        slow_unless(False, "gemma3_text", "Gemma3", {"swiglu_mlp": None}, {"norm_backward", "rope"}),
        slow_unless(
            False, "stablelm", "StableLm", {"rms_norm": None, "config": {"hidden_size": 64}}, {"rope"}
        ),
        slow_unless(
            False, "arcee", "Arcee", {"swiglu_mlp": None, "relu_squared": "ReLUSquaredActivation"},
            {"relu_squared_backward"},
        ),
        slow_unless(
            False, "mixtral", "Mixtral", {"swiglu_mlp": None, "experts": ["MixtralExperts"]},
            {"experts_collect"},
        ),
    ],
)  # fmt: skip
def test_each_kind_and_form_matches_float64(model_type, prefix, options, kernels):
    model = added(model_type, prefix, **options)
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model)
    assert kernels <= set(launched)


@pytest.mark.slow
def test_adapters_are_fused():
    model = with_lora(added("olmo2", "Olmo2"))
    apply_kernels(model, fused_loss=False)
    with launches() as launched:
        assert_same_step(model)
    assert "lora" in {entry.switch for entry in report(model).swapped if not entry.fallbacks}
    assert launched["swiglu_backward"]


@pytest.mark.parametrize(
    ("model_type", "prefix", "config", "switch"),
    [
        ("gemma", "Gemma", {"hidden_act": "mish"}, "activation"),
        ("nanochat", "NanoChat", {}, "rope"),
        ("granite", "Granite", {"logits_scaling": -4.0}, "fused_loss"),
    ],
)
def test_a_class_with_another_formula_is_left_alone(model_type, prefix, config, switch):
    model = added(model_type, prefix, config, **{"swiglu_mlp": None} if model_type == "nanochat" else {})
    with pytest.warns(UserWarning, match="kernelgraft left kernels out"):
        apply_kernels(model)
    assert [entry.switch for entry in report(model).left] == [switch]


def test_a_rope_that_differs_only_for_shorter_tables_is_left_alone(monkeypatch):
    whole = modeling_olmo2.apply_rotary_pos_emb

    def negating_the_rest(q, k, cos, sin, unsqueeze_dim=1):
        size = cos.shape[-1]
        rotated = whole(q[..., :size], k[..., :size], cos, sin, unsqueeze_dim)
        return [torch.cat((y, -x[..., size:]), -1).to(x.dtype) for x, y in zip((q, k), rotated, strict=True)]

    model = added("olmo2", "Olmo2")
    monkeypatch.setattr(modeling_olmo2, "apply_rotary_pos_emb", negating_the_rest)
    with pytest.raises(RuntimeError, match="Olmo2Attention x1 left alone"):
        apply_kernels(model, strict=True)


def test_a_misspelt_class_is_reported_and_a_family_call_refuses():
    model = added("olmo2", "Olmo2", rms_norm="OlmoNorm")
    with pytest.raises(RuntimeError, match="OlmoNorm left alone: the model has no module of this class"):
        apply_kernels(model, strict=True)
    with pytest.raises(ValueError, match="call apply_kernels"):
        apply_kernels_to_llama(model)


def test_what_is_not_named_is_found_but_for_the_loss():
    model = added("olmo2", "Olmo2", swiglu_mlp=None, causal_lm=None)
    apply_kernels(model, strict=True)
    assert {entry.switch for entry in report(model).swapped} == {"norm", "activation", "rope", "attention"}
    output = model(**a_batch())
    output.loss.backward()
    assert output.logits.isfinite().all()


def test_a_built_in_table_stays():
    before = ARCHITECTURES["llama"]
    with pytest.warns(UserWarning, match="supports 'llama' already"):
        add_architecture("llama", rms_norm="LlamaRMSNorm")
    assert ARCHITECTURES["llama"] is before


@pytest.mark.parametrize(
    ("model_type", "kinds", "message"),
    [
        (None, {"rms_norm": "Norm"}, "expected a config's model_type"),
        ("new", {}, "at least one of rms_norm"),
        ("new", {"norm": "Norm"}, "unknown kind 'norm'; the kinds are rms_norm"),
        ("new", {"rms_norm": torch.nn.ReLU()}, "takes module classes or their names"),
        ("new", {"rms_norm": []}, "takes module classes or their names"),
    ],
)
def test_the_error_names_the_cause(model_type, kinds, message):
    with pytest.raises(TypeError, match=message):
        add_architecture(model_type, **kinds)
    assert model_type not in ARCHITECTURES
