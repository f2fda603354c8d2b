"""4-bit weights, against bitsandbytes itself."""

import pytest
import torch
from support import DEVICE, DTYPES, launches, short_name
from support.accuracy import assert_accurate
from support.ops import Draw
from support.ops.linear import in_four_bits, mlp_inputs, our_mlp, plain_mlp
from torch.utils.checkpoint import checkpoint

from kernelgraft.swaps.linear.four_bit import weight_of

bitsandbytes = pytest.importorskip("bitsandbytes")


def quantised(shape, dtype, **options):
    values = torch.randn(shape) * torch.rand(shape[0], 1)
    values[0] = 0
    return bitsandbytes.nn.Params4bit(values.to(dtype), **options).to(DEVICE)


def assert_same_bits(parameter):
    expected = bitsandbytes.functional.dequantize_4bit(parameter.data, parameter.quant_state)
    weight = weight_of(parameter)
    with launches() as launched:
        found = weight.matrix(None)
    assert launched == {"dequantise": 1}
    for matrix in (found, weight.reference()):
        assert matrix.shape == expected.shape
        assert torch.equal(matrix.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(weight.matrix(None, torch.bfloat16), expected.bfloat16())
    assert weight.amax(None).max().view(torch.float32) == expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("coded", [False, True], ids=["plain scales", "double quantisation"])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bit_for_bit(kind, coded, dtype):
    assert_same_bits(quantised((130, 256), dtype, quant_type=kind, compress_statistics=coded))


@pytest.mark.parametrize("options", [{"blocksize": 256}, {"quant_storage": torch.bfloat16}], ids=str)
def test_other_blocks_and_storage(options):
    assert_same_bits(quantised((33, 512), torch.bfloat16, quant_type="nf4", **options))


def test_the_kernel_is_never_given_too_few_codes():
    weight = weight_of(quantised((4, 64), torch.bfloat16))
    with pytest.raises(ValueError, match="holds 64 bytes"):
        weight._replace(stored=weight.stored[:64]).matrix(None)


@pytest.mark.gpu
def test_a_real_size():
    assert_same_bits(quantised((4096, 14336), torch.bfloat16, quant_type="nf4"))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
def test_an_mlp_dequantises_each_weight_once_a_pass(dtype):
    inputs = in_four_bits(mlp_inputs(Draw(dtype)), Draw(dtype))
    with launches() as launched:
        assert_accurate(lambda **named: checkpoint(our_mlp, use_reentrant=False, **named), plain_mlp, inputs)
    # The recomputation stops before the last matmul.
    assert launched["dequantise"] == 3 + 2 + 3
