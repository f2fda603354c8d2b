"""Adam hides a mis-scaled gradient, so every parameter's gradient is compared directly."""

import itertools

import pytest
import torch
from support import launches
from support.accuracy import needs_gradient
from support.faults import gradients_made_by, one_percent_off, one_percent_off_in, scaled_by
from support.models import LEADS, LLAMA, MODELS, MODERNBERT, QWEN4, QWEN4_EXP, WITHOUT_A_TABLE, slow_unless
from support.ops import MAIN_OPS, OPS, Draw
from support.steps import Expected, assert_same_step

from kernelgraft import apply_kernels

ROWS = [*MODELS, *WITHOUT_A_TABLE, MODERNBERT]
PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16-autocast": (torch.float32, torch.bfloat16),
    "bf16-weights": (torch.bfloat16, None),
}


def is_quick(row, tuning, precision):
    # Qwen4's form with experts runs all that the other two do.
    if row in (QWEN4, QWEN4_EXP):
        return False
    if row in LEADS[:2] or (row in LEADS and (tuning, precision) == ("full", "bf16-autocast")):
        return True
    return (tuning, precision) in (("full", "fp32"), ("lora", "bf16-weights"))


@pytest.mark.parametrize(
    ("row", "tuning", "precision"),
    [slow_unless(is_quick(*case), *case) for case in itertools.product(ROWS, ("full", "lora"), PRECISIONS)],
    ids=str,
)
def test_every_gradient(row, tuning, precision):
    dtype, autocast = PRECISIONS[precision]
    model = row.build(dtype=dtype, lora=tuning == "lora")
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model, autocast=autocast)
    row.assert_kernels_ran(launched)


@pytest.mark.parametrize("row", [slow_unless(row in LEADS[:2], row) for row in LEADS], ids=repr)
def test_a_gradient_one_percent_off_fails_the_model_check(row):
    model = row.build(**row.shallow)
    apply_kernels(model, strict=True)
    expected = Expected(model)
    gradients = gradients_made_by(lambda: expected.assert_met_by(model))
    assert len(gradients) > len(row.backward)
    for function, position in gradients:
        with one_percent_off(function, position), pytest.raises(AssertionError, match="is off by"):
            expected.assert_met_by(model)


@pytest.mark.parametrize(("tuning", "factor"), [("full", 1.02), ("lora", 1.03)])
def test_a_gradient_a_few_percent_off_fails_the_model_check_in_bfloat16(tuning, factor):
    """Plain PyTorch's own gradients are off by about 1% here, and by 2% with LoRA."""
    model = LLAMA.build(dtype=torch.bfloat16, lora=tuning == "lora", **LLAMA.shallow)
    apply_kernels(model, strict=True)
    # Without autocast, float32 adapters are multiplied by PyTorch.
    expected = Expected(model, autocast=torch.bfloat16)
    with launches() as launched:
        gradients = gradients_made_by(lambda: expected.assert_met_by(model))
    assert ("lora_down_gradient" in launched) == (tuning == "lora")
    assert len(gradients) > len(LLAMA.backward)
    for function, position in gradients:
        with scaled_by(factor, function, position), pytest.raises(AssertionError, match="is off by"):
            expected.assert_met_by(model)


@pytest.mark.parametrize("op", MAIN_OPS, ids=repr)
def test_a_gradient_one_percent_off_fails_the_op_check(op):
    """Also one that passes between an op's autograd functions, and is only a share of an input's."""
    inputs = op.inputs(Draw(tokens=3))
    gradients = gradients_made_by(lambda: op.assert_accurate(inputs))
    assert len(gradients) + op.derived_gradients >= sum(map(needs_gradient, inputs.values()))
    for function, position in gradients:
        with one_percent_off(function, position), pytest.raises(AssertionError, match="is off by"):
            op.assert_accurate(inputs)


@pytest.mark.parametrize(
    "op", [slow_unless(op.main or op.name == "sink_attention-many-heads", op) for op in OPS], ids=repr
)
def test_a_gradient_one_percent_off_fails_the_op_check_in_bfloat16(op):
    """`test_values_and_gradients` passes these same inputs without the fault."""
    inputs = op.inputs(Draw(torch.bfloat16))
    with launches() as launched:
        for name in [name for name, x in inputs.items() if needs_gradient(x)]:
            # A few sums that cancel have 1% of error in plain bf16. The row with many heads has enough sinks.
            if name == "sinks" and "many-heads" not in op.name:
                continue
            with pytest.raises(AssertionError, match=f"gradient of {name} is off by"):
                one_percent_off_in(op, name).assert_accurate(inputs)
    assert {*op.kernels, *op.kernels_in_16_bits} <= set(launched)
