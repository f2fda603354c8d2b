from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, launches
from support.accuracy import assert_accurate, evaluate
from support.ops import Draw
from support.ops.layers import (
    grouped_inputs,
    plain_add_rms_norm,
    plain_grouped_norm,
    plain_layer_norm,
    plain_rms_norm,
)

from kernelgraft import kernels


@pytest.mark.parametrize("norm", [kernels.rms_norm, kernels.layer_norm])
def test_zero_weights_tell_the_variants_apart(norm):
    x, zeros = Draw().rows(), torch.zeros(48, device=DEVICE)
    assert not norm(x, zeros).any()
    torch.testing.assert_close(norm(x, zeros, zero_centered=True), norm(x))


def test_defaults_follow_pytorch():
    x = Draw().rows(scale=1e-3)
    torch.testing.assert_close(kernels.rms_norm(x), F.rms_norm(x, (48,)))
    torch.testing.assert_close(kernels.layer_norm(x), F.layer_norm(x, (48,)))


def test_a_gradient_shared_with_another_branch_is_left_alone():
    draw = Draw()
    inputs = {"a": draw.leaf(2, 8), "b": draw.leaf(2, 8)}
    assert_accurate(
        lambda a, b: kernels.rms_norm(a, eps=1e-6) + b, lambda a, b: plain_rms_norm(a) + b, inputs
    )


def test_the_gradient_of_a_plain_sum():
    draw = Draw()
    inputs = {"x": draw.rows(), "weight": draw.leaf(48)}
    ours = partial(kernels.rms_norm, eps=1e-6)
    assert_accurate(ours, plain_rms_norm, inputs, lambda y, _: y.new_ones(()).expand(y.shape))


def test_layer_norm_does_not_cancel_under_a_large_mean():
    x = Draw().rows(shift=1000.0)
    # The mean itself is only known to 1000 · 2⁻²³; E[x²] − E[x]² would be off by a tenth.
    torch.testing.assert_close(
        kernels.layer_norm(x).double(), plain_layer_norm(x.double()), atol=5e-4, rtol=0
    )


def test_float32_weights_beside_16_bit_rows():
    draw = Draw()
    inputs = {"x": draw.rows(dtype=torch.bfloat16), "weight": draw.leaf(48), "bias": draw.leaf(48)}
    assert_accurate(kernels.layer_norm, plain_layer_norm, inputs)


def test_a_float32_residual_beside_16_bit_rows():
    draw = Draw()
    inputs = {"x": draw.rows(dtype=torch.bfloat16), "residual": draw.rows(), "weight": draw.leaf(48)}
    assert_accurate(partial(kernels.add_rms_norm, eps=1e-6), plain_add_rms_norm, inputs)


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_output_unused(used):
    draw = Draw()
    inputs = {"x": draw.rows(), "residual": draw.rows(), "weight": draw.constant(48)}
    assert_accurate(
        lambda **named: kernels.add_rms_norm(**named, eps=1e-6)[used],
        lambda **named: plain_add_rms_norm(**named)[used],
        inputs,
    )


def test_a_frozen_weight_costs_no_reduction():
    draw = Draw()
    with launches() as launched:
        evaluate(kernels.rms_norm, {"x": draw.rows(), "weight": draw.constant(48)})
    assert launched == {"norm_forward": 1, "norm_backward": 1}


@pytest.mark.parametrize("zero_centered", [False, True])
def test_new_modules_only_normalise(zero_centered):
    x, options = Draw().rows(), {"zero_centered": zero_centered, "device": DEVICE}
    torch.testing.assert_close(kernels.RMSNorm(48, 1e-6, **options)(x), plain_rms_norm(x))
    torch.testing.assert_close(kernels.LayerNorm(48, **options)(x), plain_layer_norm(x))
    torch.testing.assert_close(kernels.AddRMSNorm(48, 1e-6, **options)(x, x), (plain_rms_norm(2 * x), 2 * x))


def test_modules_load_the_state_of_pytorchs():
    theirs, ours = torch.nn.LayerNorm(48, device=DEVICE), kernels.LayerNorm(48, device=DEVICE)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = Draw().rows()
    torch.testing.assert_close(ours(x), theirs(x))


def test_the_sum_alone_gives_the_weight_no_gradient():
    draw = Draw()
    x, weight = draw.rows(), draw.leaf(48)
    kernels.add_rms_norm(x, draw.rows(), weight)[1].sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))
    assert weight.grad is None


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gated_module_in_every_form(activation, gate_first):
    form = {"activation": activation, "gate_first": gate_first, "groups": 2}
    norm = kernels.GatedRMSNorm(10, 1e-6, device=DEVICE, **form)

    def ours(x, gate, weight):
        return torch.func.functional_call(norm, {"weight": weight}, (x, gate))

    assert_accurate(ours, partial(plain_grouped_norm, **form), grouped_inputs(Draw(width=5), 2))


@pytest.mark.parametrize("width", [6, 20000])
def test_a_gate_before_the_norm_gets_its_gradient_when_nothing_else_wants_one(width):
    inputs = grouped_inputs(Draw(batch=1, tokens=2, width=width), 2)
    inputs |= {name: inputs[name].detach() for name in ("x", "weight")}
    form = {"gate_first": True, "groups": 2}
    ours = partial(kernels.gated_rms_norm, eps=1e-6, **form)
    assert_accurate(ours, partial(plain_grouped_norm, **form), inputs)
