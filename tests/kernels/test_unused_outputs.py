"""What the loss does not use gets no gradient. Zeros would let an optimizer decay it."""

import pytest
import torch
from support import launches
from support.accuracy import needs_gradient, outputs_of
from support.ops import MAIN_OPS, Draw


class NoGradient(torch.autograd.Function):
    """Like a fused layer whose output was not used, it sends None back."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, _):
        return None


def without_gradient(loss, inputs):
    leaves = {name: x for name, x in inputs.items() if needs_gradient(x)}
    gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, retain_graph=True)
    return {name for name, gradient in zip(leaves, gradients, strict=True) if gradient is None}


@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_a_missing_gradient_passes_through(op):
    inputs = op.inputs(Draw(tokens=3))
    loss = sum(NoGradient.apply(y).sum() for y in outputs_of(op.ours, inputs))
    with launches() as launched:
        assert without_gradient(loss, inputs) == {name for name, x in inputs.items() if needs_gradient(x)}
    assert not launched


@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_each_output_alone_reaches_the_inputs_that_it_depends_on(op):
    inputs = op.inputs(Draw(tokens=3))
    for ours, plain in zip(outputs_of(op.ours, inputs), outputs_of(op.plain, inputs), strict=True):
        assert without_gradient(ours.sum(), inputs) == without_gradient(plain.sum(), inputs)
