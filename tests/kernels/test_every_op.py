"""The kernel contract, checked for each row of the table of ops."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, ON_GPU, launches, short_name
from support.accuracy import (
    evaluate,
    in_float64,
    incoming_gradient,
    needs_gradient,
    outputs_of,
)
from support.models import slow_unless
from support.ops import MAIN_OPS, OPS, Draw

from kernelgraft.kernels.runtime import device

every_op = pytest.mark.parametrize("op", OPS, ids=repr)
main_ops = pytest.mark.parametrize("op", MAIN_OPS, ids=repr)


def tensors_in(inputs):
    return {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_values_and_gradients(op, dtype):
    with launches() as launched:
        op.assert_accurate(op.inputs(Draw(dtype)))
    assert set(op.kernels) <= set(launched)
    on_tensor_cores = dtype != torch.float32 and not device.has_slow_dots(torch.device(DEVICE))
    for kernel in op.kernels_in_16_bits:
        assert (kernel in launched) == on_tensor_cores, kernel


@pytest.mark.parametrize("op", [op for op in OPS if op.has_reference], ids=repr)
def test_the_cpu_reference(op):
    inputs = in_float64(op.inputs(Draw(device="cpu")))
    with device.reference_only(), launches() as launched:
        torch.testing.assert_close(evaluate(op.ours, inputs), evaluate(op.plain, inputs))
    assert not launched


@pytest.mark.parametrize(("op", "width"), [(op, w) for op in OPS for w in (3, 257, *op.widths)], ids=repr)
def test_awkward_widths(op, width):
    op.assert_accurate(op.inputs(Draw(tokens=5, width=width)))


@pytest.mark.gpu
@every_op
def test_a_size_that_fills_the_gpu(op):
    op.assert_accurate(op.inputs(Draw(torch.bfloat16, tokens=op.many_tokens, width=2048)))


@pytest.mark.parametrize(
    "op", [slow_unless("recurrence_prepare" not in op.kernels, op) for op in MAIN_OPS], ids=repr
)
@given(batch=st.integers(1, 3), tokens=st.integers(2, 40))
def test_any_number_of_rows(op, batch, tokens):
    op.assert_accurate(op.inputs(Draw(batch=batch, tokens=tokens)))


@main_ops
def test_no_rows(op):
    inputs = op.inputs(Draw(batch=2, tokens=0))
    torch.testing.assert_close(evaluate(op.ours, inputs), evaluate(op.plain, inputs), equal_nan=True)


@main_ops
def test_a_small_device_loops_over_tiles_and_blocks(op, monkeypatch):
    real = device.describe(torch.device(DEVICE))
    small = dataclasses.replace(
        real, cores=2, max_programs=3, max_block=32, tile_elements=256, buffer_bytes=None
    )
    monkeypatch.setattr(device, "assumed", small)
    op.assert_accurate(op.inputs(Draw(tokens=13)))


def every_other_column(x):
    return torch.stack((x, torch.full_like(x, 7)), -1)[..., 0]


def transposed_in_memory(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def inside_wider_rows(x):
    return torch.nn.functional.pad(x, (1, 2), value=7)[..., 1:-2]


@main_ops
@pytest.mark.parametrize("layout", [every_other_column, transposed_in_memory, inside_wider_rows])
def test_views(op, layout):
    inputs = op.inputs(Draw())
    for name, x in tensors_in(inputs).items():
        inputs[name] = layout(x.detach()).requires_grad_(x.requires_grad)

    def gradient(y, position):
        return layout(incoming_gradient(y, position)) if y.ndim else incoming_gradient(y, position)

    op.assert_accurate(inputs, gradient)


@main_ops
def test_an_expanded_gradient(op):
    """What `y.sum().backward()` sends. It varies along one dimension, or a norm's result would be zero."""

    def gradient(y, position):
        return incoming_gradient(y[(0,) * (y.ndim - 1)], position).expand(y.shape)

    op.assert_accurate(op.inputs(Draw()), gradient)


