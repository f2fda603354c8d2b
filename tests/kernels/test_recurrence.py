"""The chunked kernels against the token-by-token recurrence in float64."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU, launches, short_name
from support.accuracy import assert_accurate, evaluate, in_float64, relative_error
from support.ops import Draw
from support.ops.linear_attention import (
    MAMBA2_ROUNDINGS,
    OUR_MAMBA2,
    OUR_RULE,
    PLAIN_MAMBA2,
    PLAIN_RULE,
    RULE_ROUNDINGS,
    conv_inputs,
    delta_inputs,
    kda_inputs,
    mamba2_inputs,
    plain_conv,
    recurrence,
)

from kernelgraft import kernels
from kernelgraft.kernels.ops.recurrence import segments
from kernelgraft.kernels.runtime import device


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    ours: Callable
    by_tokens: Callable
    inputs: Callable
    roundings: int

    def __repr__(self):
        return self.name

    def plain(self, **inputs):
        """The truth is the recurrence. The normal error is that of chunks, as the unpatched model has."""
        if inputs.get("v", inputs.get("x")).dtype == torch.float64:
            return self.by_tokens(**inputs)
        with device.reference_only():
            on_cpu = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
            return [y.to(DEVICE) for y in self.ours(**on_cpu)]

    def assert_accurate(self, inputs):
        assert_accurate(self.ours, self.plain, inputs, roundings=self.roundings)


DELTA = Form("delta rule", OUR_RULE, PLAIN_RULE, delta_inputs, RULE_ROUNDINGS)
KDA = Form("KDA", OUR_RULE, PLAIN_RULE, kda_inputs, RULE_ROUNDINGS)
MAMBA2 = Form("Mamba-2", OUR_MAMBA2, PLAIN_MAMBA2, mamba2_inputs, MAMBA2_ROUNDINGS)
every_form = pytest.mark.parametrize("form", [DELTA, KDA, MAMBA2], ids=repr)
both_rules = pytest.mark.parametrize("form", [DELTA, KDA], ids=repr)


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize(("key", "value"), [(64, 64), (100, 100), (128, 128), (128, 64)])
@pytest.mark.slow
def test_every_gradient_at_the_sizes_that_hopper_miscompiles(key, value, dtype, form):
    draw = Draw(dtype, batch=2, tokens=200 if ON_GPU else 70)
    form.assert_accurate(form.inputs(draw, everything=key == 100, key=key, value=value))


@every_form
@pytest.mark.parametrize(("key", "value", "group"), [(256, 40, 1), (24, 300, 3)])
def test_other_head_sizes_and_groups(key, value, group, form):
    form.assert_accurate(form.inputs(Draw(torch.bfloat16, 1, 70), key=key, value=value, group=group))


def with_gates(form, draw, strong_until):
    """Each token leaves e⁻²⁰ of the state up to there, and all or nearly all of it afterwards."""
    inputs = form.inputs(draw, **{"key": 128} if ON_GPU else {})
    inputs["document_starts"].zero_()
    if form is MAMBA2:
        inputs["A"].data[:] = -10 if strong_until else 0
        if strong_until:
            inputs["dt"].data[:, :strong_until], inputs["dt"].data[:, strong_until:] = 2, -8
            inputs["dt_bias"].data.zero_()
        return inputs | {"dt_limit": (0.0, torch.inf)}
    inputs["g"].data[:, :strong_until], inputs["g"].data[:, strong_until:] = -20, 0
    return inputs


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("strong_until", [0, 65, 30], ids=["no decay", "strong decay", "strong, then none"])
def test_gate_extremes(strong_until, dtype, form):
    form.assert_accurate(with_gates(form, Draw(dtype, batch=1, tokens=65), strong_until))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short_name)
def test_channels_that_decay_at_every_rate(dtype):
    draw = Draw(dtype, batch=1, tokens=130)
    inputs = kda_inputs(draw, key=128 if ON_GPU else 24)
    inputs["g"].data[:] = -(3 * draw.constant(*inputs["g"].shape, shift=-0.5).float()).exp().clamp(max=300)
    KDA.assert_accurate(inputs)


@every_form
def test_a_strong_decay_keeps_its_tiny_gradient(form):
    """Going through the running sum of the gates, as autograd does, buries this gradient in rounding."""
    inputs, name = (
        with_gates(form, Draw(torch.bfloat16, batch=1, tokens=65), 65),
        "A" if form is MAMBA2 else "g",
    )
    runs = (form.ours, inputs), (form.by_tokens, in_float64(inputs))
    found, truth = (evaluate(*run)[f"gradient of {name}"] for run in runs)
    assert 0 < truth.abs().max() < 1e-5
    assert relative_error(found, truth) <= torch.finfo(torch.bfloat16).eps


@pytest.fixture
def in_three_segments(monkeypatch):
    monkeypatch.setattr(segments, "SPLITTING", segments.Splitting(2**20, fewest_chunks=1, most_segments=3))


@every_form
@pytest.mark.parametrize(
    ("starts", "dtype"),
    [((), torch.float32), ((), torch.bfloat16), ((0, 70, 127, 255), torch.float32), ((128,), torch.float32)],
    ids=str,
)
def test_segments_hand_their_states_on(starts, dtype, form, in_three_segments):
    """The decay is so weak that the first state reaches the last token."""
    inputs = form.inputs(Draw(dtype, batch=1, tokens=330), decay=0.002)
    inputs["document_starts"].zero_()[0, list(starts)] = True
    if form is not MAMBA2:
        inputs["beta"].data /= 8
    with launches() as launched:
        form.assert_accurate(inputs)
    assert (launched["recurrence_scan_forward"], launched["recurrence_scan_backward"]) == (3, 2)


@every_form
def test_segments_of_a_batch_without_states_and_with_an_empty_one(form, in_three_segments):
    inputs = form.inputs(Draw(tokens=200, width=16), everything=False, decay=0.002, group=1)
    assert_accurate(lambda **named: form.ours(**named)[0], lambda **named: form.plain(**named)[0], inputs)


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("packed", [False, True])
def test_a_long_row_is_split_by_itself(packed, form):
    draw = Draw(torch.bfloat16, batch=1, tokens=1700, width=256)
    inputs = form.inputs(draw, decay=0.002)
    inputs["document_starts"] = draw.integers(300 if packed else 2**30, 1, 1700) == 0
    with launches() as launched:
        form.assert_accurate(inputs)
    assert launched["recurrence_scan_backward"] == 2


@both_rules
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("beta", [0.3, 1.0])
def test_repeated_keys_without_decay(beta, dtype, form):
    inputs = form.inputs(Draw(dtype, batch=1, tokens=130))
    inputs["document_starts"].zero_()
    inputs["k"].data[:] = inputs["k"].data[:, :1].clone()
    inputs["g"].data[:] = 0
    inputs["beta"].data[:] = beta
    form.assert_accurate(inputs)


@both_rules
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize("period", [1, 2])
def test_the_roundings_of_a_run_of_equal_tokens_do_not_add_up(period, dtype, form):
    inputs = form.inputs(Draw(dtype, batch=3, tokens=64), everything=False, key=64, value=64, decay=0.02)
    form.assert_accurate({name: x.detach()[:, torch.arange(64) % period] for name, x in inputs.items()})


@both_rules
def test_without_the_norm(form):
    inputs = form.inputs(Draw(tokens=70))
    inputs["k"].data /= 8
    assert_accurate(*(partial(rule, normalize=False, scale=0.7) for rule in (OUR_RULE, form.plain)), inputs)


@both_rules
def test_float32_gates_and_state_beside_bf16_heads(form):
    inputs = form.inputs(Draw(torch.bfloat16, tokens=70))
    for name in ("g", "initial_state"):
        inputs[name] = inputs[name].detach().float().requires_grad_()
    found, truth = evaluate(kernels.gated_delta_rule, inputs), evaluate(recurrence, in_float64(inputs))
    for name in ("output 1", "gradient of g", "gradient of initial_state"):
        assert found[name].dtype == torch.float32
        assert relative_error(found[name], truth[name]) <= torch.finfo(torch.bfloat16).eps, name


@both_rules
def test_zero_keys_and_queries_as_padding_gives(form):
    inputs = form.inputs(Draw(torch.float16, tokens=20))
    for name in "qkv":
        inputs[name].data[:, :5] = 0
    inputs["initial_state"].data.zero_()
    form.assert_accurate(inputs)


@every_form
def test_a_sequence_in_two_pieces(form):
    inputs = form.inputs(Draw(tokens=80))
    options = {name: inputs.pop(name) for name in ("dt_softplus", "dt_limit") if name in inputs}
    layer = (kernels.Mamba2Scan if form is MAMBA2 else kernels.GatedDeltaRule)(**options)
    state, pieces = inputs.pop("initial_state"), []
    whole = form.ours(**inputs, **options, initial_state=state)
    for tokens in (slice(0, 79), slice(79, 80)):
        piece = {name: x[:, tokens] if x.ndim > 1 else x for name, x in inputs.items()}
        output, state = layer(**piece, initial_state=state)
        pieces.append(output)
    torch.testing.assert_close((torch.cat(pieces, 1), state), whole)


def without_its_state(form):
    return lambda **inputs: form.ours(**inputs)[0], lambda **inputs: form.plain(**inputs)[0], form.inputs


@pytest.mark.parametrize(
    ("ours", "alone", "make"),
    [*map(without_its_state, (DELTA, KDA, MAMBA2)), (kernels.causal_conv1d, plain_conv, conv_inputs)],
    ids=["delta rule", "KDA", "Mamba-2", "convolution"],
)
def test_packed_documents_equal_separate_runs(ours, alone, make):
    lengths = [1, 3, 65]
    inputs = make(Draw(batch=1, tokens=69))
    inputs["document_starts"] = torch.isin(torch.arange(69), torch.tensor([0, 1, 4]))[None].to(DEVICE)
    inputs.pop("initial_state", None)

    def separately(document_starts, **tensors):
        if next(iter(tensors.values())).dtype != torch.float64:
            return alone(document_starts=document_starts, **tensors)

        def document(index):
            return {
                name: x.split(lengths, 1)[index] if getattr(x, "ndim", 0) > 2 else x
                for name, x in tensors.items()
            }

        return torch.cat([alone(**document(index)) for index in range(3)], 1)

    # Separate runs are the truth, and plain PyTorch on the packed row shows what error is normal.
    assert_accurate(ours, separately, inputs)


def assert_nan_does_not_reach(elsewhere, op, inputs, name, place):
    """A NaN at `place` in the input `name` changes no output or token's gradient `elsewhere`."""
    clean = evaluate(op, inputs)
    inputs[name].data[place] = torch.nan
    found = evaluate(op, inputs)
    assert found["output 0"][place].isnan().any()
    for key in (key for key, x in clean.items() if x.ndim > 2):
        assert torch.equal(found[key][elsewhere], clean[key][elsewhere]), key


