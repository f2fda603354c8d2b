"""Kernels from the Hub on the same model. Put the `kernels` package on the path to run these tests."""

from types import MethodType
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from support import ON_GPU, besides_attention, hub, launches
from support.hub import kernelize
from support.models import LLAMA
from support.steps import a_batch, assert_same_step, step

from kernelgraft import apply_kernels, apply_kernels_to_llama, report


def hub_norms(model):
    return sum("_kernel_repo" in vars(module) for module in model.modules())


def assert_all_ours_run(model):
    assert not report(model).left
    with launches() as launched:
        model(**a_batch())
    assert besides_attention(launched) == LLAMA.forward


@pytest.mark.parametrize("hub_first", [False, True])
def test_ours_stay_beside_hub_kernels_in_either_order(hub_first):
    model = LLAMA.build()
    if hub_first:
        kernelize(model, "RMSNorm")
    apply_kernels(model, strict=True)
    assert_all_ours_run(model)
    kernelize(model, "RMSNorm")
    assert_all_ours_run(model)
    assert_same_step(model)


def test_the_hubs_come_back_where_ours_go():
    kernelize(model := LLAMA.build(), "RMSNorm")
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


def test_the_hubs_stay_where_we_have_none():
    model = LLAMA.build()
    model.unknown = Unknown()
    kernelize(model, "RMSNorm")
    apply_kernels(model, strict=True)
    kernelize(model, "RMSNorm")
    theirs = {type(module).__name__ for module in model.modules() if "_kernel_repo" in vars(module)}
    assert theirs == {"Unknown"}


def test_a_hub_activation_does_not_stop_the_mlp():
    kernelize(model := LLAMA.build(), "SiLU")
    assert hub_norms(model) == 2
    apply_kernels(model, strict=True)
    assert_all_ours_run(model)


@pytest.mark.parametrize("hub_first", [False, True])
def test_a_hub_kernel_beneath_a_device_hook(hub_first):
    model, hook = LLAMA.build(), ModelHook()
    hook.pre_forward = mock.Mock(wraps=hook.pre_forward)
    if hub_first:
        kernelize(model, "RMSNorm")
    add_hook_to_module(model.model.norm, hook)
    apply_kernels(model, strict=True)
    kernelize(model, "RMSNorm")
    assert_all_ours_run(model)
    assert hook.pre_forward.call_count == 1


def test_a_users_forward_on_top_of_a_hub_kernel_is_not_taken_for_it():
    kernelize(model := LLAMA.build(), "RMSNorm")
    model.model.norm.forward = MethodType(lambda self, x: 2 * x, model.model.norm)
    with pytest.warns(UserWarning, match="has set a forward on the instance"):
        apply_kernels(model)
    assert model.model.norm(torch.ones(1)) == 2


def test_our_rope_runs_in_place_of_the_hubs():
    apply_kernels(model := LLAMA.build())
    kernelize(model, "rotary_pos_emb")
    assert "note: Hub kernels are set for rotary_pos_emb" in str(report(model))
    with launches() as launched:
        step(model)
    LLAMA.assert_kernels_ran(launched)
    assert not hub.calls


@pytest.mark.skipif(ON_GPU, reason="for a GPU, Transformers would download kernels")
def test_ours_survive_loading_and_changes_of_mode(tmp_path, monkeypatch):
    hub.import_kernels()
    LLAMA.build().save_pretrained(tmp_path)
    calls = []

    def with_stand_ins(model, **_):
        calls.append(kernelize(model, "RMSNorm"))

    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", with_stand_ins)
    with apply_kernels_to_llama(strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    assert_all_ours_run(model.train().eval().train())
    assert len(calls) > 2
