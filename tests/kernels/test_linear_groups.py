"""Groups of linear layers with adapters, and the MLP that is made of them."""

import dataclasses
from functools import partial
from unittest import mock

import pytest
import torch
from support import DEVICE, DTYPES, launches, short_name
from support.accuracy import assert_accurate, evaluate, needs_gradient
from support.ops import Draw
from support.ops.linear import INNER, layer_inputs, our_group, our_mlp, plain_group, plain_mlp
from torch.utils.checkpoint import checkpoint

from kernelgraft.kernels.ops.linear import passes
from kernelgraft.kernels.runtime import device

WIDTH = 48
GROUP = ((INNER, WIDTH), (24, WIDTH), (24, WIDTH))
MLP = ((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER))


both = pytest.mark.parametrize(
    ("ours", "plain", "shapes"),
    [(our_group, plain_group, GROUP), (our_mlp, plain_mlp, MLP)],
    ids=["group", "mlp"],
)


@both
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("ranks", [(0, 0, 0), (8, 0, 3), (16, 16, 16), (72, 8, 8)], ids=str)
def test_values_and_gradients(ours, plain, shapes, dtype, ranks):
    with launches() as launched:
        assert_accurate(ours, plain, layer_inputs(shapes, Draw(dtype), ranks, torch.float32))
    if ranks[0] != 72:
        assert ("lora_down_gradient" in launched) == (dtype != torch.float32 and any(ranks))


@both
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
def test_each_gradient_alone(ours, plain, shapes, dtype):
    for wanted in layer_inputs(shapes, Draw()):
        inputs = {
            name: x.requires_grad_(name == wanted) for name, x in layer_inputs(shapes, Draw(dtype)).items()
        }
        assert_accurate(ours, plain, inputs)


@both
def test_no_rows_give_zero_gradients(ours, plain, shapes):
    assert_accurate(
        ours, plain, layer_inputs(shapes, Draw(torch.bfloat16, tokens=0), adapter_dtype=torch.float32)
    )


@both
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize("dropouts", [(0.3, 0.5, 0.1), (0.3, 0, 0.1)], ids=["all", "some"])
def test_dropout(ours, plain, shapes, dtype, dropouts):
    inputs = layer_inputs(shapes, Draw(dtype), (8, 4, 3), torch.float32) | {"options": (dropouts,)}
    with launches() as launched:
        assert_accurate(ours, plain, inputs)
    if all(dropouts):
        assert ("lora_down_gradient" in launched) == (dtype != torch.float32)


@both
def test_adapters_that_keep_their_own_precision(ours, plain, shapes):
    inputs = layer_inputs(shapes, Draw(torch.bfloat16), adapter_dtype=torch.float32)
    with launches() as launched:
        assert_accurate(ours, plain, inputs | {"options": ((0.2, 0, 0), torch.float32)})
    assert "lora_down" not in launched


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
def test_a_layer_whose_output_is_unused_gets_no_gradient(dtype):
    inputs = layer_inputs(GROUP, Draw(dtype))
    found, expected = (
        torch.autograd.grad(group(**inputs)[2].sum(), list(inputs.values()), allow_unused=True)
        for group in (our_group, plain_group)
    )
    assert [gradient is None for gradient in found] == [gradient is None for gradient in expected]
    last = {name: x.requires_grad_(name[-1] in "x2") for name, x in layer_inputs(GROUP, Draw(dtype)).items()}
    assert_accurate(lambda **n: our_group(**n)[2], lambda **n: plain_group(**n)[2], last)


def test_a_checkpointed_graph_is_freed_unless_it_is_retained():
    inputs = layer_inputs(MLP, Draw())
    total = checkpoint(our_mlp, use_reentrant=False, **inputs).sum()
    first = torch.autograd.grad(total, inputs["x"], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, inputs["x"]), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        torch.autograd.grad(total, inputs["x"])


def test_an_output_may_be_changed_in_place():
    assert_accurate(
        lambda **n: our_mlp(**n).mul_(2), lambda **n: plain_mlp(**n) * 2, layer_inputs(MLP, Draw())
    )


def test_checkpointing_does_not_repeat_the_last_matmul():
    inputs = layer_inputs(MLP, Draw(), ranks=(0, 0, 0))
    with mock.patch.object(passes, "STOCK_LINEAR", side_effect=passes.STOCK_LINEAR) as output:
        checkpoint(our_mlp, use_reentrant=False, **inputs).sum().backward()
    assert output.call_count == 3 + 2


@both
def test_checkpointed_values(ours, plain, shapes):
    assert_accurate(
        partial(checkpoint, ours, use_reentrant=False), plain, layer_inputs(shapes, Draw(torch.bfloat16))
    )


def test_a_parameter_changed_after_a_checkpointed_forward_is_an_error():
    inputs = {name: torch.nn.Parameter(x) for name, x in layer_inputs(MLP, Draw()).items()}
    expected = evaluate(our_mlp, inputs)
    torch.testing.assert_close(evaluate(partial(checkpoint, our_mlp, use_reentrant=False), inputs), expected)
    y = checkpoint(our_mlp, use_reentrant=False, **inputs)
    inputs["lora_b2"].detach().add_(1)
    with pytest.raises(RuntimeError, match="in-place"):
        y.sum().backward()


@both
def test_a_backward_pass_under_autocast(ours, plain, shapes):
    inputs = layer_inputs(shapes, Draw(), ranks=(0, 0, 0))
    expected = evaluate(ours, inputs)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(evaluate(ours, inputs), expected, rtol=0, atol=0)


@both
def test_a_small_device_loops_over_tiles_and_blocks(ours, plain, shapes, monkeypatch):
    small = dataclasses.replace(device.describe(torch.device(DEVICE)), max_programs=3, tile_elements=256)
    monkeypatch.setattr(device, "assumed", small)
    assert_accurate(ours, plain, layer_inputs(shapes, Draw(torch.bfloat16, tokens=13)))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_size_that_fills_the_gpu(rank, dtype, dropout):
    shapes = (2048, 2048), (512, 2048), (512, 2048)
    inputs = layer_inputs(shapes, Draw(dtype, tokens=4100), (rank,) * 3, torch.float32)
    assert_accurate(our_group, plain_group, inputs | {"options": ((dropout,) * 3,)})


def test_the_mlp_runs_each_kernel_once_and_refuses_a_double_backward():
    inputs = layer_inputs(MLP, Draw())
    leaves = [x for x in inputs.values() if needs_gradient(x)]
    with launches() as launched, torch.autocast(DEVICE, torch.bfloat16):
        torch.autograd.grad(our_mlp(**inputs).sum(), leaves)
    assert launched == {"swiglu_forward": 1, "swiglu_backward": 1}
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(our_mlp(**inputs).sum(), leaves, create_graph=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lora_a0", lambda a: a[:, 1:], "expected A of shape"),
        ("lora_b2", lambda b: b[1:], "B of shape"),
        ("lora_b2", lambda b: b.to("meta"), "share a device"),
    ],
)
def test_the_kernels_are_never_given_an_adapter_that_does_not_fit(name, change, message):
    inputs = layer_inputs(GROUP, Draw(torch.bfloat16))
    with pytest.raises(ValueError, match=message):
        our_group(**inputs | {name: change(inputs[name])})