both_paths = pytest.mark.parametrize("path", [nullcontext, device.reference_only], ids=["kernels", "pytorch"])


@every_form
@both_paths
def test_a_nan_stays_in_its_row(form, path):
    """It does not stay in its document: a chunk's matmuls part documents by zeros, and 0 · NaN is NaN."""
    with path():
        inputs = form.inputs(Draw(batch=2, tokens=70, width=16))
        assert_nan_does_not_reach(1, form.ours, inputs, "x" if form is MAMBA2 else "v", (0, 3))


@both_paths
def test_in_the_convolution_a_nan_stays_in_its_document(path):
    inputs = conv_inputs(Draw(batch=1, tokens=12))
    inputs["document_starts"].zero_()[0, [4, 6]] = True
    with path():
        others = 0, [*range(4), *range(6, 12)]
        assert_nan_does_not_reach(others, kernels.causal_conv1d, inputs, "x", (0, 5))


@pytest.mark.parametrize("taps", [1, 8])
def test_the_shortest_and_longest_filters(taps):
    assert_accurate(kernels.causal_conv1d, plain_conv, conv_inputs(Draw(batch=3, tokens=5), taps))


def test_the_modules():
    x, gate = Draw().rows(), Draw().rows(scale=2).flip(0)
    conv, norm = kernels.CausalConv1d(48, device=DEVICE), kernels.GatedRMSNorm(48, 0.1, device=DEVICE)
    torch.testing.assert_close(conv(x), plain_conv(x, conv.weight, conv.bias))
    torch.testing.assert_close(norm(x, gate), kernels.rms_norm(x, eps=0.1) * gate * gate.sigmoid())
    torch.testing.assert_close(kernels.SigmoidGate()(x, gate), x * gate.sigmoid())
    unit = kernels.L2Norm(output_dtype=torch.float32)(x.bfloat16())
    torch.testing.assert_close(unit.norm(dim=-1), torch.ones_like(x[..., 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: {"k": inputs["k"][:, :3]}, "expected k and v of shape"),
        (lambda inputs: {"k": inputs["k"].repeat(1, 1, 3, 1)}, "cannot share 3 key heads"),
        (lambda inputs: {"k": inputs["k"].repeat(1, 1, 1, 11)}, "at most 256"),
        (lambda inputs: {"g": inputs["g"][..., :1]}, "g of shape"),
        (lambda inputs: {"g": inputs["g"][..., None]}, "g of shape"),
        (lambda inputs: {"initial_state": inputs["initial_state"].mT}, "initial_state of shape"),
        (lambda inputs: {"document_starts": inputs["document_starts"].long()}, "must be torch.bool"),
    ],
)
def test_bad_input(change, message):
    inputs = delta_inputs(Draw())
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.gated_delta_rule(**inputs | change(inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: {"x": inputs["x"].flatten(2)}, "expected x of shape"),
        (lambda inputs: {"B": inputs["B"].repeat(1, 1, 3, 1)}, "cannot share 3 groups"),
        (lambda inputs: {"B": inputs["B"].repeat(1, 1, 1, 11)}, "at most 256"),
        (lambda inputs: {"C": inputs["C"][..., 1:]}, "C of shape"),
        (lambda inputs: {"D": inputs["D"][:, None]}, "D of shape"),
        (lambda inputs: {"initial_state": inputs["initial_state"].mT}, "initial_state of shape"),
        (lambda inputs: {"dt_limit": (1.0, 0.0)}, "dt_limit"),
    ],
)
def test_bad_input_to_mamba2(change, message):
    inputs = mamba2_inputs(Draw())
    with pytest.raises(ValueError, match=message):
        kernels.mamba2_scan(**inputs | change(inputs))
