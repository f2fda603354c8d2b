"""Types without a table: their parts are proposed and probed, and their decoders prove themselves."""

import contextlib
import warnings

import huggingface_hub
import pytest
import torch
import transformers
from support import DEVICE, launches
from support.graphs import dropped, report_on
from support.guards import codes_left, warns_of_a_fallback, warns_when_patching
from support.models import BERT, DEEPSEEK_V3, GEMMA3, GPT_OSS, MODERNBERT, PHI3, Model, with_lora
from support.steps import assert_same_step, collate, records
from transformers.models.phi3 import modeling_phi3

import kernelgraft
from kernelgraft import apply_kernels, report
from kernelgraft.graft.classes import swaps_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CLASSIC = {"head_dim": 12, "num_key_value_heads": 4}
GATED = {"rms_norm", "swiglu", "rope", "linear_cross_entropy"}

# By form: a type that has it, the settings that it needs, and what must be swapped in.
FORMS = {
    "exact GeGLU": ("gemma", {"hidden_act": "gelu"}, GATED - {"swiglu"} | {"geglu"}),
    "tanh GeGLU and a soft cap": ("gemma2", {"final_logit_softcapping": 1.5}, GATED - {"swiglu"} | {"geglu"}),
    "gate and up in one layer, interleaved RoPE": ("glm4", {}, GATED),
    "LayerNorm without a bias, a logit scale": ("cohere", {}, GATED - {"rms_norm"} | {"layer_norm"}),
    "RoPE for one tensor": (
        "gemma4_text",
        {"layer_types": ["full_attention"], "global_head_dim": 16, "hidden_size_per_layer_input": 0},
        GATED - {"swiglu"} | {"geglu"},
    ),
    "latent attention": ("deepseek_v3", DEEPSEEK_V3.config, GATED),
    "complex RoPE tables": ("llama4_text", {"moe_layers": [], "intermediate_size_mlp": 32}, GATED),
    "an MLP under other names": ("lfm2", {"block_multiple_of": 16}, GATED),
    "exact GELU, LayerNorm, another body": (
        "gpt_neox", CLASSIC | {"rotary_pct": 0.5}, {"layer_norm", "gelu", "rope", "linear_cross_entropy"},
    ),
    "tanh GELU between Conv1D layers": (
        "gpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        {"layer_norm", "gelu_tanh", "linear_cross_entropy"},
    ),
    "experts alone": ("mixtral", {}, GATED - {"swiglu"} | {"grouped experts"}),
}  # fmt: skip


def build(model_type, layers=1, **settings):
    return Model(model_type, None, {}, (), settings).build(num_hidden_layers=layers)


def running(model):
    return {entry.kernel for entry in report(model).swapped if not entry.fallbacks}


@contextlib.contextmanager
def silence():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kernelgraft")
        yield


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs_on_the_kernels_and_matches_float64(form):
    model_type, settings, kernels = FORMS[form]
    model = build(model_type, **settings)
    apply_kernels(model)
    with launches() as launched:
        assert_same_step(model)
    assert running(model) >= kernels
    assert not [entry for entry in report(model).left if entry.code == "formula"]
    activation = "experts_activation_backward" if form == "experts alone" else "swiglu_backward"
    assert {"norm_backward", activation, "cross_entropy"} <= set(launched)
    assert ("rope" in launched) == ("rope" in kernels)


def test_adapters_on_a_layer_that_makes_gate_and_up_are_fused():
    model = with_lora(PHI3.build(dtype=torch.bfloat16, **PHI3.shallow))
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model, autocast=torch.bfloat16)
    assert launched["lora_down_gradient"]
    assert not [str(entry) for entry in report(model).left]


@pytest.mark.parametrize(
    ("row", "kernel"),
    [
        (Model("gpt2", None, {}, (), FORMS["tanh GELU between Conv1D layers"][1]), "gelu_tanh"),
        (BERT, "gelu"),
        (MODERNBERT, "geglu"),
    ],
    ids=repr,
)
def test_every_adapter_of_a_classic_model_is_fused(row, kernel):
    model = with_lora(row.build(dtype=torch.bfloat16, **row.shallow), task_type=None)
    # On tracked outputs, a head's adapter runs PEFT's own code.
    apply_kernels(model, unpad=False)
    with launches() as launched:
        assert_same_step(model, autocast=torch.bfloat16)
    adapters = sum(hasattr(module, "lora_A") for module in model.modules())
    assert launched["lora_down_gradient"] == adapters >= 4 and kernel in running(model)
    assert not [str(entry) for entry in report(model).left]


