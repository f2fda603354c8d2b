"""Casts to fp8, and groups whose matmuls are in fp8. Their own error is measured with plain PyTorch."""

import contextlib
from functools import partial

import pytest
import torch
from support import DEVICE, DTYPES, launches, short_name
from support.accuracy import ALLOWANCE, evaluate, in_float64, relative_error
from support.fp8 import in_fp8, plain_fp8_products
from support.ops import Draw, linear
from torch.utils.checkpoint import checkpoint

from kernelgraft.kernels.ops.linear import casts
from kernelgraft.kernels.ops.norm.api import norm_with_amax
from kernelgraft.kernels.runtime.amax import noted_amax
from kernelgraft.kernels.runtime.device import reference_only

WIDTH, INNER = 48, 144
MLP = ((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER))
FORMS = {
    "group": (linear.our_group, linear.plain_group, ((INNER, WIDTH), (32, WIDTH), (32, WIDTH))),
    "mlp": (linear.our_mlp, linear.plain_mlp, MLP),
    "packed mlp": (linear.our_packed_mlp, linear.plain_packed_mlp, ((2 * INNER, WIDTH), MLP[2])),
    "relu_squared mlp": (linear.our_relu_squared_mlp, linear.plain_relu_squared_mlp, MLP[1:]),
}


def bits(x):
    return x.view(torch.uint8)


def with_amax(amax):
    x = torch.rand(21, 144) * min(amax, 1.0)
    x[17, 133] = -amax
    return x


MATRICES = {
    "normal": lambda: torch.randn(150, 272),
    "one row": lambda: torch.randn(1, 16),
    "zeros": lambda: torch.zeros(21, 48),
    "an outlier": partial(with_amax, 1e4),
    "the largest code": partial(with_amax, 448.0),
    "just above it": partial(with_amax, 450.0),
    "tiny": partial(with_amax, 1e-33),
    "huge": partial(with_amax, 3e38),
}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize("name", MATRICES)
def test_a_cast_rounds_to_the_nearest(name, dtype):
    x = MATRICES[name]().to(DEVICE, dtype)
    with launches() as launched:
        found = casts.cast(x, None, True, True)
    assert launched == {"amax": 1, "fp8_cast": 1}
    assert torch.equal(found.straight.double() * found.scale.double(), in_fp8(x.double()))
    assert torch.equal(bits(found.transposed)[:, : len(x)], bits(found.straight).t())
    assert found.transposed.shape[1] % 16 == 0 and not bits(found.transposed)[:, len(x) :].any()
    expected = casts.reference(x)
    assert found.scale == expected.scale and all(
        map(torch.equal, map(bits, found[:2]), map(bits, expected[:2]))
    )


def assert_as_accurate_as_plain_fp8(ours, plain, inputs):
    shapes = {x.shape for name, x in inputs.items() if "weight" in name}
    truth = evaluate(plain, in_float64(inputs))
    with plain_fp8_products(lambda weight: weight.shape in shapes):
        expected = evaluate(plain, inputs)
    with launches() as launched:
        found = evaluate(partial(ours, fp8=True), inputs)
    assert found.keys() == truth.keys()
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        rounding = torch.finfo(inputs["x"].dtype).eps * 4
        assert (
            relative_error(found[name], truth[name])
            <= ALLOWANCE * relative_error(value, truth[name]) + rounding
        ), name
    return launched, found, expected


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize("ranks", [(0, 0, 0), (8, 0, 3)], ids=["bare", "adapted"])
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, ranks, dtype):
    ours, plain, shapes = FORMS[form]
    # 16 does not divide these 42 rows.
    inputs = linear.layer_inputs(shapes, Draw(dtype, tokens=21), ranks[: len(shapes)], torch.float32)
    launched, found, expected = assert_as_accurate_as_plain_fp8(ours, plain, inputs)
    assert launched["fp8_matmul"] == 3 * len(shapes)
    # Beside the weights, only what another op has made needs a pass for its amax.
    assert launched["amax"] == len(shapes) + (4 if form == "group" else 2)
    if form == "group":
        # Both round the same operands, so the bound above need not hide a fault of a few percent.
        for name, value in expected.items():
            assert relative_error(found[name], value) < max(torch.finfo(dtype).eps, 2e-3), name


