"""The chunked kernels against the token-by-token recurrence in float64."""

from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU, short_name
from support.accuracy import assert_accurate, evaluate, in_float64, relative_error
from support.ops import Draw
from support.ops.linear_attention import (
    OUR_RULE,
    PLAIN_RULE,
    RULE_ROUNDINGS,
    conv_inputs,
    delta_inputs,
    plain_conv,
    recurrence,
)

from kernelgraft import kernels
from kernelgraft.kernels.runtime import device


def chunked_in_pytorch(**inputs):
    with device.reference_only():
        on_cpu = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
        return [y.to(DEVICE) for y in OUR_RULE(**on_cpu)]


def plain(**inputs):
    """The truth is the recurrence. The error that is normal is that of chunks, as the unpatched model has."""
    return (PLAIN_RULE if inputs["v"].dtype == torch.float64 else chunked_in_pytorch)(**inputs)


def assert_rule_is_accurate(inputs):
    assert_accurate(OUR_RULE, plain, inputs, roundings=RULE_ROUNDINGS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize("size", [64, 100, 128])
@pytest.mark.slow
def test_every_gradient_at_the_sizes_that_hopper_miscompiles(size, dtype):
    draw = Draw(dtype, batch=2, tokens=200 if ON_GPU else 70)
    assert_rule_is_accurate(delta_inputs(draw, everything=size == 100, key=size, value=size))


@pytest.mark.parametrize(("key", "value", "group"), [(256, 40, 1), (24, 300, 3)])
def test_other_head_sizes_and_groups(key, value, group):
    inputs = delta_inputs(Draw(torch.bfloat16, batch=1, tokens=70), key=key, value=value, group=group)
    assert_rule_is_accurate(inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("gates", ["no decay", "strong decay", "strong, then none"])
def test_gate_extremes(gates, dtype):
    inputs = delta_inputs(Draw(dtype, batch=1, tokens=65))
    inputs["document_starts"].zero_()
    inputs["g"].data[:] = 0
    inputs["g"].data[:, : {"no decay": 0, "strong decay": 65, "strong, then none": 30}[gates]] = -20
    assert_rule_is_accurate(inputs)


def test_a_strong_decay_keeps_its_tiny_gradient():
    """Going through the running sum of the gates, as autograd does, buries this gradient in rounding."""
    inputs = delta_inputs(Draw(torch.bfloat16, batch=1, tokens=65))
    inputs["g"].data[:] = -20
    found, truth = (
        evaluate(*run)["gradient of g"] for run in ((OUR_RULE, inputs), (PLAIN_RULE, in_float64(inputs)))
    )
    assert 0 < truth.abs().max() < 1e-6
    assert relative_error(found, truth) <= torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("beta", [0.3, 1.0])
def test_repeated_keys_without_decay(beta, dtype):
    inputs = delta_inputs(Draw(dtype, batch=1, tokens=130))
    inputs["document_starts"].zero_()
    inputs["k"].data[:] = inputs["k"].data[:, :1].clone()
    inputs["g"].data[:] = 0
    inputs["beta"].data[:] = beta
    assert_rule_is_accurate(inputs)


def test_without_the_norm():
    inputs = delta_inputs(Draw(tokens=70))
    inputs["k"].data /= 8
    assert_accurate(*(partial(rule, normalize=False, scale=0.7) for rule in (OUR_RULE, plain)), inputs)


def test_float32_gates_and_state_beside_bf16_heads():
    inputs = delta_inputs(Draw(torch.bfloat16, tokens=70))
    for name in ("g", "initial_state"):
        inputs[name] = inputs[name].detach().float().requires_grad_()
    found, truth = evaluate(kernels.gated_delta_rule, inputs), evaluate(recurrence, in_float64(inputs))
    for name in ("output 1", "gradient of g", "gradient of initial_state"):
        assert found[name].dtype == torch.float32
        assert relative_error(found[name], truth[name]) <= torch.finfo(torch.bfloat16).eps, name


def test_zero_keys_and_queries_as_padding_gives():
    inputs = delta_inputs(Draw(torch.float16, tokens=20))
    for name in "qkv":
        inputs[name].data[:, :5] = 0
    inputs["initial_state"].data.zero_()
    assert_rule_is_accurate(inputs)


def test_a_sequence_in_two_pieces():
    inputs = delta_inputs(Draw(tokens=80))
    state, pieces = inputs.pop("initial_state"), []
    whole = kernels.GatedDeltaRule()(**inputs, initial_state=state)
    for tokens in (slice(0, 79), slice(79, 80)):
        piece = {name: x[:, tokens] for name, x in inputs.items()}
        output, state = kernels.gated_delta_rule(**piece, initial_state=state)
        pieces.append(output)
    torch.testing.assert_close((torch.cat(pieces, 1), state), whole)


@pytest.mark.parametrize(
    ("ours", "alone", "make"),
    [
        (lambda **inputs: OUR_RULE(**inputs)[0], lambda **inputs: plain(**inputs)[0], delta_inputs),
        (kernels.causal_conv1d, plain_conv, conv_inputs),
    ],
    ids=["delta rule", "convolution"],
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
            return {name: x.split(lengths, 1)[index] if x.ndim > 2 else x for name, x in tensors.items()}

        return torch.cat([alone(**document(index)) for index in range(3)], 1)

    # Separate runs are the truth, and plain PyTorch on the packed row shows what error is normal.
    assert_accurate(ours, separately, inputs)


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
        (lambda inputs: {"initial_state": inputs["initial_state"].mT}, "initial_state of shape"),
        (lambda inputs: {"document_starts": inputs["document_starts"].long()}, "must be torch.bool"),
    ],
)
def test_bad_input(change, message):
    inputs = delta_inputs(Draw())
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.gated_delta_rule(**inputs | change(inputs))