def test_a_transposed_layer_that_is_trained_beside_its_adapter():
    model = with_lora(build("gpt2", **FORMS["tanh GELU between Conv1D layers"][1])).requires_grad_()
    apply_kernels(model)
    assert_same_step(model)
    assert "fused LoRA" in running(model)


@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_t5s_layer_norm_is_an_rms_norm_that_returns_its_weights_dtype(given, weight):
    config = transformers.T5Config(d_model=64, d_ff=64, num_layers=1, num_heads=2, vocab_size=64)
    model = transformers.T5ForConditionalGeneration(config).to(DEVICE, weight)
    norm, x = model.encoder.final_layer_norm, (torch.randn(5, 64, device=DEVICE) + 1).to(given)
    torch.nn.init.normal_(norm.weight)
    expected = norm(x)
    apply_kernels(model)
    with launches() as launched:
        torch.testing.assert_close(norm(x), expected)
    assert launched == {"norm_forward": 1} and "rms_norm" in running(model)


@pytest.mark.slow
@pytest.mark.skipif(
    huggingface_hub.constants.HF_HUB_OFFLINE, reason="downloads GPT-2; set KERNELGRAFT_TEST_DOWNLOADS=1"
)
def test_pretrained_gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    batch = tokenizer("The quick brown fox jumps over the lazy dog.", return_tensors="pt")
    apply_kernels(model, strict=True)
    with launches() as launched:
        verdict = kernelgraft.verify(model, {**batch, "labels": batch["input_ids"]})
    assert verdict, verdict
    assert {"norm_backward", "swiglu_backward", "cross_entropy"} <= set(launched)


# What is not recognised


def test_a_part_that_is_not_recognised_is_listed_without_a_warning_or_advice():
    model = build("gemma", hidden_act="mish")
    with silence():
        apply_kernels(model)
        assert_same_step(model)
    (left,) = (entry for entry in report(model).left if entry.switch == "activation")
    assert (
        left.module_class == "GemmaMLP"
        and left.code == "module"
        and "turn this switch off" not in left.reason
    )


def test_strict_requires_nothing_of_a_type_without_a_table():
    model = build("gemma", hidden_act="mish")
    apply_kernels(model, strict=True)
    assert codes_left(model) == [("activation", "module")]
    with warns_of_a_fallback():
        model.model.norm(torch.ones(1, 48, dtype=torch.float64, device=DEVICE))


def test_a_forward_that_hides_a_proposed_kernel_warns():
    model = build("gemma")
    model.model.norm.forward = lambda x: x
    with warns_when_patching():
        apply_kernels(model, strict=True)
    assert codes_left(model) == [("norm", "replaced")]


def test_a_model_with_nothing_to_swap_is_an_error():
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8)
    model = transformers.ResNetModel(config)
    with pytest.raises(ValueError, match="no part of ResNetModel"):
        apply_kernels(model)
    assert not any(map(swaps_of, model.modules()))


# Dropping the padding


def uneven_rows():
    rows = [{name: values[:length] for name, values in records(1)[0].items()} for length in (24, 10, 13)]
    return {name: value.to(DEVICE) for name, value in collate(rows).items()}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", GEMMA3.config | GEMMA3.shallow),
        ("deepseek_v3", DEEPSEEK_V3.config),
        ("olmo2", {}),
        ("gpt_oss", GPT_OSS.config | GPT_OSS.shallow),
        # It names its mask when it calls the attention function.
        ("afmoe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_a_decoder_that_proves_itself_drops_its_padding(model_type, settings):
    model = build(model_type, **settings)
    apply_kernels(model)
    assert "if a probe at the first step agrees" in report_on(model, "unpad")
    assert_same_step(model, uneven_rows())
    assert dropped(model) and "were padding, and dropped" in report_on(model, "unpad")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", GEMMA3.config | GEMMA3.shallow),
        # Without experts, whose choice a rounding can change.
        ("deepseek_v3", DEEPSEEK_V3.config | {"first_k_dense_replace": 2}),
    ],
    ids=["a sliding window", "narrower values"],
)
def test_our_kernel_takes_other_attentions_by_document(model_type, settings):
    model = build(model_type, **settings)
    apply_kernels(model)
    assert_same_step(model, uneven_rows(), autocast=torch.bfloat16)
    assert dropped(model)


