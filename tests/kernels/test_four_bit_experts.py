"""Experts with 4-bit weights, beyond what the table of ops checks."""

import dataclasses

import pytest
import torch
from support import DTYPES, ON_GPU, launches, short_name
from support.accuracy import assert_accurate, evaluate
from support.models import slow_unless
from support.ops import Draw
from support.ops.experts import four_bit_inputs, in_pairs, our_experts, plain_experts
from torch.utils.checkpoint import checkpoint

from kernelgraft.kernels.ops.experts import layout
from kernelgraft.kernels.ops.linear.four_bit import FourBit
from kernelgraft.kernels.runtime import device


@pytest.mark.parametrize("transposed", [slow_unless(False, False), True])
def test_a_group_of_experts_is_dequantised_at_a_time(transposed, monkeypatch):
    inputs = four_bit_inputs(Draw(torch.bfloat16), experts=5, ranks=(2, 2), bias=True, transposed=transposed)
    ours, plain = in_pairs()
    at_once, sizes, matrix = evaluate(ours, inputs), [], FourBit.matrix
    monkeypatch.setattr(layout, "GROUP_ELEMENTS", 2 * 128 * 64)
    monkeypatch.setattr(FourBit, "matrix", lambda *given: sizes.append(len(given[-1])) or matrix(*given))
    with launches() as launched:
        torch.testing.assert_close(evaluate(ours, inputs), at_once, rtol=0, atol=0)
    # In each pass, three groups of the first layer and two of the last, which is half as large.
    assert launched["dequantise"] == 2 * (3 + 2) and max(sizes) == 3
    assert_accurate(ours, plain, inputs)


def detached(inputs):
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in inputs.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [2, slow_unless(False, 14), slow_unless(False, 90)])
def test_decoding_dequantises_in_the_matmul(tokens, transposed, dtype):
    draw, (ours, plain) = Draw(dtype, 1, tokens, 320), in_pairs()
    inputs = four_bit_inputs(
        draw, 192, transposed, ranks=(4, 2), bias=transposed, adapter_dtype=torch.float32
    )
    with launches() as launched:
        assert_accurate(torch.no_grad()(ours), plain, detached(inputs))
    assert launched["experts_matmul"] == 4 and "dequantise" not in launched


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block", [slow_unless(False, 32), 128, slow_unless(False, 256)])
def test_decoding_with_other_blocks_on_a_small_device(block, transposed, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(device, "assumed", dataclasses.replace(device.assumed, tile_elements=4096))
    inputs = four_bit_inputs(Draw(torch.bfloat16, 1, 2, 256), 256, transposed, block)
    with launches() as launched:
        assert_accurate(torch.no_grad()(our_experts), plain_experts, detached(inputs))
    assert ("dequantise" in launched) == (block > layout.WIDEST_SCALED)


def test_a_reentrant_checkpoint_rounds_alike_in_both_passes():
    inputs = four_bit_inputs(Draw(torch.bfloat16))
    x = inputs.pop("x")
    first_pass = checkpoint(lambda x: our_experts(x, **inputs), x, use_reentrant=True)
    assert torch.equal(first_pass, our_experts(x, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_a_captured_step_of_decoding_follows_new_choices(transposed):
    inputs = detached(four_bit_inputs(Draw(torch.bfloat16, 1, 16, 2880), 768, transposed, experts=32))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        our_experts(**inputs)
        with torch.cuda.graph(graph):
            replayed = our_experts(**inputs)
        inputs["choices"].add_(1)
        graph.replay()
        assert_accurate(lambda **_: replayed, plain_experts, inputs)


def test_no_weight_is_saved():
    inputs, saved = four_bit_inputs(Draw()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        our_experts(**inputs)
    assert saved and all(x.ndim <= 2 and x.dtype != torch.uint8 for x in saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: {"stored": weight.stored[1:]}, "holds 12287 bytes"),
        (lambda weight: {"block": 128}, "whole blocks of 128"),
        (lambda weight: {"scales": weight.scales.to("meta")}, "codes and scales must be on"),
    ],
    ids=["codes", "blocks", "device"],
)
def test_a_weight_that_does_not_fit_is_refused(change, message):
    inputs = four_bit_inputs(Draw())
    with pytest.raises(ValueError, match=message):
        our_experts(**inputs | {"up": inputs["up"]._replace(**change(inputs["up"]))})


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_of_more_than_2_to_the_31_elements(transposed):
    """Only the last expert is chosen, so a stack of that one alone must give the same bits."""
    experts, width = 130, 4096
    inputs = four_bit_inputs(Draw(torch.bfloat16, 1, 1, width), width, transposed, experts=1, halves=2)
    small = inputs | {"choices": torch.zeros_like(inputs["choices"])}
    large = small | {"choices": small["choices"] + experts - 1}
    # Its plain scales can be put behind those of other experts.
    up = small["up"]
    small["up"] = up._replace(scales=up.coded.levels[up.scales.long()] / 64, coded=None)
    for name in ("up", "down"):
        own = small[name]
        codes, scales = (torch.cat([x.new_zeros(()).expand_as(x)] * (experts - 1) + [x]) for x in own[:4:3])
        large[name] = own._replace(stored=codes, scales=scales, shape=torch.Size((experts, *own.shape[1:])))
    assert large["down"].shape.numel() > 2**31
    torch.testing.assert_close(evaluate(our_experts, large), evaluate(our_experts, small), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(our_experts(**large), our_experts(**small))
