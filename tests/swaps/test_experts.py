import pytest
import torch
from support import DEVICE, launches, short_name
from support.guards import codes_left
from support.models import DEEPSEEK_V4, GPT_OSS, NEMOTRON_H
from support.steps import assert_same_step
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from kernelgraft import apply_kernels


def a_model(**changes):
    return DEEPSEEK_V4.build(**DEEPSEEK_V4.shallow | changes)


def test_the_shared_interface_and_the_config_are_untouched():
    model = a_model()
    before = dict(ALL_EXPERTS_FUNCTIONS), model.config._experts_implementation
    apply_kernels(model, strict=True)
    assert (dict(ALL_EXPERTS_FUNCTIONS), model.config._experts_implementation) == before


def test_an_implementation_that_the_user_chose_is_kept():
    model = a_model()
    apply_kernels(model)
    model.set_experts_implementation("eager")
    with pytest.warns(UserWarning, match="experts_implementation='eager'"), launches() as launched:
        assert_same_step(model)
    assert "experts_collect" not in launched
    assert codes_left(model) == [("experts", "implementation")]


@pytest.mark.parametrize("activation", ["relu2", "gelu"])
def test_ungated_experts_call_their_own_activation(activation):
    model = NEMOTRON_H.build(**NEMOTRON_H.shallow, mlp_hidden_act=activation)
    (experts,) = (module for module in model.modules() if hasattr(module, "has_gate"))
    experts.act_fn.register_forward_hook(lambda module, args, y: 2 * y)
    apply_kernels(model, activation=activation == "relu2")
    with launches() as launched:
        assert_same_step(model)
    assert (launched["experts_matmul"], launched["experts_gradient"]) == (4, 2)


def test_hooked_experts_with_biases_keep_their_kernels():
    model = GPT_OSS.build(**GPT_OSS.shallow)
    apply_kernels(model, strict=True)
    model.model.layers[0].mlp.experts.register_forward_hook(lambda module, args, y: 2 * y)
    with launches() as launched:
        assert_same_step(model)
    assert launched["experts_gradient"] == 4


def test_an_expert_that_nobody_chose_gets_a_zero_gradient():
    model = a_model(dtype=torch.bfloat16)
    apply_kernels(model, strict=True)
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(5, 48, device=DEVICE, dtype=torch.bfloat16)
    # 4 is no expert at all.
    choices = torch.tensor([[0, 3]] * 4 + [[4, 0]], device=DEVICE)
    experts(x, choices, torch.ones_like(x[:, :2])).sum().backward()
    for parameter in experts.parameters():
        assert parameter.grad.isfinite().all()
        assert parameter.grad.flatten(1).any(1).tolist() == [True, False, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=short_name)
def test_no_wait_for_the_device(autocast):
    model = a_model()
    apply_kernels(model, strict=True)
    x = torch.randn(2, 9, 48, device=DEVICE, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None), launches() as launched:
            model.model.layers[0].mlp(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launched["experts_collect"] == 2
