import dataclasses

import pytest
import torch
from support import DEVICE, launches
from support.accuracy import assert_accurate
from support.ops import Draw
from support.ops.sink_attention import attention_inputs, plain_attention

from kernelgraft.kernels.ops.sink_attention import layout
from kernelgraft.kernels.ops.sink_attention.api import sink_attention


@pytest.mark.parametrize(("heads", "tokens", "scratch_bytes"), [(3, 80, 400_000), (130, 2, 1)])
def test_chunks_that_cut_through_the_batch(heads, tokens, scratch_bytes, monkeypatch):
    monkeypatch.setattr(layout, "TILE", dataclasses.replace(layout.TILE, scratch_bytes=scratch_bytes))
    with launches() as launched:
        assert_accurate(sink_attention, plain_attention, attention_inputs(Draw(tokens=tokens), heads))
    assert launched["attention_over_queries"] > 2


def test_closed_blocks_are_never_read():
    inputs = attention_inputs(Draw(batch=1, tokens=140))
    inputs["mask"][..., 64:128] = torch.finfo(torch.float32).min
    expected = sink_attention(**inputs)
    inputs["kv"].data[:, 64:128] = torch.nan
    assert torch.equal(sink_attention(**inputs), expected)


def test_a_sink_of_minus_infinity_is_no_sink():
    inputs = attention_inputs(Draw(batch=1, tokens=3))
    inputs |= {"sinks": torch.full((3,), -torch.inf, device=DEVICE), "mask": torch.zeros_like(inputs["mask"])}
    assert_accurate(sink_attention, plain_attention, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_shape_of_deepseek_v4(dtype):
    inputs = attention_inputs(Draw(dtype, tokens=600, width=512), heads=64)
    assert_accurate(sink_attention, plain_attention, inputs)
