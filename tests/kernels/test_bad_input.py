import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE

from kernelgraft import kernels as k


def t(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


def loss(**changes):
    return k.linear_cross_entropy(**{"x": t(3, 4), "weight": t(5, 4), "target": t(3).long(), **changes})


MISTAKES = [
    (lambda: k.relu_squared(t(2).long()), TypeError, "relu_squared: expected float32.*int64"),
    (lambda: k.relu_squared(t(2).double()), TypeError, "float64"),
    (lambda: k.swiglu(t(2, 3)), ValueError, "cannot split a last dimension of 3"),
    (lambda: k.swiglu(t(2, 4), t(4)), ValueError, r"up of shape \(2, 4\), but got \(4,\)"),
    (lambda: k.swiglu(t(4), limit=0), ValueError, "limit must be positive"),
    (lambda: k.rms_norm(t(2, 4), t(5)), ValueError, r"weight of shape \(4,\)"),
    (lambda: k.rms_norm(t(2, 4), t(4, device="meta")), ValueError, "share a device"),
    (lambda: k.rms_norm(t(2, 4), eps=-1), ValueError, "eps"),
    (lambda: k.rms_norm(t(4), output_dtype=torch.int8), TypeError, "output_dtype"),
    (lambda: k.add_rms_norm(t(2, 4), t(1, 4)), ValueError, "residual"),
    (lambda: k.gated_rms_norm(t(2, 4), t(2, 4), groups=3), ValueError, "4 cannot be split into 3"),
    (lambda: k.gated_rms_norm(t(2, 4), t(2, 4), groups=0), ValueError, "groups must be a positive"),
    (lambda: k.gated_rms_norm(t(2, 4), t(2, 4), activation="relu"), ValueError, "'silu' or 'sigmoid'"),
    (lambda: k.layer_norm(t(2, 4), t(4), t(2)), ValueError, "bias"),
    (lambda: k.rope(t(2, 3, 4), None, t(3, 4), t(3, 4)), ValueError, "four dimensions"),
    (lambda: k.rope(t(1, 2, 3, 4), None, t(2, 4), t(2, 4)), ValueError, "cos and sin of shape"),
    (lambda: k.rope(t(1, 2, 3, 4), None, t(3, 6), t(3, 6)), ValueError, "fit the head"),
    (lambda: k.rope(t(1, 2, 3, 4), t(1, 2, 5, 4), t(3, 4), t(3, 4)), ValueError, "number of heads"),
    (lambda: k.rope(t(1, 2, 3, 4), None, t(3, 4, requires_grad=True), t(3, 4)), ValueError, "no gradient"),
    (lambda: loss(weight=t(4, 5)), ValueError, r"\[vocabulary, hidden\]"),
    (lambda: loss(target=t(2).long()), ValueError, "target of shape"),
    (lambda: loss(target=t(3)), TypeError, "class indices"),
    (lambda: loss(x=t(3, 4).half()), TypeError, "outside autocast"),
    (lambda: loss(reduction="avg"), ValueError, "reduction must be"),
    (lambda: loss(reduction="sum", divisor=2), ValueError, "a divisor goes with"),
    (lambda: loss(label_smoothing=2), ValueError, "label_smoothing"),
    (lambda: loss(softcap=0), ValueError, "softcap"),
    (lambda: loss(chunk_size=0), ValueError, "chunk_size"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


CHOICES = [[0, 1], [1, 2], [0, 2]]
BAD_SLOTS = {
    "expert indices": CHOICES,
    "beyond the rows": [[0, 1], [2, 3], [4, 2**31 - 1]],
    "no expert, beyond the rows": [[0, 1], [2, 3], [4, -(2**31)]],
    "no expert, in a row that is taken": [[0, 1], [2, 3], [4, ~4]],
}


def gather(slots):
    return k.gather_by_expert(torch.arange(3.0, device=slots.device)[:, None], slots)


def add_up(slots):
    return k.sum_from_experts(
        torch.arange(6.0, device=slots.device)[:, None], slots, torch.ones_like(slots).float()
    )


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


# Bad slots stay on the CPU, since a failed assertion leaves a GPU unusable.
@pytest.mark.parametrize("op", [gather, add_up])
@pytest.mark.parametrize("slots", BAD_SLOTS.values(), ids=BAD_SLOTS)
def test_slots_must_name_each_row_once(op, slots):
    with pytest.raises(ValueError, match="each of the rows once"):
        op(torch.tensor(slots, dtype=torch.int32))


@pytest.mark.parametrize("op", [gather, add_up])
def test_code_compiled_for_sorted_slots_still_checks_others(op):
    run, choices = compiled(op), torch.tensor(CHOICES, dtype=torch.int32)
    run(k.sort_by_expert(choices, 3)[0])
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|rows once"):
        run(choices)


@pytest.mark.parametrize("op", [gather, add_up])
def test_a_copy_of_the_slots_is_as_good(op):
    # With two experts, a choice of 2 is no expert.
    slots, _ = k.sort_by_expert(torch.tensor(CHOICES, device=DEVICE), 2)
    assert torch.equal(op(slots.clone()), op(slots))
    assert torch.equal(compiled(op)(slots.clone()), op(slots))


def test_sorted_slots_are_not_checked_again():
    slots, _ = k.sort_by_expert(torch.tensor(CHOICES, device=DEVICE), 3)

    def checks(slots):
        with torch.profiler.profile() as profile:
            gather(slots)
        return "aten::all" in {event.name for event in profile.events()}

    assert (checks(slots), checks(slots.clone())) == (False, True)


def test_the_ops_do_not_import_transformers():
    code = "import sys, kernelgraft.kernels; print('transformers' in sys.modules)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "False"
