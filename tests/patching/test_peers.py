"""Liger, or kernels from the Hub, on the same model. Put either package on the path to run its tests."""

import functools
import importlib.metadata
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from support import DEVICE, ON_GPU, besides_attention, launches
from support.models import LLAMA
from support.steps import a_batch, assert_same_step, step
from support.training import arguments, logged_losses, make_trainer
from transformers.models.llama import modeling_llama

from kernelgraft import apply_kernels, apply_kernels_to_llama, report


@pytest.fixture
def apply_liger(monkeypatch):
    """Liger's changes to the process are undone afterwards."""
    liger = pytest.importorskip("liger_kernel.transformers", reason="Liger is not installed")
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)
    monkeypatch.setattr(F, "cross_entropy", F.cross_entropy)
    if not ON_GPU:
        # Liger's kernels do not run in the interpreter. The tests run only its SwiGLU, as a stand-in.
        monkeypatch.setattr(liger.swiglu, "_swiglu_dispatch", lambda gate, up: F.silu(gate) * up)
    with mock.patch.dict(vars(modeling_llama)):
        yield liger.apply_liger_kernel_to_llama


def left_to(peer, model):
    left = report(model).left
    assert all(peer in entry.reason for entry in left), left
    return {entry.switch for entry in left}


def warns_of(peer):
    return pytest.warns(UserWarning, match=f"(?s)kernelgraft left kernels out.*{peer}")


def test_a_forward_from_ligers_package_is_named_beneath_a_wrapper():
    def forward(x):
        return x

    forward.__module__ = "liger_kernel.transformers.rms_norm"
    model = LLAMA.build()
    model.model.norm.forward = functools.wraps(forward, assigned=())(lambda x: forward(x))
    with warns_of("Liger has replaced its forward"):
        apply_kernels(model)
    assert left_to("Liger", model) == {"norm"}


@pytest.mark.parametrize("on_the_instance", [False, True])
def test_liger_first(apply_liger, on_the_instance):
    if on_the_instance:
        apply_liger(model=(model := LLAMA.build()))
    else:
        apply_liger()
        model = LLAMA.build()
    with pytest.raises(RuntimeError, match="Liger"):
        apply_kernels(model, strict=True)
    with warns_of("Liger"):
        apply_kernels(model)
    assert left_to("Liger", model) == {"norm", "activation", "rope", "fused_loss"}


def test_ligers_plain_cross_entropy(apply_liger):
    off = dict.fromkeys(("rope", "rms_norm", "swiglu", "fused_linear_cross_entropy"), False)
    apply_liger(cross_entropy=True, **off)
    with warns_of("F.cross_entropy"):
        apply_kernels(model := LLAMA.build())
    assert left_to("Liger", model) == {"fused_loss"}


def test_liger_second_on_the_instance(apply_liger):
    expected = step(LLAMA.build())
    apply_kernels(model := LLAMA.build())
    apply_liger(model=model, rope=False, rms_norm=False, fused_linear_cross_entropy=False)
    assert left_to("Liger", model) == {"activation"}
    with launches() as launched:
        found = step(model)
    assert {"rope", "norm_backward"} <= set(launched) and "swiglu_forward" not in launched
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 1e-4 * value.norm(), name
    apply_liger(model=model)
    assert left_to("Liger", model) == {"norm", "activation", "rope", "attention", "fused_loss"}


def test_liger_second_on_the_classes_wins_where_it_reaches_the_model(apply_liger):
    apply_kernels(model := LLAMA.build())
    apply_liger()
    assert left_to("Liger", model) == {"rope", "attention", "fused_loss"}


@pytest.mark.usefixtures("apply_liger")
def test_both_trainer_flags(tmp_path, capsys):
    plain = make_trainer(LLAMA.build(), arguments(tmp_path, use_kernelgraft=False))
    plain.train()
    theirs = {
        "use_liger_kernel": True,
        "liger_kernel_config": {"rope": False, "rms_norm": False, "fused_linear_cross_entropy": False},
    }
    both = make_trainer(LLAMA.build(), arguments(tmp_path, **theirs))
    strict = make_trainer(LLAMA.build(), arguments(tmp_path, kernelgraft_config={"strict": True}, **theirs))
    with warns_of("use_liger_kernel"), launches() as launched:
        both.train()
    assert "Liger has replaced its forward" in capsys.readouterr().err
    assert {"rope", "cross_entropy"} <= set(launched) and "swiglu_forward" not in launched
    assert logged_losses(both) == pytest.approx(logged_losses(plain), rel=1e-4)

    with pytest.raises(RuntimeError, match="Liger"):
        strict.train()


HUB_KERNEL = """
import torch

class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        mean_square = hidden_states.square().mean(-1, keepdim=True)
        return self.weight * hidden_states / (mean_square + self.variance_epsilon).sqrt()

class SiLU(torch.nn.Module):
    def forward(self, input):
        return input * input.sigmoid()

class Rotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        raise AssertionError("the Hub's RoPE ran")
"""


