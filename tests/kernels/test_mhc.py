import pytest
import torch
from support import DEVICE, launches
from support.accuracy import assert_accurate
from support.ops import Draw
from support.ops.mhc import SITE, parameter_inputs, plain_coefficients, plain_site
from torch import nn
from torch.utils.checkpoint import checkpoint

from kernelgraft import kernels


def with_options(function, **options):
    return lambda **inputs: function(**inputs, **options)


@pytest.mark.parametrize("n", range(1, 9))
def test_any_number_of_streams(n):
    dtype = torch.bfloat16 if n % 2 else torch.float32
    inputs = parameter_inputs(Draw(dtype, width=40), n, torch.float32)
    assert_accurate(with_options(kernels.mhc_site, **SITE), with_options(plain_site, **SITE), inputs)


@pytest.mark.parametrize("iterations", [1, 20])
def test_the_gradient_is_that_of_the_unrolled_rounds(iterations):
    """With logits this far apart, 20 rounds do not converge, and the fixed point's gradient would differ."""
    inputs = parameter_inputs(Draw(), n=3)
    inputs["scale"].data *= 4
    options = {"iterations": iterations, "sinkhorn_eps": 0.0}
    res = kernels.mhc_coefficients(**inputs, **options)[2]
    assert (res.sum(-1) - 1).abs().max() > 0.01
    torch.testing.assert_close(res.sum(-2), torch.ones_like(res.sum(-2)))
    assert_accurate(
        *(with_options(f, **options) for f in (kernels.mhc_coefficients, plain_coefficients)), inputs
    )


@pytest.mark.parametrize("used", range(3), ids=["pre", "post", "res"])
def test_one_coefficient_alone(used):
    def only_used(coefficients):
        return lambda **inputs: coefficients(**inputs, iterations=2)[used]

    assert_accurate(
        only_used(kernels.mhc_coefficients), only_used(plain_coefficients), parameter_inputs(Draw())
    )


def test_a_sub_layer_that_ignores_its_input():
    def ignoring(site):
        return with_options(site, sublayer=torch.ones_like, iterations=2)

    assert_accurate(ignoring(kernels.mhc_site), ignoring(plain_site), parameter_inputs(Draw()))


def test_extreme_logits_stay_finite():
    inputs = parameter_inputs(Draw())
    inputs["bias"].data *= 200
    found = kernels.mhc_coefficients(**inputs)
    torch.testing.assert_close(found, plain_coefficients(**inputs))
    gradients = torch.autograd.grad(sum(part.square().sum() for part in found), list(inputs.values()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("transposed", "expected"), [(False, [2, 3, 4, 1]), (True, [4, 1, 2, 3])])
def test_orientation(transposed, expected):
    x = torch.arange(1.0, 5, device=DEVICE)[:, None].repeat(1, 8)
    cycle = torch.eye(4, device=DEVICE).roll(1, 1)
    y = kernels.mhc_post_residual(x, x[0], x.new_zeros(4), cycle, transposed=transposed)
    assert y[:, 0].tolist() == expected


def test_a_site_writes_the_streams_gradient_once_and_saves_no_copy_of_them():
    inputs = parameter_inputs(Draw(torch.bfloat16), dtype=torch.float32)
    x, saved = inputs["x"], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = kernels.mhc_site(sublayer=lambda h: h, **inputs)
    assert {t.data_ptr() for t in saved if t.shape[:2] == x.shape[:2] and t.numel() >= x.numel()} == {
        x.data_ptr()
    }
    with launches() as launched, torch.profiler.profile() as profile:
        y.backward(torch.ones_like(y))
    assert launched["mhc_stream_gradient"] == 1
    assert "aten::add" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_sub_layer_and_a_second_use_of_the_streams(reentrant):
    def using(site):
        def run(x, **parameters):
            def sublayer(h):
                return checkpoint(torch.sin, h, use_reentrant=reentrant)

            (site(x, sublayer, **parameters, iterations=2) * x).square().sum().backward()
            return [x.grad, *(p.grad for p in parameters.values())]

        return run(**parameter_inputs(Draw()))

    torch.testing.assert_close(using(kernels.mhc_site), using(plain_site), rtol=1e-4, atol=1e-3)


def test_autocast_keeps_float32_streams_and_gradients():
    inputs = parameter_inputs(Draw())
    linear = nn.Linear(48, 48, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = kernels.mhc_site(sublayer=linear, iterations=2, **inputs)
    y.sum().backward()
    assert {y.dtype, *(x.grad.dtype for x in inputs.values())} == {torch.float32}


def test_a_new_site_is_a_plain_residual():
    linear = nn.Linear(48, 48, device=DEVICE)
    site = kernels.MHCSite(linear, 48, streams=3, device=DEVICE)
    site.scale.data.zero_()
    x = Draw().rows()
    found = kernels.collapse_streams(site(kernels.expand_streams(x, 3)))
    # pre_eps and sinkhorn_eps are 1e-6 for each stream.
    torch.testing.assert_close(found, x + linear(x), rtol=0, atol=3e-5)
    assert list(site.state_dict()) == ["weight", "bias", "scale", "sublayer.weight", "sublayer.bias"]


def test_a_site_passes_arguments_in_and_further_results_out():
    site = kernels.MHCSite(lambda h, factor, *, note: (h * factor, note), 48, iterations=1, device=DEVICE)
    x = Draw().rows(4, 48)
    streams, note = site(x, 2.0, note="kept")
    parts = kernels.MHCCoefficients(48, iterations=1, device=DEVICE)
    parts.load_state_dict(site.state_dict())
    pre, post, res = parts(x)
    expected = kernels.MHCPostResidual()(x, 2 * kernels.MHCPreAggregate()(x, pre), post, res)
    torch.testing.assert_close(streams, expected)
    assert note == "kept"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 9, 8)}, "1 to 8 streams"),
        ({"weight": torch.ones(192, 24)}, r"weight of shape \(24, 192\)"),
        ({"bias": torch.ones(8)}, r"bias of shape \(24,\)"),
        ({"scale": torch.ones(2)}, r"scale of shape \(3,\)"),
        ({"iterations": 0}, "at least 1"),
        ({"sinkhorn_eps": -1}, "negative"),
        ({"sublayer": lambda h: h[..., :3]}, "sub-layer's output of shape"),
        ({"sublayer": lambda h: None}, "must return a tensor"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.mhc_site(**{"sublayer": torch.sin, "iterations": 1, **parameter_inputs(Draw()), **change})
