"""The experts' grouped matmuls, beyond what the table of ops checks."""

import dataclasses
import functools
import itertools

import pytest
import torch
from support import DEVICE, DTYPES, ON_GPU, launches, short_name
from support.accuracy import assert_accurate, evaluate, in_float64
from support.models import slow_unless
from support.ops import OPS, Draw
from support.ops.experts import experts_inputs, in_pairs, our_experts, plain_experts

from kernelgraft.kernels.ops.experts import layout
from kernelgraft.kernels.ops.experts.routing import route
from kernelgraft.kernels.runtime import device

FORMS = [op for op in OPS if op.name.startswith("experts")]


def assert_accurate_experts(inputs):
    assert_accurate(our_experts, plain_experts, inputs)


def assume(monkeypatch, **limits):
    monkeypatch.setattr(
        device, "assumed", dataclasses.replace(device.describe(torch.device(DEVICE)), **limits)
    )


@pytest.mark.parametrize("sizes", [(0, 0, 0), (0, 0, 1), (16, 0, 32), (17, 15, 0)], ids=str)
def test_experts_with_no_rows_and_with_whole_tiles(sizes, monkeypatch):
    """The rest of the 51 rows are of no expert."""
    if not ON_GPU:
        assume(monkeypatch, tile_elements=4096)
    inputs = experts_inputs(Draw(batch=1, tokens=17), inner=24, ranks=(2, 0), bias=True)
    names = torch.arange(4).repeat_interleave(torch.tensor([*sizes, 51 - sum(sizes)]))
    inputs["choices"] = names[torch.randperm(51)].view(17, 3).to(DEVICE)
    if any(sizes):
        assert_accurate_experts(inputs)
    else:
        assert not any(value.any() for value in evaluate(our_experts, inputs).values())


