"""The fused loss follows what other architectures do around their heads, or says why it cannot."""

import copy
import inspect
import warnings
from unittest import mock

import pytest
import torch
import transformers
from support import DEVICE, launches
from support.models import LLAMA, TINY, VOCABULARY, slow_unless
from support.runs import logprobs_from_logits
from support.steps import a_batch, assert_same_step, unpatched_copy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kernelgraft import apply_kernels, report, token_logprobs
from kernelgraft.patching.table import SWITCHES
from kernelgraft.swaps.loss.fused import has_language_head
from kernelgraft.swaps.loss.lazy_logits import Logits

TEXT = TINY | {"num_hidden_layers": 1}
CLASSIC = {name: value for name, value in TEXT.items() if name not in ("head_dim", "num_key_value_heads")}
ENCODER = CLASSIC | {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
CAPPED = TEXT | {"final_logit_softcapping": 1.5}
SMALL_BART = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}

# The caps are low enough to bend these small logits.
SETTINGS = {
    "granite": TEXT | {"logits_scaling": 4.0},
    "cohere": TEXT | {"logit_scale": 3.0},
    "gemma2": CAPPED,
    "gpt2": CLASSIC | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "gpt_neox_japanese": CLASSIC | {"attention_dropout": 0.0},
    "opt": CLASSIC | {"ffn_dim": 32, "word_embed_proj_dim": 48, "dropout": 0.0},
    "bert": ENCODER,
    "electra": ENCODER,
    "bamba": TEXT | {"attn_layer_indices": [0], "mamba_n_heads": 4},
    "bart": SMALL_BART | {"vocab_size": VOCABULARY},
    "llava": {"text_config": TEXT | {"model_type": "gemma"}, "vision_config": VISION, "image_token_id": 0},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llama4": {
        "text_config": TEXT | {"moe_layers": [], "intermediate_size_mlp": 32},
        "vision_config": VISION | dict.fromkeys(("projector_input_dim", "projector_output_dim"), 16),
    },
    "t5gemma2": {
        "encoder": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
        "decoder": CAPPED,
    },
}


