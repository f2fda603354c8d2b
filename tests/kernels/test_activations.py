import pytest
import torch
from support import DEVICE
from support.accuracy import assert_accurate
from support.ops import Draw
from support.ops.layers import plain_swiglu

from kernelgraft import kernels


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=True)


def test_relu_squared_keeps_only_its_output():
    y = kernels.relu_squared(Draw(torch.bfloat16).rows())
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [y.data_ptr()]


def test_relu_squared_has_a_gradient_where_its_float16_output_is_out_of_range():
    x = leaf([2.0**-13, 300.0], torch.float16)
    y = kernels.relu_squared(x)
    y.backward(torch.ones_like(y))
    assert y.tolist() == [0, float("inf")]
    assert x.grad.tolist() == [2.0**-12, 600]


def test_relu_squared_of_a_scalar():
    x = leaf(3.0)
    kernels.ReLUSquared()(x).backward()
    assert x.grad.item() == pytest.approx(6)


def test_the_clamp_cuts_values_and_gradients():
    gate, up = leaf([20.0]), leaf([-20.0])
    y = kernels.SwiGLU(limit=10)(gate, up)
    y.backward()
    assert y.item() == pytest.approx(-99.99546)
    assert (gate.grad.item(), up.grad.item()) == (0, 0)


def test_a_value_exactly_at_the_limit_gets_pytorchs_gradient():
    inputs = {"gate": leaf([2.0, 1.0, 2.0]), "up": leaf([1.0, 2.0, -2.0]), "limit": 2.0}
    assert_accurate(kernels.swiglu, plain_swiglu, inputs)


def test_extreme_gates_stay_finite():
    assert_accurate(kernels.swiglu, plain_swiglu, {"gate": leaf([-200.0, 0.0, 200.0]), "up": leaf([1.0] * 3)})


def test_swiglu_promotes_mixed_dtypes():
    draw = Draw()
    inputs = {"gate": draw.rows(dtype=torch.bfloat16), "up": draw.rows()}
    assert_accurate(kernels.swiglu, plain_swiglu, inputs)