@pytest.mark.parametrize(("tokens", "k", "experts"), [(0, 2, 3), (1, 8, 512), (70, 9, 5)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_routing_in_one_launch_is_the_sorts(tokens, k, experts, dtype):
    choices = (Draw().integers(experts + 4, k, tokens) - 2).to(dtype).T
    with launches() as launched:
        counted = route("test", choices, experts, decoding=True)
    assert launched == {"experts_route": 1}
    torch.testing.assert_close(counted, route("test", choices, experts), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [1, slow_unless(False, 12), slow_unless(False, 60)])
def test_decoding_takes_tiles_of_its_own_and_training_does_not(tokens, monkeypatch):
    asked, fitted = [], layout._fitted
    monkeypatch.setattr(layout, "_fitted", lambda *given: asked.append(given[1]) or fitted(*given))
    inputs = experts_inputs(Draw(torch.bfloat16, 1, tokens), ranks=(4, 4), bias=True)
    with launches() as launched:
        our_experts(**inputs)
    assert not launched["experts_route"] and not set(asked) & set(layout.DECODING.values())
    asked.clear()
    with launches() as launched:
        assert_accurate(
            torch.no_grad()(our_experts), plain_experts, {n: x.detach() for n, x in inputs.items()}
        )
    assert launched["experts_route"] and len(set(asked)) == 1 and asked[0] in layout.DECODING.values()


def test_rows_that_nobody_wrote_reach_no_result(monkeypatch):
    empty = torch.Tensor.new_empty

    def poisoned(like, *args, **kwargs):
        made = empty(like, *args, **kwargs)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert_accurate_experts(experts_inputs(Draw(), ranks=(4, 4), bias=True))


@pytest.mark.parametrize("rank", [1, slow_unless(False, 64), 136])
def test_ranks_below_and_beyond_a_step_of_the_sum(rank):
    assert_accurate_experts(experts_inputs(Draw(torch.bfloat16), ranks=(rank, rank)))


def test_a_clamp():
    """In 16 bits, the few values that round across the limit would decide the error."""
    assert_accurate(*in_pairs(limit=1.5), experts_inputs(Draw(), bias=True))


def test_the_reference_has_second_derivatives():
    inputs = in_float64(experts_inputs(Draw(tokens=2, width=3, device="cpu"), inner=2, ranks=(1, 0)))
    names = ("x", "up", "up_a", "down")
    with device.reference_only():
        assert torch.autograd.gradgradcheck(
            lambda *given: our_experts(**inputs | dict(zip(names, given, strict=True))),
            [inputs[name] for name in names],
            fast_mode=True,
        )


def test_the_output_of_the_last_layer_is_not_saved():
    inputs, saved = experts_inputs(Draw(width=40), ranks=(4, 4)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        our_experts(**inputs)
    rows = inputs["choices"].numel()
    # The first layer's output, and its adapter's narrow matmul.
    assert sorted(shape[1] for shape in saved if len(shape) == 2 and shape[0] == rows) == [4, 144]


@pytest.mark.parametrize(
    ("preferred", "transposed"),
    [
        slow_unless(len(set(preferred)) == 1 and preferred[0], preferred, transposed)
        for preferred in itertools.product((True, False), repeat=3)
        for transposed in (False, True)
    ],
    ids=str,
)
def test_each_matmul_may_be_pytorchs(preferred, transposed, monkeypatch):
    if ON_GPU and not device.describe(torch.device(DEVICE)).grouped_bf16:
        pytest.skip("PyTorch's grouped matmul is a loop on this GPU")
    assume(monkeypatch, grouped_bf16=True, own_matmuls=True)
    monkeypatch.setattr(layout, "BY_PYTORCH", layout.Preference(*preferred, narrowest=8))
    with launches() as launched:
        assert_accurate_experts(experts_inputs(Draw(torch.bfloat16), transposed=transposed))
    from_tokens, from_rows, weight_gradient = preferred
    assert launched["experts_matmul"] == 2 * (not from_tokens) + 2 * (not from_rows)
    assert launched["experts_gradient"] == 2 * (not weight_gradient)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_compile_traces_through_pytorchs_matmuls(transposed, monkeypatch):
    if not ON_GPU:
        assume(monkeypatch, grouped_bf16=True)
    torch.compiler.reset()
    compiled = torch.compile(our_experts, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    inputs = experts_inputs(Draw(torch.bfloat16, width=256), inner=256, transposed=transposed)
    assert_accurate(compiled, plain_experts, inputs)


@pytest.mark.parametrize("obstacle", ["float16", "an odd width", "a misaligned weight", "an adapter"])
def test_what_pytorchs_kernel_cannot_take_is_ours(obstacle, monkeypatch):
    assume(monkeypatch, grouped_bf16=True, own_matmuls=True)
    monkeypatch.setattr(layout, "BY_PYTORCH", layout.Preference(True, True, True, narrowest=8))
    monkeypatch.delattr(torch.nn.functional, "grouped_mm")
    dtype = torch.float16 if obstacle == "float16" else torch.bfloat16
    draw = Draw(dtype, width=44 if obstacle == "an odd width" else 48)
    inputs = experts_inputs(draw, ranks=(2, 2) if obstacle == "an adapter" else (0, 0))
    for name in ("up", "down") if obstacle == "a misaligned weight" else ():
        weight = inputs[name].detach()
        inputs[name] = torch.cat((weight.new_zeros(1), weight.flatten()))[1:].view_as(weight).requires_grad_()
    # cuBLAS need not take such an address either.
    assert_accurate(
        our_experts, lambda **named: plain_experts(**{n: x.clone() for n, x in named.items()}), inputs
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("up", "a weight"),
        ("up_bias", "a bias"),
        ("down_a", "A"),
        ("weights", "weights"),
        ("choices", "choices"),
    ],
)
def test_a_wrong_shape_is_refused(name, message):
    inputs = experts_inputs(Draw(), ranks=(2, 2), bias=True)
    with pytest.raises(ValueError, match=f"expected {message} of shape"):
        our_experts(**inputs | {name: inputs[name][1:]})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize(
    "form",
    [{}, {"ranks": (16, 16), "adapter_dtype": torch.float32}, {"bias": True, "transposed": True}],
    ids=["bare", "adapted", "biased"],
)
def test_widths_that_no_tile_divides(form, dtype):
    assert_accurate_experts(experts_inputs(Draw(dtype, tokens=700, width=2688), 9, inner=1856, **form))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=short_name)
def test_many_experts_with_few_rows_each(dtype):
    assert_accurate_experts(experts_inputs(Draw(dtype, tokens=100, width=256), 160, inner=256, ranks=(0, 8)))


@pytest.mark.gpu
@pytest.mark.parametrize("op", FORMS, ids=repr)
def test_a_captured_graph_follows_new_choices(op):
    inputs = op.inputs(Draw(torch.float16, tokens=200))
    run = functools.partial(evaluate, op.ours, inputs, lambda y, _: y.detach())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    inputs["choices"].add_(1)
    graph.replay()
    torch.testing.assert_close(replayed, run(), rtol=0, atol=0)
