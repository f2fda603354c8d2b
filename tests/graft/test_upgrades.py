"""Upstream changes, and look-alikes: behaviour is probed, and what differs is left alone with a warning."""

import pytest
import torch
from support import besides_attention, launches
from support.guards import codes_left, codes_of_calls, warns_of_a_fallback, warns_when_patching
from support.models import LLAMA
from support.steps import a_batch, assert_same_step
from torch import nn
from transformers.models.llama import modeling_llama as upstream

from kernelgraft import apply_kernels, report
from kernelgraft.graft.fallbacks import Unsupported
from kernelgraft.graft.rebind import helper_of, rebind
from kernelgraft.swaps.mlp import GatedMLPSwap


def norm_with(formula):
    """A remote-code class with a familiar name."""

    class LlamaRMSNorm(nn.Module):
        def __init__(self, width=48):
            super().__init__()
            self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

        def forward(self, x):
            return formula(x, self.weight, self.variance_epsilon)

    return LlamaRMSNorm()


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def assert_left_alone(model, switch, code):
    with pytest.raises(RuntimeError, match="strict=True"):
        apply_kernels(model, strict=True)
    assert not report(model).swapped
    with warns_when_patching():
        apply_kernels(model)
    assert set(codes_left(model)) == {(switch, code)}
    assert_same_step(model)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, weight, eps: unit(x, eps) * (2 + weight),
        lambda x, weight, eps: x / (x.square().mean(-1, keepdim=True).sqrt() + eps) * weight,
        lambda x, weight, eps: unit(x - x.mean(-1, keepdim=True), eps) * weight,
        lambda x, weight, eps: unit(x, eps) * (2 * weight - weight.detach()),
    ],
    ids=["two-plus-weight", "epsilon-outside", "centred", "same-output-other-gradient"],
)
def test_a_look_alike_is_probed(formula):
    model = LLAMA.build(num_hidden_layers=1)
    model.model.norm = norm_with(formula).to(model.device)
    assert_left_alone(model, "norm", "formula")


def test_a_look_alike_with_the_same_formula_is_swapped():
    model = LLAMA.build()
    model.model.norm = norm_with(lambda x, weight, eps: unit(x, eps) * weight).to(model.device)
    apply_kernels(model, strict=True)
    assert "model.norm" in [path for entry in report(model).swapped for path in entry.modules]


def test_a_subclass_with_a_forward_of_its_own():
    class NoisyNorm(upstream.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[1] > 8 else 1)

    model = LLAMA.build(num_hidden_layers=1)
    model.model.norm.__class__ = NoisyNorm
    assert_left_alone(model, "norm", "replaced")


def test_a_renamed_sub_module_is_found(monkeypatch):
    model = LLAMA.build(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.out_proj = mlp._modules.pop("down_proj")
    monkeypatch.setattr(
        upstream.LlamaMLP, "forward", lambda m, x: m.out_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x))
    )
    apply_kernels(model, strict=True)
    assert "swiglu" in {entry.kernel for entry in report(model).swapped}
    assert_same_step(model)


def test_another_activation():
    assert_left_alone(LLAMA.build(num_hidden_layers=1, hidden_act="mish"), "activation", "module")


def test_a_changed_rope(monkeypatch):
    monkeypatch.setattr(upstream, "rotate_half", lambda x: x.flip(-1))
    assert_left_alone(LLAMA.build(num_hidden_layers=1), "rope", "formula")


def test_a_changed_loss(monkeypatch):
    def forward(self, input_ids=None, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids=input_ids, **kwargs).last_hidden_state).sin()
        return upstream.CausalLMOutputWithPast(self.loss_function(logits, labels, logits.shape[-1]), logits)

    monkeypatch.setattr(upstream.LlamaForCausalLM, "forward", forward)
    assert_left_alone(LLAMA.build(num_hidden_layers=1), "fused_loss", "loss")


def test_an_unknown_keyword_reaches_attention():
    model, seen = LLAMA.build(), []
    apply_kernels(model, strict=True)
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["novel"]), with_kwargs=True
    )
    with launches() as launched:
        model(**a_batch(), novel=7)
    assert seen == [7]
    assert besides_attention(launched) == LLAMA.forward


def test_a_call_that_falls_back_warns_once_and_is_counted():
    model = LLAMA.build()
    apply_kernels(model)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, args, output: output * 2)
    with warns_of_a_fallback() as caught:
        model(**a_batch())
        assert_same_step(model)
    assert len([warning for warning in caught if "kernelgraft" in str(warning.message)]) == 1
    assert codes_of_calls(model, "activation") == {"hook": 2} and "2 calls fell back" in str(report(model))


def test_strict_raises_on_a_call_that_would_fall_back():
    model = LLAMA.build()
    apply_kernels(model, strict=True)
    with pytest.raises(RuntimeError, match=r"given torch.float64 \(strict=True\)"):
        model.double()(**a_batch())


def helper():
    return "upstream"


def through_another_helper():
    return helper()


def decorated(function):
    return lambda: function()


@decorated
def forward():
    return through_another_helper()


def test_rebinding_reaches_through_decorators_and_helpers_and_changes_no_original():
    rebound = rebind(forward, {"helper": lambda: "ours"})
    assert (rebound(), forward(), helper_of(forward, "helper")) == ("ours", "upstream", helper)
    with pytest.raises(Unsupported, match="does not call absent"):
        rebind(forward, {"absent": None})


def test_alike_modules_share_a_probe_and_an_odd_one_gets_its_own(monkeypatch):
    model, probed, probe = LLAMA.build(num_hidden_layers=4), [], GatedMLPSwap.probe
    monkeypatch.setattr(GatedMLPSwap, "probe", lambda *given: (probed.append(given[1]), probe(*given)))
    layers = [layer.mlp for layer in model.model.layers]
    layers[2].act_fn = torch.nn.Mish()
    layers[3].setting = 1
    with pytest.warns(UserWarning, match="LlamaMLP x1 left alone"):
        apply_kernels(model)
    assert probed == [layers[0], layers[3]]
    assert [entry.modules for entry in report(model).left] == [["model.layers.2.mlp"]]