def test_layers_that_reuse_keys_and_values_are_probed_as_they_are():
    settings = FORMS["RoPE for one tensor"][1] | {"layer_types": ["sliding_attention", "full_attention"] * 3}
    reasons = []
    for shared in (0, 2):
        model = build("gemma4_text", layers=6, num_kv_shared_layers=shared, **settings)
        apply_kernels(model)
        model(**uneven_rows())
        reasons.append([(entry.code, entry.reason) for entry in report(model).step])
    assert reasons[0] == reasons[1] and "KeyError" not in str(reasons)


def test_the_proof_leaves_the_random_state_alone():
    model = PHI3.build()
    apply_kernels(model)
    before = torch.get_rng_state()
    model(**uneven_rows())
    assert dropped(model) and torch.equal(torch.get_rng_state(), before)


def in_transformers(function):
    """A module of another package would keep the padding for that reason alone."""
    return type(function)(
        function.__code__, vars(modeling_phi3), function.__name__, None, function.__closure__
    )


def test_a_layer_that_mixes_tokens_outside_its_attention_keeps_the_padding(monkeypatch):
    upstream = modeling_phi3.Phi3DecoderLayer.forward

    def forward(self, hidden_states, **kwargs):
        return upstream(self, hidden_states + 0.01 * hidden_states.roll(1, 1), **kwargs)

    monkeypatch.setattr(modeling_phi3.Phi3DecoderLayer, "forward", in_transformers(forward))
    model = PHI3.build()
    apply_kernels(model)
    with silence():
        assert_same_step(model, uneven_rows())
    assert not dropped(model) and "gives other outputs without its padding" in report_on(model, "unpad")


@pytest.mark.parametrize("row", [GEMMA3, GPT_OSS], ids=repr)
def test_the_activation_budget_acts_without_unpad(row):
    model = row.build()
    model.gradient_checkpointing_enable()
    apply_kernels(model, unpad=False, activation_budget=1)
    assert_same_step(model, uneven_rows())
    assert "up to 1 GiB" in report_on(model, "activation_budget")


def test_a_convolution_keeps_the_padding():
    model = build("lfm2", layers=2, layer_types=["conv", "full_attention"], block_multiple_of=16)
    apply_kernels(model)
    assert_same_step(model, uneven_rows())
    assert not dropped(model) and "cannot keep documents apart" in report_on(model, "unpad")


@pytest.mark.parametrize("joins", [False, True])
def test_packed_documents_are_kept_apart_only_if_upstream_does_so(joins, monkeypatch):
    make_mask = modeling_phi3.create_causal_mask
    if joins:
        monkeypatch.setattr(
            modeling_phi3, "create_causal_mask", lambda **given: make_mask(**given | {"position_ids": None})
        )
    model = PHI3.build()
    apply_kernels(model)
    tokens = torch.arange(3, 23, device=DEVICE)[None]
    packed = {"input_ids": tokens, "labels": tokens, "position_ids": (tokens - 3) % 12, "use_cache": False}
    assert_same_step(model, packed)
    assert ("reads across documents" in report_on(model, "unpad")) == joins


def test_verify_allows_for_attention_that_reads_the_rate_of_a_dropout_module():
    model = BERT.build(num_hidden_layers=1, attention_probs_dropout_prob=0.1)
    apply_kernels(model)
    verdict = kernelgraft.verify(model, uneven_rows())
    assert verdict, verdict
    model(**uneven_rows())
    assert dropped(model)


def test_verify_allows_for_dropout_that_is_no_module():
    model = build("biogpt", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.0)
    apply_kernels(model)
    assert kernelgraft.verify(model, uneven_rows())
    model(**uneven_rows())
    assert dropped(model)
