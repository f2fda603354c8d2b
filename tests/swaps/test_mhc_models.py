import pytest
import torch
from support import DEVICE, ON_GPU, launches
from support.guards import codes_left
from support.models import DEEPSEEK_V4, GLM5_NEXT, HY_V4, HY_V4_VL, HYPER_MODELS, LLAMA, with_lora
from support.steps import Expected, a_batch, assert_same_step, step, unpatched_copy
from transformers import AutoModel

from kernelgraft import apply_kernels, apply_kernels_to_mhc, report, verify


def shallow(row, **changes):
    return row.build(**row.shallow | changes)


def test_another_family_is_refused():
    with pytest.raises(ValueError, match="'llama'"):
        apply_kernels_to_mhc(LLAMA.build())


@pytest.mark.parametrize("row", HYPER_MODELS, ids=repr)
def test_bf16_streams_with_fp32_mixing_parameters(row):
    model = shallow(row, dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(("_hc", "hc_head")):
            module.float()
    apply_kernels(model, strict=True)
    assert_same_step(model)


def test_orientation():
    """res is nearly a cyclic permutation, and the streams differ."""
    model = shallow(DEEPSEEK_V4)
    for site in (model.model.layers[0].attn_hc, model.model.layers[0].ffn_hc):
        site.base.data[4:8] = torch.tensor([-2.0, 0, 1, 3])
        site.base.data[8:] = 8 * torch.eye(4).roll(1, 1).flatten()
    model.model.hc_head.hc_base.data[:] = torch.tensor([-3.0, 0, 1, 3])
    apply_kernels(model, strict=True)
    assert_same_step(model)


@pytest.mark.parametrize("row", [DEEPSEEK_V4, GLM5_NEXT], ids=repr)
def test_the_clamp_in_the_routed_and_the_shared_expert(row):
    model = shallow(row, swiglu_limit=10.0)
    apply_kernels(model, strict=True)
    block = model.get_decoder().layers[-1].mlp
    shared, routed = block.shared_experts, block.experts
    for weight, value in [
        (shared.gate_proj.weight, 20), (shared.up_proj.weight, -20), (shared.down_proj.weight, 1 / 32),
        (routed.gate_up_proj[:, :32], 20), (routed.gate_up_proj[:, 32:], -20), (routed.down_proj, 1 / 32),
    ]:  # fmt: skip
        weight.data.fill_(value)
    x = torch.eye(48, device=DEVICE)[:2].requires_grad_()
    choices = torch.tensor([[0], [3]], device=DEVICE)
    with launches() as launched:
        for y in (shared(x), routed(x, choices, torch.ones_like(x[:, :1]))):
            torch.testing.assert_close(y, torch.full_like(y, -99.99546))
            assert not torch.autograd.grad(y.sum(), x)[0].any()
    assert launched["swiglu_backward"] == launched["experts_activation_backward"] == 1


def test_a_hook_that_changes_res_is_honoured():
    model = shallow(DEEPSEEK_V4)
    model.model.layers[0].ffn_hc.register_forward_hook(lambda _, args, out: (out[0], out[1].mT * 2, out[2]))
    apply_kernels(model, strict=True)
    assert_same_step(model)


@pytest.mark.parametrize("row", [DEEPSEEK_V4, HY_V4], ids=repr)
def test_sites_trained_through_modules_to_save(row):
    model = with_lora(shallow(row), modules_to_save=["attn_hc", "hc_head"])
    apply_kernels(model, strict=True)
    expected = Expected(model)
    expected.assert_met_by(model)
    assert any("attn_hc" in name for name in expected.truth)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_the_layer_again(reentrant):
    model = shallow(DEEPSEEK_V4, use_cache=False)
    apply_kernels(model, strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as launched:
        assert_same_step(model)
    assert launched["mhc_project"] == 2 * 2 + 1


def test_the_router_loss():
    model = shallow(DEEPSEEK_V4, output_router_logits=True, router_aux_loss_coef=0.5)
    apply_kernels(model, strict=True)
    assert model(**a_batch()).aux_loss > 0
    assert_same_step(model)


def test_a_layer_that_mixes_differently_is_left_alone(monkeypatch):
    model = shallow(DEEPSEEK_V4)
    layer = type(model.model.layers[0])
    original = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: original(*args, **kwargs).flip(2))
    with pytest.warns(UserWarning, match="DecoderLayer x1 left alone"):
        apply_kernels(model)
    assert codes_left(model) == [("mhc", "formula")]
    assert_same_step(model)


@pytest.mark.parametrize("row", [GLM5_NEXT, HY_V4_VL], ids=repr)
def test_the_text_model_works_alone(row):
    with apply_kernels_to_mhc(strict=True):
        text = AutoModel.from_config(row.make_config().text_config)
    assert {entry.switch for entry in report(text).swapped} >= {"mhc", "norm", "activation", "experts"}


def test_verify_allows_for_flipped_near_ties():
    model = shallow(DEEPSEEK_V4, dtype=torch.bfloat16)
    router = model.model.layers[0].mlp.gate.weight
    router.data = router[0] + 0.01 * router
    verdict = verify(model, a_batch())
    assert verdict, verdict
    # With flips, the experts' gradients would be off by tenths, and so would their tolerances.
    assert max(d.error for d in verdict.differences if "experts.down_proj" in d.name) < 0.05


def test_a_compiled_layer():
    torch.compiler.reset()
    model = shallow(HY_V4, mlp_layer_types=["dense"], use_cache=False)
    apply_kernels(model, strict=True)
    expected = step(unpatched_copy(model))
    model.model.layers[0].compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with launches() as launched:
        torch.testing.assert_close(step(model), expected)
    assert launched["mhc_stream_gradient"] == 3
