"""Adam hides a mis-scaled gradient, so every parameter's gradient is compared directly."""

import pytest
import torch
from support import launches
from support.accuracy import assert_accurate
from support.faults import gradients_made_by, one_percent_off
from support.models import every_model, every_model_leads_first
from support.ops import MAIN_OPS, Draw
from support.steps import Expected, assert_same_step

from kernelgraft import apply_kernels

PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16-autocast": (torch.float32, torch.bfloat16),
    "bf16-weights": (torch.bfloat16, None),
}


@every_model
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_gradient(row, lora, precision):
    dtype, autocast = PRECISIONS[precision]
    model = row.build(dtype=dtype, lora=lora)
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model, autocast=autocast)
    row.assert_kernels_ran(launched)


@every_model_leads_first
def test_a_gradient_one_percent_off_fails_the_model_check(row):
    model = row.build(**row.shallow)
    apply_kernels(model, strict=True)
    expected = Expected(model)
    gradients = gradients_made_by(lambda: expected.assert_met_by(model))
    assert len(gradients) > len(row.backward)
    for function, position in gradients:
        with one_percent_off(function, position), pytest.raises(AssertionError, match="is off by"):
            expected.assert_met_by(model)


@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_a_gradient_one_percent_off_fails_the_op_check(op):
    def check():
        assert_accurate(op.ours, op.plain, op.inputs(Draw(tokens=3)))

    gradients = gradients_made_by(check)
    assert gradients
    for function, position in gradients:
        with one_percent_off(function, position), pytest.raises(AssertionError, match="is off by"):
            check()
