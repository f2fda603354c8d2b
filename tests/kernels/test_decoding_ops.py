"""The kernels of a decoding step, against float64."""

from functools import partial

import pytest
import torch
from support import DTYPES, ON_GPU, launches, short_name
from support.accuracy import assert_accurate, in_float64
from support.ops import Draw, decoding, linear

from kernelgraft.kernels.ops.attention.paged import paged_attention
from kernelgraft.kernels.runtime import device

# The largest need a GPU to be quick, and have sums that are split.
SIZES = [(1, 64), (17, 192), *([(16, 4096), (64, 1088), (100, 2048), (256, 1024)] if ON_GPU else [])]


@pytest.fixture(autouse=True)
def with_splits(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(device, "assumed", device.Device(cores=8, max_programs=3, tile_elements=1 << 14))


def weights_as(kind, inputs, draw):
    return inputs if kind == "dense" else decoding.in_four_bits(inputs, draw, kind == "coded")


@pytest.mark.parametrize("kind", ["dense", "4-bit", "coded"])
@pytest.mark.parametrize(("rows", "width"), SIZES)
def test_a_group_of_layers(kind, rows, width):
    draw = Draw(torch.bfloat16 if rows % 2 else torch.float16, rows, 1, width)
    shapes = [(136, width), (40, width), (300, width)]
    inputs = weights_as(kind, decoding.layer_inputs(shapes, draw, (24, 0, 3)), draw)
    with launches() as launched:
        assert_accurate(decoding.our_group, linear.plain_group, inputs)
    assert launched == {"few_rows_matmul": 1, "few_rows_sum": 1}


def test_float32_adapters_and_a_width_that_no_tile_divides():
    inputs = decoding.layer_inputs([(33, 203)], Draw(torch.bfloat16, 5, 1, 203), (16,), torch.float32)
    options = {"options": ((0,), torch.float32)}
    with launches() as launched:
        assert_accurate(
            partial(decoding.our_group, **options), partial(linear.plain_group, **options), inputs
        )
    assert launched["few_rows_matmul"] == 1


@pytest.mark.parametrize("kind", ["dense", "coded"])
@pytest.mark.parametrize("ranks", [(8, 8, 8), (0, 0, 0)])
def test_an_mlp(kind, ranks):
    draw = Draw(torch.bfloat16, 7, 1, 64)
    inputs = weights_as(kind, decoding.layer_inputs([(192, 64), (192, 64), (64, 192)], draw, ranks), draw)
    with launches() as launched:
        assert_accurate(decoding.our_mlp, linear.plain_mlp, inputs)
    assert launched == {"few_rows_matmul": 2, "few_rows_sum": 2}


def test_an_mlp_whose_gate_and_up_are_one_layer():
    inputs = decoding.layer_inputs([(96, 64), (64, 48)], Draw(torch.bfloat16, 7, 1, 64), (8, 8))
    with launches() as launched:
        assert_accurate(decoding.our_packed_mlp, linear.plain_packed_mlp, inputs)
    assert launched == {"few_rows_matmul": 2, "few_rows_sum": 2, "swiglu_forward": 1}


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 2), (torch.bfloat16, 257)])
def test_what_the_kernels_do_not_take_runs_as_in_training(dtype, rows):
    inputs = decoding.layer_inputs([(16, 32)], Draw(dtype, rows, 1, 32), (8,))
    with launches() as launched:
        assert_accurate(decoding.our_group, linear.plain_group, inputs)
    assert "few_rows_matmul" not in launched


def assert_attends(inputs, **options):
    ours, plain = (partial(f, **options) for f in (decoding.our_attention, decoding.plain_last_attention))
    with launches() as launched:
        assert_accurate(ours, plain, inputs)
    assert launched["paged_attention"] == 1
    wide = {name: x.cpu() for name, x in in_float64(inputs).items()}
    with device.reference_only():
        torch.testing.assert_close(ours(**wide), plain(**wide))


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("options", [{}, {"window": 9, "softcap": 2.0}, {"chunk": 12, "scale": 0.3}], ids=str)
def test_attention(dtype, options):
    inputs = decoding.attention_inputs(Draw(dtype, 3, 700 if ON_GPU else 40, 64))
    assert_attends(inputs if options else inputs | {"sinks": inputs["sinks"] - 1e4}, **options)


@pytest.mark.parametrize(
    ("rows", "tokens", "heads", "key_heads", "size", "narrower"),
    [
        (1, 1, 2, 2, 8, 0),
        (2, 7, 20, 1, 96, 32),
        (1, 50, 2, 1, 512, 0),
        (300 if ON_GPU else 9, 3, 8, 4, 128, 0),
    ],
)
def test_attention_at_other_sizes(rows, tokens, heads, key_heads, size, narrower):
    inputs = decoding.attention_inputs(Draw(torch.bfloat16, rows, tokens, size), heads, key_heads, narrower)
    del inputs["sinks"]
    assert_attends(inputs)


def test_attention_with_strided_sinks():
    inputs = decoding.attention_inputs(Draw(torch.float32, 2, 7, 16))
    assert_attends(inputs | {"sinks": inputs["sinks"].repeat_interleave(2)[::2]})


def test_attention_stores_the_new_token_unless_its_row_has_ended():
    q, k, v, _, firsts = decoding.attention_inputs(Draw(torch.bfloat16, 3, 20, 16)).values()
    pages, cursor = decoding.paged(k, v), decoding.cursor_at(k, firsts)
    cursor.rows[1] = -1
    assert paged_attention(q, k[:, -1], v[:, -1], pages, cursor).isfinite().all()
    k[1, -1] = v[1, -1] = torch.nan
    *stored, table = pages.tensors
    torch.testing.assert_close([x[table.long()] for x in stored], [k, v], rtol=0, atol=0, equal_nan=True)