def build(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    settings = copy.deepcopy(SETTINGS[model_type] | changes)
    is_text = "vocab_size" in settings
    torch.manual_seed(0)
    auto = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
    model = auto.from_config(AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def with_fused_loss(model):
    apply_kernels(model, **{name: False for name in SWITCHES if name != "fused_loss"})
    return model


def reason_of(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        left = report(with_fused_loss(model)).left
    return "".join(entry.reason for entry in left if entry.switch == "fused_loss")


def assert_fused(model, batch=None, **how):
    with launches() as launched, warnings.catch_warnings():
        warnings.filterwarnings("error", "kernelgraft")
        assert_same_step(model, batch, **how)
    assert launched["cross_entropy"] == 1


QUICK = ("granite", "gemma2", "gpt2", "bert", "llava", "llama4")
FUSED = (*QUICK, "cohere", "gpt_neox_japanese", "opt", "electra", "gemma3", "t5gemma2")


@pytest.mark.parametrize("model_type", [slow_unless(name in QUICK, name) for name in FUSED])
def test_the_loss_is_fused_and_no_logits_are_made(model_type):
    model = build(model_type)
    if "CrossEntropyLoss()" in inspect.getsource(type(model).forward):
        pytest.skip(f"in Transformers {transformers.__version__}, {model_type} has a loss of its own")
    model = with_fused_loss(model)
    with mock.patch.object(Logits, "compute", side_effect=AssertionError):
        assert_fused(model)


def test_a_wrapper_with_an_image():
    batch = a_batch(2) | {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    batch["input_ids"][:, 1:5], batch["labels"][:, :5] = 0, -100
    model = with_fused_loss(build("llava"))
    # The tower's float32 pixels would meet float64 weights in the reference.
    with launches() as launched:
        loss = model(**batch).loss
    assert launched["cross_entropy"] == 1
    torch.testing.assert_close(loss, unpatched_copy(model)(**batch).loss)


def full_rows():
    return {name: value[:, :12] for name, value in a_batch().items()}


class Reshaped(transformers.LlamaForCausalLM):
    """Its `reshape` stands for whatever an architecture does between its head and its loss."""

    def forward(self, input_ids=None, labels=None, **kwargs):
        logits = self.reshape(self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def reshaped(reshape):
    model = Reshaped(LLAMA.make_config(num_hidden_layers=1))
    model.lm_head, model.reshape = torch.nn.Linear(TINY["hidden_size"], VOCABULARY + 9), reshape
    model.config.__class__ = type("Config", (transformers.PreTrainedConfig,), {"model_type": "reshaped"})
    model.config.model_type = "reshaped"
    return model.to(DEVICE).train()


def everything(z):
    return (2.0 * torch.nn.functional.tanh((z * 3).float().div(1.5)) / 0.5)[..., :VOCABULARY]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_scales_a_cast_a_cap_and_a_cut_in_one_forward(autocast):
    assert_fused(with_fused_loss(reshaped(everything)), autocast=autocast)


@pytest.mark.parametrize("reshape", [everything, lambda z: z / 4], ids=["capped", "scaled"])
def test_reshaped_logits_are_right_and_differentiable(reshape):
    model = with_fused_loss(reshaped(reshape))
    assert_fused(model, objective=lambda output: output.loss + output.logits.sin().mean())


def test_what_a_user_makes_of_the_logits_outlives_the_backward_pass():
    model = with_fused_loss(build("gemma2"))
    output = model(**a_batch())
    halved = output.logits / 2
    output.loss.backward()
    torch.testing.assert_close(halved, unpatched_copy(model)(**a_batch()).logits / 2)


def test_a_scale_that_changes_after_patching_is_followed():
    model = with_fused_loss(build("granite"))
    model.config.logits_scaling = 0.5
    assert_fused(model)


def test_token_logprobs_are_those_of_the_reshaped_logits():
    model = with_fused_loss(reshaped(everything))
    with launches() as launched:
        found = token_logprobs(model, a_batch())
    assert launched["cross_entropy"] == 1
    torch.testing.assert_close(found, logprobs_from_logits(unpatched_copy(model), a_batch()))


def test_the_temperature_comes_after_the_cap():
    model = with_fused_loss(reshaped(everything))
    cooled = unpatched_copy(model)
    cooled.reshape = lambda z: everything(z) / 0.6
    found = token_logprobs(model, a_batch(), temperature=0.6)
    torch.testing.assert_close(found, logprobs_from_logits(cooled, a_batch()))


def test_a_head_that_is_sharded_follows_too():
    model = with_fused_loss(reshaped(everything))

    def gather(*_):
        pass

    gather.__module__ = "torch.distributed.fsdp._fully_shard"
    model.lm_head.register_forward_pre_hook(gather)
    assert_fused(model)
    with pytest.raises(RuntimeError, match=r"the head is sharded.*fused_loss=False"):
        model(**a_batch()).logits / 2


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "bert", "llama4", None])
def test_a_form_is_compiled(model_type):
    """Dynamo ends its graph at `F.tanh`, and follows `torch.tanh`."""
    model = with_fused_loss(build(model_type) if model_type else reshaped(everything))
    # Without it Transformers logs a warning, and that is a break.
    model.loss_type = "ForCausalLM"
    batch = a_batch() | {"use_cache": False}
    torch.compiler.reset()
    with launches() as launched:
        loss = torch.compile(model, backend="aot_eager", fullgraph=model_type is not None)(**batch).loss
    torch.compiler.reset()
    assert launched["cross_entropy"] == 1
    torch.testing.assert_close(loss, unpatched_copy(model)(**batch).loss)


UNFOLLOWED = {
    "add": lambda z: z + z.new_ones(z.shape[-1]).cumsum(0),
    "tanh": lambda z: z.tanh().tanh(),
    "mul": lambda z: z * -1,
    "add_": lambda z: z.add_(2),
    "__getitem__": lambda z: z[..., 1:],
}


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_any_other_change_is_refused(name):
    assert "changes the logits before the loss" in reason_of(reshaped(UNFOLLOWED[name]))


def test_a_change_that_begins_after_patching_runs_as_upstreams():
    model = with_fused_loss(reshaped(everything))
    model.reshape = lambda z: (z / 2).tanh().tanh()
    with pytest.warns(UserWarning, match=r"before the loss \(tanh\)"), launches() as launched:
        assert_same_step(model)
    assert "cross_entropy" not in launched


def test_a_z_loss_in_the_models_forward_is_fused_too():
    # Older releases cannot make a cache for it, since it has no Mamba layer.
    model = with_fused_loss(build("bamba", use_cache=False, z_loss_coefficient=0.1))
    with launches() as launched:
        assert_same_step(model, full_rows())
    assert launched["cross_entropy"] >= 2


def test_a_cross_entropy_of_the_models_own_is_refused():
    assert "a cross-entropy of its own" in reason_of(build("bart"))


def test_a_hook_on_what_holds_the_head_fires():
    model, seen = with_fused_loss(build("bert")), []
    model.cls.predictions.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="inside cls.predictions"):
        model(**a_batch())
    assert seen


def test_what_has_a_language_head():
    def proposed(model):
        return [path for path, module in model.named_modules() if has_language_head(module)]

    assert proposed(build("gpt2")) == proposed(build("llava")) == [""]
    assert proposed(LLAMA.build(transformers.AutoModelForSequenceClassification)) == []
    assert proposed(transformers.BertForMaskedLM(AutoConfig.for_model("bert", **CLASSIC))) == []
    with torch.device("meta"):
        # It hands its labels to its text model.
        assert proposed(transformers.Kosmos2ForConditionalGeneration(transformers.Kosmos2Config())) == [
            "text_model"
        ]