@main_ops
def test_nothing_is_overwritten_and_a_second_backward_agrees(op):
    inputs = op.inputs(Draw())
    outputs = outputs_of(op.ours, inputs)
    incoming = [incoming_gradient(y, position) for position, y in enumerate(outputs)]
    watched = [*tensors_in(inputs).values(), *outputs, *incoming]
    copies = [x.detach().clone() for x in watched]
    leaves = [x for x in inputs.values() if needs_gradient(x)]

    first = torch.autograd.grad(outputs, leaves, incoming, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(outputs, leaves, incoming)

    assert all(torch.equal(now, then) for now, then in zip([*watched, *first], [*copies, *kept], strict=True))
    torch.testing.assert_close(second, first)
    assert_identical(tensors_in(inputs), tensors_in(op.inputs(Draw())))


@main_ops
def test_double_backward_raises(op):
    inputs = op.inputs(Draw())
    leaves = [x for x in inputs.values() if needs_gradient(x)]
    total = sum(y.sum() for y in outputs_of(op.ours, inputs))
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(total, leaves, create_graph=True)


@main_ops
def test_each_gradient_alone(op):
    names = [name for name, x in op.inputs(Draw()).items() if needs_gradient(x)]
    for wanted in names:
        inputs = op.inputs(Draw())
        for name in names:
            inputs[name].requires_grad_(name == wanted)
        op.assert_accurate(inputs)


@main_ops
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(op, mode):
    inputs = op.inputs(Draw())
    expected = outputs_of(op.ours, inputs)
    with mode():
        torch.testing.assert_close(outputs_of(op.ours, inputs), expected)


@main_ops
def test_the_same_input_gives_the_same_bits(op):
    inputs = op.inputs(Draw(torch.bfloat16, tokens=600 if ON_GPU else 9))
    assert_identical(evaluate(op.ours, inputs), evaluate(op.ours, inputs))


@pytest.mark.gpu
@main_ops
def test_a_busy_gpu_gives_the_same_bits(op):
    """A race shows only while several programs share a core, in loops of many steps."""
    inputs = op.inputs(Draw(torch.bfloat16, batch=1, tokens=min(2048, 2 * op.many_tokens), width=4096))
    first = evaluate(op.ours, inputs)
    for _ in range(5):
        assert_identical(evaluate(op.ours, inputs), first)


@main_ops
def test_nan_stays_nan(op):
    inputs = op.inputs(Draw())
    first = next(iter(inputs.values()))
    first.data[(0,) * first.ndim] = float("nan")
    ours, plain = outputs_of(op.ours, inputs), outputs_of(op.plain, inputs)
    assert any(y.isnan().any() for y in plain)
    for got, expected in zip(ours, plain, strict=True):
        assert got.isnan()[expected.isnan()].all()


@pytest.mark.parametrize("op", [op for op in MAIN_OPS if op.compiles], ids=repr)
def test_compile_traces_through(op):
    torch.compiler.reset()
    inputs = op.inputs(Draw())
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **named: op.ours(**named), fullgraph=True, backend=backend)
    with launches() as launched:
        dataclasses.replace(op, ours=compiled).assert_accurate(inputs)
    assert op.kernels[0] in launched


@pytest.mark.gpu
@main_ops
def test_a_side_stream(op):
    expected = evaluate(op.ours, op.inputs(Draw()))
    inputs = op.inputs(Draw())
    first = next(iter(inputs.values()))
    values = first.detach().clone()
    first.data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run during the sleep, and see the zeros.
        torch.cuda._sleep(50_000_000)
        first.data.copy_(values)
        results = evaluate(op.ours, inputs)
    torch.cuda.synchronize()
    assert_identical(results, expected)


@pytest.mark.gpu(count=2)
@main_ops
def test_a_tensor_on_a_gpu_that_is_not_current(op):
    with torch.cuda.device(0):
        op.assert_accurate(op.inputs(Draw(device="cuda:1")))
