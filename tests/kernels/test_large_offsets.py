"""Offsets that do not fit 32 bits."""

import pytest
import torch
from support import DEVICE
from support.ops import MAIN_OPS, Draw

from kernelgraft import kernels


@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_three_rows_with_a_stride_of_2_to_the_30(op):
    inputs = op.inputs(Draw(torch.bfloat16, batch=3, tokens=1))
    name, x = next(iter(inputs.items()))
    # On a CPU, the pages between the rows are never touched and cost nothing.
    spread = torch.empty_strided(x.shape, (2**30, *x.stride()[1:]), dtype=x.dtype, device=DEVICE)
    inputs[name] = spread.copy_(x.detach()).requires_grad_()
    op.assert_accurate(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [kernels.relu_squared, kernels.rms_norm])
def test_more_than_2_to_the_31_elements(op):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    x = torch.randn(2**19 + 2, 4096, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    last = x[-2:].detach().clone().requires_grad_()
    results = []
    for rows in (x, last):
        y = op(rows)
        results.append([y[-2:].clone(), torch.autograd.grad(y, rows, rows.detach())[0][-2:].clone()])
    del x, y
    torch.cuda.empty_cache()
    torch.testing.assert_close(*results, rtol=0, atol=0)
