"""RMSNorm's forward-only forms."""

from functools import partial

import pytest
import torch
from support import DEVICE, DTYPES, launches, short_name
from support.accuracy import assert_accurate, in_float64
from support.ops import Draw
from support.ops.serving import FP8, our_serving, plain_serving, serving_inputs

from kernelgraft import kernels
from kernelgraft.kernels.runtime import device

E4M3 = torch.float8_e4m3fn
SCALES = {"input_scale": 0.75, "output_scale": 0.125}
every_fp8 = pytest.mark.parametrize("dtype", FP8, ids=short_name)


def on_device(scales):
    return {name: torch.tensor(value, device=DEVICE) for name, value in scales.items()}


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.cpu().float(), theirs.cpu().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("width", [3, 257, 1024, 40000])
def test_scales_against_float64(dtype, residual, width):
    inputs = serving_inputs(Draw(dtype, tokens=2, width=width), residual)
    options = {"input_scale": 0.3, "output_scale": 1.7, "zero_centered": width == 257}
    with launches() as launched:
        assert_accurate(partial(our_serving, **options), partial(plain_serving, **options), inputs)
    assert launched == {"norm_serving": 1}


def test_tensors_as_scales_give_what_numbers_give():
    inputs = serving_inputs(Draw())
    assert_same(our_serving(**inputs, **on_device(SCALES)), our_serving(**inputs, **SCALES))


def test_the_cpu_reference():
    inputs = in_float64(serving_inputs(Draw(device="cpu")))
    expected = plain_serving(**inputs, **SCALES)
    with device.reference_only(), launches() as launched:
        torch.testing.assert_close(our_serving(**inputs, **SCALES), expected)
        y, summed = our_serving(
            **inputs, input_scale=torch.tensor([0.75]), output_scale=1e-3, output_dtype=E4M3,
            update_residual=True,
        )  # fmt: skip
    assert_same([y], [(expected[0] * 125).clamp(-448, 448).to(E4M3)])
    assert summed is inputs["residual"] and not launched
    torch.testing.assert_close(summed, expected[1])


@every_fp8
def test_fp8_is_the_nearest_value_to_float64(dtype):
    largest, inputs = torch.finfo(dtype).max, serving_inputs(Draw(width=1024))
    scales = {"input_scale": 0.3, "output_scale": 4 / largest}
    exact = plain_serving(**in_float64(inputs), **scales)[0].cpu()
    assert (exact.abs() > largest).any()
    exact = exact.clamp(-largest, largest)
    y = our_serving(**inputs, **scales, output_dtype=dtype)[0].cpu()
    assert y.dtype == dtype
    # Float32's own error may tip a near-tie. It is relative to the terms of the sum, which may cancel.
    slack = 8 * torch.finfo(torch.float32).eps * (exact.abs() + exact.std())
    assert ((y.double() - exact).abs() <= (exact.to(dtype).double() - exact).abs() + slack).all()


@every_fp8
def test_every_fp8_value_tie_and_neighbour_rounds_as_in_pytorch(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    finite = codes[codes.isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    special = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, -1e30, 1e-30, -1e-30])
    values = torch.cat([finite, ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1]), special])
    # Ones stay ones, so the weight is the result. A power of two as the width keeps the mean exact.
    weight = torch.nn.functional.pad(values, (0, 1024 - len(values))).to(DEVICE)
    unrounded = kernels.rms_norm(torch.ones_like(weight), weight, 0.0, input_scale=1.0).cpu()
    torch.testing.assert_close(unrounded, weight.cpu(), equal_nan=True)
    largest = torch.finfo(dtype).max
    y = kernels.rms_norm(torch.ones_like(weight), weight, 0.0, output_dtype=dtype)
    assert_same([y], [unrounded.clamp(-largest, largest).to(dtype)])


@pytest.mark.parametrize("dtype", [*FP8, torch.float16], ids=short_name)
def test_nan_stays_nan_and_the_rest_saturates(dtype):
    inputs = serving_inputs(Draw(batch=1, tokens=2))
    inputs["x"][0, 0, 0] = float("nan")
    y = our_serving(**inputs, output_scale=1e-12, output_dtype=dtype)[0].cpu().float()
    assert y[0, 0].isnan().all()
    assert (y[0, 1].abs() == torch.finfo(dtype).max).all()


def test_nothing_is_overwritten_unless_asked():
    inputs = serving_inputs(Draw())
    our_serving(**inputs, **SCALES, output_dtype=E4M3)
    assert_same(inputs.values(), serving_inputs(Draw()).values())


