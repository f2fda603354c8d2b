"""Whatever changes after patching or between calls, the patched model does what the unpatched one does."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, besides_attention, launches
from support.guards import assert_alike, codes_left, codes_of_calls, layer_of, warmed, warns_of_a_fallback
from support.models import DEEPSEEK_V4, LEADS, LLAMA, MODELS, NEMOTRON, QWEN3_NEXT, slow_unless
from support.older import HOLDS_HELPERS
from support.runs import gradients_of
from support.steps import a_batch, step
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from kernelgraft import apply_kernels, report, token_logprobs, verify
from kernelgraft.graft.swap import Recognition


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def wrapping(make):
    return lambda function: functools.wraps(function)(make(function))


@pytest.mark.parametrize(
    ("owner", "name", "replace"),
    [
        (llama, "apply_rotary_pos_emb", lambda f: lambda q, k, *_: (q, k)),
        (llama, "rotate_half", doubled),
        (llama, "eager_attention_forward", lambda f: lambda self, q, *a, **k: f(self, 2 * q, *a, **k)),
        (llama.LlamaAttention, "forward", lambda f: lambda *a, **k: (2 * f(*a, **k)[0], None)),
        (llama.LlamaMLP, "forward", wrapping(doubled)),
        (llama.LlamaRMSNorm, "forward", doubled),
        (
            llama.LlamaForCausalLM,
            "forward",
            lambda f: lambda s, **k: f(s, **k | {"labels": k["labels"].flip(0)}),
        ),
        (loss_utils, "fixed_cross_entropy", doubled),
        (F, "cross_entropy", wrapping(doubled)),
        (F, "silu", wrapping(doubled)),
        (F, "linear", doubled),
        (nn.Linear, "forward", wrapping(doubled)),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", "").split(".")[-1],
)
def test_code_that_is_replaced_after_patching_runs_with_a_warning(owner, name, replace):
    model, plain = warmed(eager=True)
    with mock.patch.object(owner, name, replace(getattr(owner, name))):
        assert report(model).left
        with warns_of_a_fallback():
            assert_alike(step(model), step(plain))
    assert not report(model).left
    with launches() as launched:
        model(**a_batch(1))
    assert set(besides_attention(launched)) == set(LLAMA.forward)


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_replaced_activation(on_the_class):
    models = warmed()
    with warns_of_a_fallback():
        results = []
        for model in models:
            activation = layer_of(model).mlp.act_fn
            gelu = staticmethod(F.gelu) if on_the_class else F.gelu
            with mock.patch.object(type(activation) if on_the_class else activation, "forward", gelu):
                results.append(step(model))
    assert_alike(*results)


def test_a_replaced_method_and_a_replaced_experts_function(monkeypatch):
    model, plain = warmed(QWEN3_NEXT)
    monkeypatch.setattr(qwen.Qwen3NextRMSNorm, "_norm", doubled(qwen.Qwen3NextRMSNorm._norm))
    chosen = model.config._experts_implementation
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, chosen, doubled(ALL_EXPERTS_FUNCTIONS[chosen]))
    with warns_of_a_fallback() as caught:
        assert_alike(step(model), step(plain))
    assert all(any(name in str(warning.message) for warning in caught) for name in ("_norm", chosen))


def test_patching_again_takes_up_a_replacement(monkeypatch):
    model, plain = warmed(eager=True)
    eager = llama.eager_attention_forward
    monkeypatch.setattr(llama, "eager_attention_forward", lambda s, q, *a, **k: eager(s, 2 * q, *a, **k))
    with warns_of_a_fallback():
        model(**a_batch(1))
    assert verify(model, a_batch(1))
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_alike(step(model), step(plain))
    LLAMA.assert_kernels_ran(launched)


def test_a_replacement_is_seen_under_the_compiler(monkeypatch):
    torch.compiler.reset()
    model, plain = warmed()
    model.compile(backend="eager", fullgraph=True)
    batch = {name: a_batch(1)[name] for name in ("input_ids", "labels")}
    step(model, batch)
    monkeypatch.setattr(llama, "rotate_half", doubled(llama.rotate_half))
    assert_alike(step(model, batch), step(plain, batch))


@pytest.mark.skipif(HOLDS_HELPERS, reason="in this Transformers, the helpers are passed no keywords")
@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize("helper", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"])
def test_a_keyword_that_a_wrapped_helper_reads_is_not_swallowed(helper, wrapped_first, monkeypatch):
    original = getattr(qwen, helper)

    @functools.wraps(original, updated=())
    def reads_the_tree(x, *args, tree_scale=1.0, **kwargs):
        return original(x * tree_scale + 0.1 * (tree_scale - 1), *args, **kwargs)

    models = None if wrapped_first else warmed(QWEN3_NEXT)
    monkeypatch.setattr(qwen, helper, reads_the_tree)
    model, plain = models or warmed(QWEN3_NEXT)
    batch = a_batch(1) | {"tree_scale": 3.0}
    with warns_of_a_fallback():
        assert_alike(step(model, batch), step(plain, batch))


def test_a_keyword_that_no_helper_reads_changes_nothing():
    model, _ = warmed(QWEN3_NEXT)
    with launches() as launched:
        model(**a_batch(1), novel=7)
    assert launched["recurrence_scan_forward"] == 1


class DropConnect(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return F.dropout(weight, 0.2, self.training)


@pytest.mark.parametrize("path", ["lm_head", "model.norm", "model.layers.0.mlp.up_proj"])
def test_a_computed_weight_is_computed_once(path, recwarn):
    results, models = [], warmed()
    for model in models:
        parametrize.register_parametrization(model.get_submodule(path), "weight", dropped := DropConnect())
        dropped.calls = 0
        results.append(step(model))
        assert dropped.calls == 1
    assert_alike(*results)
    assert any("kernelgraft" in str(warning.message) for warning in recwarn) == (path == "lm_head")
    assert codes_of_calls(models[0], "fused_loss") == ({"weight_format": 1} if path == "lm_head" else {})


def test_token_logprobs_of_a_parametrised_head():
    results = []
    for model in warmed():
        torch.manual_seed(1)
        parametrizations.spectral_norm(model.lm_head)
        with pytest.warns(UserWarning, match="kernelgraft"):
            results.append({"logprobs": token_logprobs(model, a_batch(2))})
    assert_alike(*results)


def set_scale(model):
    layer_of(model).mlp.up_proj.scaling["default"] = 9.0


def other_adapter(model):
    config = copy.deepcopy(model.peft_config["default"])
    torch.manual_seed(4)
    model.add_adapter("other", config)
    model.set_adapter("other")


def new_layer(model):
    torch.manual_seed(4)
    layer_of(model).self_attn.k_proj = nn.Linear(48, 32, device=DEVICE)


def loaded_anew(model):
    model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=True)


def unfreeze(model):
    model.requires_grad_(True)


CHANGES = {
    "scale": set_scale,
    "set_adapter": other_adapter,
    "disable": lambda model: (model.base_model.disable_adapter_layers(), unfreeze(model)),
    "merge": lambda model: (model.merge_adapter(), unfreeze(model)),
    "merge_and_unload": lambda model: (model.merge_and_unload(), unfreeze(model)),
    "dropout-off": lambda model: layer_of(model).self_attn.v_proj.lora_dropout.eval(),
    "dropout-rate": lambda model: setattr(layer_of(model).mlp.up_proj.lora_dropout["default"], "p", 0.6),
    "new-layer": new_layer,
    "assign": loaded_anew,
    "unfreeze": unfreeze,
    "hook": lambda model: (
        layer_of(model)
        .mlp.up_proj.lora_A["default"]
        .register_forward_hook(lambda module, args, output: 3 * output)
    ),
    "epsilon": lambda model: setattr(layer_of(model).input_layernorm, "variance_epsilon", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps(change):
    # A packed batch would draw other masks.
    models = warmed(lora={"lora_dropout": 0.2}, switches={"unpad": False})
    for model in models:
        CHANGES[change](model)
    assert_alike(*map(step, models))


# These two look at the parts again, when they first act.
LAYER_BY_LAYER = {"unpad": False, "cuda_graphs": False}


def test_parts_are_recognised_once():
    model, _ = warmed(lora={}, switches=LAYER_BY_LAYER)
    with mock.patch.object(Recognition, "__init__", autospec=True, side_effect=Recognition.__init__) as made:
        step(model)
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad]).step()
        assert made.call_count == 0
        set_scale(model)
        step(model)
        assert made.call_count == 1


@pytest.mark.parametrize("row", [slow_unless(row in LEADS, row) for row in MODELS], ids=repr)
def test_the_guard_of_every_part_holds(row):
    model, _ = warmed(row, lora={}, switches=LAYER_BY_LAYER)
    with mock.patch.object(
        Recognition, "__init__", side_effect=AssertionError("a part was recognised again")
    ):
        assert model(**a_batch(1)).loss.isfinite()


@pytest.mark.parametrize(
    ("row", "path"),
    [
        (LLAMA, "model.layers.0.mlp.up_proj.weight"),
        (LLAMA, "model.layers.0.self_attn.q_proj.weight"),
        (NEMOTRON, "model.layers.0.input_layernorm.weight"),
        (DEEPSEEK_V4, "model.layers.0.ffn_hc.fn"),
        (LLAMA, "lm_head.weight"),
    ],
    ids=lambda value: str(value).split(".")[-2:][0],
)
@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
def test_data_that_is_replaced_between_the_passes(row, path, checkpointing):
    results = []
    for model in warmed(row):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        output = model(**a_batch(1))
        loss = output.loss + output.logits.square().mean()
        weight = model.get_parameter(path)
        weight.data = weight.data * 1.5
        loss.backward()
        results.append(gradients_of(model))
    assert_alike(*results)


def test_an_mlp_that_is_kept_outside_autocast_gets_float32():
    model, _ = warmed()
    mlp, seen = layer_of(model).mlp, []
    with torch.autocast(DEVICE, torch.bfloat16):
        assert (
            layer_of(model).post_attention_layernorm(torch.ones(1, 48, device=DEVICE)).dtype == torch.bfloat16
        )
    inner = torch.autocast(DEVICE, enabled=False)(mlp.forward)
    mlp.forward = lambda x: seen.append(x.dtype) or inner(x)
    step(model, autocast=torch.bfloat16)
    assert seen == [torch.float32]


def test_a_model_that_rotates_nothing():
    model, plain = warmed(NEMOTRON, partial_rotary_factor=0.0)
    assert codes_left(model) == [("rope", "module")]
    assert_alike(step(model), step(plain))


def test_one_position_for_all_tokens():
    batch = a_batch(1) | {"position_ids": torch.tensor([[3]], device=DEVICE)}
    with launches() as launched:
        assert_alike(*(step(model, batch) for model in warmed()))
    assert launched["rope"] == 3


def test_a_projection_that_no_loss_uses_gets_no_gradient():
    def objective(output):
        return output.attentions[-1].square().sum()

    batch = a_batch(1) | {"output_attentions": True}
    found, expected = (step(model, batch, objective) for model in warmed(eager=True))
    assert not any("v_proj" in name for name in found)
    assert_alike(found, expected)


def test_an_attention_interface_gets_the_module_itself(monkeypatch):
    def attend(module, *args, **kwargs):
        seen.append(module)
        module.calls = len(seen)
        return llama.eager_attention_forward(module, *args, **kwargs)

    (model, _), seen = warmed(lora={}), []
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", attend)
    model.config._attn_implementation = "mine"
    model(**a_batch(1))
    attention = layer_of(model).self_attn
    assert seen[0] is attention and attention.calls == 1


def test_a_copy_during_a_forward_pass_holds_nothing_of_that_pass():
    (model, _), copies = warmed(lora={}), []
    attention = layer_of(model).self_attn
    with attention.o_proj.register_forward_hook(lambda *_: copies.append(copy.deepcopy(model))):
        expected = step(model)
    layer_of(copies[0]).self_attn.o_proj._forward_hooks.clear()
    assert_alike(step(copies[0]), expected)


def test_a_model_that_has_run_pickles_plain_and_is_undone_whole():
    model = LLAMA.build(num_hidden_layers=1)
    before = [set(vars(module)) for module in model.modules()]
    patch = apply_kernels(model)
    step(model)
    with pytest.warns(UserWarning, match="Patch it again"):
        assert b"kernelgraft" not in pickle.dumps(model)
    patch.undo()
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize("lora", [None, {}, {"use_dora": True}], ids=["bare", "lora", "dora"])
def test_deleting_a_model_frees_its_weights_at_once(lora):
    gc.collect()
    gc.disable()
    try:
        model = warmed(lora=lora)[0]
        gc.collect()
        weights = [weakref.ref(parameter) for parameter in layer_of(model).parameters()]
        del model
        assert not [weight for weight in weights if weight() is not None]
    finally:
        gc.enable()
