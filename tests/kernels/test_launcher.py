"""A remembered binary must not be started on arguments for which Triton would have compiled another."""

import pytest
import torch
from support.ops import MAIN_OPS, Draw

from kernelgraft.kernels.runtime.triton_private import describe_arguments


def test_whatever_triton_specialises_on_changes_the_key():
    aligned = torch.zeros(8)
    different = [aligned, aligned[1:], aligned.half(), None, 1, 2, 16, 2**31, 2**31 + 1, 1.0, True]
    different += [(1.0,), (1.0, 1.0), (aligned,), (aligned, aligned), (aligned, aligned[1:])]
    assert len({tuple(describe_arguments((value,))[0]) for value in different}) == len(different)
    address = aligned.data_ptr()
    assert describe_arguments((aligned[1:], (aligned, aligned[1:])))[1] == [
        address + 4,
        (address, address + 4),
    ]
    assert describe_arguments((3, 32, 0.5))[0] == describe_arguments((5, 4096, 2.0))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_a_misaligned_input_between_aligned_ones(op):
    for shift in (0, 0, 1, 1, 0):
        inputs = op.inputs(Draw())
        name, x = next(iter(inputs.items()))
        moved = x.new_empty(x.numel() + 1)[shift:].as_strided(x.shape, x.stride())
        inputs[name] = moved.copy_(x.detach()).requires_grad_()
        op.assert_accurate(inputs)
