"""The MLP with ReLU², with the activation in its first matmul and beside it."""

import dataclasses

import pytest
import torch
from support import DEVICE, DTYPES, ON_GPU, launches, short_name
from support.accuracy import assert_accurate
from support.models import NEMOTRON, with_lora
from support.ops import Draw
from support.ops.linear import (
    layer_inputs,
    our_relu_squared_mlp,
    plain_relu_squared_mlp,
    relu_squared_mlp_inputs,
)
from support.steps import assert_same_step, step

from kernelgraft import apply_kernels
from kernelgraft.kernels.ops.linear import epilogue
from kernelgraft.kernels.runtime import device


@pytest.fixture
def at_any_size(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(device, "assumed", dataclasses.replace(device.assumed, own_matmuls=True))
    elif not device.describe(torch.device(DEVICE)).own_matmuls:
        pytest.skip("the epilogue is for Hopper")
    monkeypatch.setattr(epilogue, "FEWEST_TILES", 0)


def bare_inputs(tokens, width, inner):
    inputs = layer_inputs([(inner, width), (width, inner)], Draw(torch.bfloat16, 1, tokens), (0, 0))
    return {name: x for name, x in inputs.items() if "bias" not in name}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
def test_with_biases_and_adapters_the_activation_has_its_own_kernels(dtype, at_any_size):
    with launches() as launched:
        assert_accurate(our_relu_squared_mlp, plain_relu_squared_mlp, relu_squared_mlp_inputs(Draw(dtype)))
    assert launched["relu_squared_forward"] == launched["relu_squared_backward"] == 1


@pytest.mark.parametrize(
    ("tokens", "width", "inner"),
    [(1, 72, 136), (300, 72, 520), pytest.param(4100, 1024, 3080, marks=pytest.mark.gpu)],
)
def test_in_the_matmul(tokens, width, inner, at_any_size):
    with launches() as launched:
        assert_accurate(our_relu_squared_mlp, plain_relu_squared_mlp, bare_inputs(tokens, width, inner))
    assert launched == {"relu_squared_matmul": 1, "relu_squared_backward": 1}


@pytest.mark.parametrize(
    ("tokens", "width", "inner"),
    [(9, 72, 130), (0, 72, 136), (9, 64, 136)],
    ids=["unaligned", "empty", "narrow"],
)
def test_what_the_kernel_cannot_take(tokens, width, inner, at_any_size):
    with launches() as launched:
        assert_accurate(our_relu_squared_mlp, plain_relu_squared_mlp, bare_inputs(tokens, width, inner))
    assert "relu_squared_matmul" not in launched


def test_a_nan_is_kept(at_any_size):
    inputs = bare_inputs(9, 72, 136)
    inputs["x"].data[0, 3, 5] = torch.nan
    assert our_relu_squared_mlp(**inputs).isnan().any(-1).tolist() == [[row == 3 for row in range(9)]]


def test_nemotron(at_any_size):
    model = NEMOTRON.build(**NEMOTRON.shallow, hidden_size=128)
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model, autocast=torch.bfloat16)
    assert launched["relu_squared_matmul"] == 1 and "relu_squared_forward" not in launched


@pytest.mark.parametrize("hindrance", ["a hook", "adapters", "float16", "the switch"])
def test_where_nemotron_calls_its_activation(hindrance, at_any_size):
    model, calls = NEMOTRON.build(**NEMOTRON.shallow, hidden_size=128), []
    if hindrance == "a hook":
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: calls.append(1))
    model = with_lora(model) if hindrance == "adapters" else model
    apply_kernels(model, strict=True, activation=hindrance != "the switch")
    with launches() as launched:
        step(model, autocast=torch.float16 if hindrance == "float16" else torch.bfloat16)
    assert "relu_squared_matmul" not in launched and len(calls) == (hindrance == "a hook")
    assert launched["relu_squared_backward"] == (hindrance != "the switch")