@pytest.fixture
def kernelize(tmp_path):
    """Hugging Face's own `kernelize`, with kernels from a file that is laid out as the Hub's are."""
    # Transformers 5.6 would take the folder tests/kernels for the package.
    if (
        not any(importlib.metadata.distributions(name="kernels"))
        or not transformers.utils.is_kernels_available()
    ):
        pytest.skip("no release of Hugging Face's kernels package that this Transformers takes is installed")
    import kernels

    path = tmp_path / "build" / "torch-universal" / "layers.py"
    layers = {}
    exec(compile(HUB_KERNEL, path, "exec"), layers)

    class Repository:
        def __init__(self, name):
            self.load = lambda: layers[name]

    def run(model, **names):
        mapping = {layer: {DEVICE: Repository(name)} for layer, name in names.items()}
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)

    return run


def hub_norms(model):
    return sum("_kernel_repo" in vars(module) for module in model.modules())


def assert_all_ours_run(model):
    assert not report(model).left
    with launches() as launched:
        model(**a_batch())
    assert besides_attention(launched) == LLAMA.forward


@pytest.mark.parametrize("hub_first", [False, True])
def test_ours_stay_beside_hub_kernels_in_either_order(kernelize, hub_first):
    model = LLAMA.build()
    if hub_first:
        kernelize(model, RMSNorm="RMSNorm")
    apply_kernels(model, strict=True)
    assert_all_ours_run(model)
    kernelize(model, RMSNorm="RMSNorm")
    assert_all_ours_run(model)
    assert_same_step(model)


def test_the_hubs_come_back_where_ours_go(kernelize):
    kernelize(model := LLAMA.build(), RMSNorm="RMSNorm")
    with apply_kernels(model):
        assert hub_norms(model) == 0
    assert hub_norms(model) == 5
    apply_kernels(model)
    assert "Hub kernels are set for LlamaRMSNorm" in str(apply_kernels(model, norm=False))
    assert hub_norms(model) == 5


class Unknown(torch.nn.Module):
    """It asks for the Hub's norm, but is none that we know."""

    kernel_layer_name = "RMSNorm"

    def forward(self, hidden_states):
        return hidden_states


def test_the_hubs_stay_where_we_have_none(kernelize):
    model = LLAMA.build()
    model.unknown = Unknown()
    kernelize(model, RMSNorm="RMSNorm")
    apply_kernels(model, strict=True)
    kernelize(model, RMSNorm="RMSNorm")
    theirs = {type(module).__name__ for module in model.modules() if "_kernel_repo" in vars(module)}
    assert theirs == {"Unknown"}


def test_a_hub_activation_does_not_stop_the_mlp(kernelize):
    kernelize(model := LLAMA.build(), SiLU="SiLU")
    assert hub_norms(model) == 2
    apply_kernels(model, strict=True)
    assert_all_ours_run(model)


@pytest.mark.parametrize("hub_first", [False, True])
def test_a_hub_kernel_beneath_a_device_hook(kernelize, hub_first):
    model, hook = LLAMA.build(), ModelHook()
    hook.pre_forward = mock.Mock(wraps=hook.pre_forward)
    if hub_first:
        kernelize(model, RMSNorm="RMSNorm")
    add_hook_to_module(model.model.norm, hook)
    apply_kernels(model, strict=True)
    kernelize(model, RMSNorm="RMSNorm")
    assert_all_ours_run(model)
    assert hook.pre_forward.call_count == 1


def test_a_users_forward_on_top_of_a_hub_kernel_is_not_taken_for_it(kernelize):
    kernelize(model := LLAMA.build(), RMSNorm="RMSNorm")
    model.model.norm.forward = MethodType(lambda self, x: 2 * x, model.model.norm)
    with pytest.warns(UserWarning, match="has set a forward on the instance"):
        apply_kernels(model)
    assert model.model.norm(torch.ones(1)) == 2


def test_our_rope_runs_in_place_of_the_hubs(kernelize):
    apply_kernels(model := LLAMA.build())
    kernelize(model, rotary_pos_emb="Rotary")
    assert "note: Hub kernels are set for rotary_pos_emb" in str(report(model))
    with launches() as launched:
        step(model)
    LLAMA.assert_kernels_ran(launched)


@pytest.mark.usefixtures("kernelize")
@pytest.mark.skipif(ON_GPU, reason="for a GPU, Transformers would download kernels")
def test_ours_survive_loading_and_changes_of_mode(kernelize, tmp_path, monkeypatch):
    LLAMA.build().save_pretrained(tmp_path)
    calls = []

    def from_the_file(model, **_):
        calls.append(kernelize(model, RMSNorm="RMSNorm"))

    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", from_the_file)
    with apply_kernels_to_llama(strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    assert_all_ours_run(model.train().eval().train())
    assert len(calls) > 2