LAYOUTS = {
    "dense": lambda buffer: buffer.flatten()[: buffer.numel() // 2].view(2, 3, -1),
    "inside wider rows": lambda buffer: buffer[..., 1 : 1 + buffer.shape[-1] // 2],
    "every other column": lambda buffer: buffer[..., ::2],
    "transposed": lambda buffer: buffer.view(3, 2, -1)[..., : buffer.shape[-1] // 2].transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [48, 20000])
def test_a_buffer_and_the_residual_are_filled_and_nothing_around_them(layout, width):
    inputs = serving_inputs(Draw(torch.bfloat16, tokens=3, width=width))
    expected = our_serving(**inputs, **SCALES, output_dtype=E4M3)
    buffers = [torch.full((2, 3, 2 * width), 7.0, device=DEVICE).to(y.dtype) for y in expected]
    wanted = [buffer.clone() for buffer in buffers]
    for buffer, y in zip(wanted, expected, strict=True):
        LAYOUTS[layout](buffer).copy_(y)
    out, residual = map(LAYOUTS[layout], buffers)
    inputs["residual"] = residual.copy_(inputs["residual"])
    y, summed = our_serving(**inputs, **SCALES, out=out, update_residual=True)
    assert y is out and summed is residual
    # Another alignment sums a row in another order, which may tip a rounding.
    assert (buffers[0].float() != wanted[0].float()).float().mean() < 1e-3
    assert_same(buffers[1:], wanted[1:])


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("width", [48, 20000])
def test_out_may_overlap_the_input(shift, width):
    rows = Draw().constant(8, width)
    x = rows[:7]
    expected = kernels.rms_norm(x, input_scale=2)
    assert_same([kernels.rms_norm(x, input_scale=2, out=rows[shift : shift + 7])], [expected])


def test_a_residual_in_place_keeps_its_dtype():
    draw = Draw()
    x, residual = draw.constant(4, 48), draw.constant(4, 48, dtype=torch.bfloat16)
    expected = (x + residual).bfloat16()
    y, _ = kernels.add_rms_norm(x, residual, update_residual=True)
    assert_same([residual], [expected])
    torch.testing.assert_close(y, kernels.rms_norm(expected.float()))


def test_no_rows():
    y, summed = our_serving(**serving_inputs(Draw(tokens=0)), output_dtype=E4M3)
    assert y.shape == summed.shape == (2, 0, 48)


@pytest.mark.parametrize(
    "options", [{"input_scale": 2}, {"output_scale": 2}, {"output_dtype": E4M3}, {"update_residual": True}]
)
@pytest.mark.parametrize("name", ["x", "residual", "weight"])
def test_asking_for_a_gradient_is_an_error(options, name):
    inputs = serving_inputs(Draw())
    inputs[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"forward only, but {name} wants a gradient"):
        our_serving(**inputs, **options)
    assert_same([inputs["residual"].detach()], [serving_inputs(Draw())["residual"]])
    with torch.inference_mode():
        assert not our_serving(**inputs, **options)[0].requires_grad


@pytest.mark.parametrize("written", ["out", "residual"])
def test_a_backward_pass_notices_that_its_saved_tensor_was_overwritten(written):
    inputs = serving_inputs(Draw())
    inputs["out"] = torch.ones_like(inputs["x"])
    loss = (Draw().rows() * inputs[written]).sum()
    our_serving(**inputs, update_residual=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda x: {"input_scale": x}, ValueError, "input_scale must have one element"),
        (lambda x: {"output_scale": 0}, ValueError, "output_scale must be positive"),
        (lambda x: {"output_scale": "1"}, TypeError, "a number or a tensor"),
        (lambda x: {"output_scale": torch.ones((), device="meta")}, ValueError, "share a device"),
        (lambda x: {"out": x[:1]}, ValueError, "out of shape"),
        (lambda x: {"out": x.to("meta")}, ValueError, "out must be on"),
        (lambda x: {"out": x.int()}, TypeError, "must be float32, bfloat16, float16 or fp8"),
        (lambda x: {"out": x.half(), "output_dtype": E4M3}, TypeError, "but out is torch.float16"),
        (lambda x: {"out": x, "update_residual": True}, ValueError, "out cannot be the residual"),
    ],
)
def test_the_error_names_the_cause(options, error, message):
    inputs = serving_inputs(Draw())
    with pytest.raises(error, match=message):
        our_serving(**inputs, **options(inputs["residual"]))


@pytest.mark.parametrize("in_place", [False, True])
def test_compile_traces_through(in_place):
    def call(inputs, out, scale):
        options = {"out": out, "update_residual": True} if in_place else {"output_dtype": E4M3}
        return our_serving(**inputs, input_scale=0.75, output_scale=scale, **options)

    def results(function):
        inputs = serving_inputs(Draw())
        out = torch.zeros_like(inputs["x"]).to(E4M3)
        return *function(inputs, out, torch.tensor(0.125, device=DEVICE)), out, inputs["residual"]

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    with launches() as launched:
        found = results(compiled)
    assert launched == {"norm_serving": 1}
    assert_same(found, results(call))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2], ids=short_name)
def test_many_rows_in_place(dtype):
    inputs = serving_inputs(Draw(torch.bfloat16, tokens=1500, width=4096))
    assert_accurate(partial(our_serving, **SCALES), partial(plain_serving, **SCALES), inputs)
    expected = our_serving(**inputs, **SCALES, output_dtype=dtype)
    assert_same(our_serving(**inputs, **SCALES, output_dtype=dtype, update_residual=True), expected)


@pytest.mark.gpu
@pytest.mark.longest
def test_a_cuda_graph_replays_with_new_values_and_scales():
    draw = Draw(torch.bfloat16, width=4096)
    held = serving_inputs(draw) | on_device(SCALES)
    out = torch.empty_like(held["x"], dtype=E4M3)
    our_serving(**held, out=out, update_residual=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), launches() as launched:
        our_serving(**held, out=out, update_residual=True)
    assert launched == {"norm_serving": 1}
    for scale in (0.5, 0.01):
        fresh = serving_inputs(draw) | on_device(dict.fromkeys(SCALES, scale))
        for name, value in fresh.items():
            held[name].copy_(value)
        graph.replay()
        assert_same((out, held["residual"]), our_serving(**fresh, output_dtype=E4M3))