@pytest.mark.parametrize("form", ["mlp", "packed mlp", "relu_squared mlp"])
def test_an_activations_amax_is_that_of_a_separate_pass(form, monkeypatch):
    ours, _, shapes = FORMS[form]
    inputs = linear.layer_inputs(shapes, Draw(torch.bfloat16), (0,) * len(shapes)) | {"fp8": True}
    fused = evaluate(ours, inputs)
    monkeypatch.setattr("kernelgraft.kernels.ops.linear.group.Group.empty_amax", lambda *_: None)
    torch.testing.assert_close(evaluate(ours, inputs), fused, rtol=0, atol=0)


@pytest.mark.parametrize("subtracts_mean", [False, True])
def test_a_norms_amax_holds_until_its_output_changes(subtracts_mean):
    draw = Draw(torch.bfloat16)
    options = {"subtracts_mean": subtracts_mean, "eps": 0.0, "zero_centered": False, "output_dtype": None}
    y = norm_with_amax(draw.rows(), draw.leaf(WIDTH), draw.leaf(WIDTH) if subtracts_mean else None, **options)
    assert noted_amax(y).max().view(torch.float32) == y.abs().max()
    assert noted_amax(y.mul_(2)) is None


def test_over_4_bit_weights_with_dropout_and_checkpointing():
    draw = Draw(torch.bfloat16, tokens=21)
    inputs = linear.in_four_bits(linear.layer_inputs(MLP, draw, (8, 4, 3), torch.float32), draw) | {
        "options": ((0.1,) * 3,)
    }
    ours = partial(checkpoint, linear.our_mlp, use_reentrant=False)
    launched, *_ = assert_as_accurate_as_plain_fp8(ours, linear.plain_mlp, inputs)
    assert launched["fp8_matmul"] == 3 + 2 + 3


@pytest.mark.parametrize("tokens", [0, 9])
def test_zeros_give_zeros(tokens):
    inputs = linear.layer_inputs(MLP, Draw(torch.bfloat16, tokens=tokens), (0, 0, 0)) | {"fp8": True}
    inputs = {name: x for name, x in inputs.items() if "bias" not in name}
    inputs["x"].data.zero_()
    for value in evaluate(linear.our_mlp, inputs, lambda y, _: torch.zeros_like(y)).values():
        assert not value.any()


def test_one_outlier_leaves_the_other_rows_as_accurate_as_plain_fp8():
    ours, plain, shapes = FORMS["group"]
    inputs = linear.layer_inputs(shapes, Draw(torch.bfloat16, tokens=21), (0, 0, 0))
    inputs["x"].data[0, 0, 0] = 1e4
    assert_as_accurate_as_plain_fp8(
        lambda **n: ours(**n)[2][1],
        lambda **n: plain(**n)[2][1],
        {name: x.requires_grad_(name[-1] in "x2") for name, x in inputs.items()},
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["x", "weight2", "the gradient"])
@pytest.mark.parametrize("kernels", [contextlib.nullcontext, reference_only], ids=["kernels", "reference"])
def test_what_is_not_finite_is_never_lost(kernels, where, bad):
    inputs = linear.layer_inputs(FORMS["group"][2], Draw(torch.bfloat16), (0, 0, 0)) | {"fp8": True}

    def gradient(y, _):
        dy = torch.ones_like(y)
        dy[0, 1, 2] = bad if where == "the gradient" else 1
        return dy

    if where in inputs:
        inputs[where].data.view(-1)[5] = bad
    with kernels():
        found = evaluate(linear.our_group, inputs, gradient)
    reached = {"x": "output 2", "weight2": "gradient of x", "the gradient": "gradient of weight2"}
    assert found[reached[where]].isnan().all()


def test_the_reference_gives_the_kernels_results():
    inputs = linear.layer_inputs(FORMS["group"][2], Draw(), (8, 0, 3)) | {"fp8": True}
    expected = evaluate(linear.our_group, inputs)
    with reference_only():
        torch.testing.assert_close(evaluate(linear.our_group, inputs), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
def test_a_size_that_fills_the_gpu(dtype):
    shapes = (4096, 2048), (4096, 2048), (2048, 4096)
    inputs = linear.layer_inputs(shapes, Draw(dtype, tokens=2050), (16, 0, 16), torch.float32)
    assert_as_accurate_as_plain_fp8(linear.our_mlp, linear.plain_mlp, inputs)
