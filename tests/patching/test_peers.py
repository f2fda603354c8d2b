"""Liger on the same model. Put it on the path to run its tests."""

import functools
from unittest import mock

import pytest
import torch.nn.functional as F
from support import ON_GPU, launches
from support.models import LLAMA
from support.steps import step
from support.training import arguments, logged_losses, make_trainer
from transformers.models.llama import modeling_llama

from kernelgraft import apply_kernels, report


@pytest.fixture
def apply_liger(monkeypatch):
    """Liger's changes to the process are undone afterwards."""
    liger = pytest.importorskip("liger_kernel.transformers", reason="Liger is not installed")
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)
    monkeypatch.setattr(F, "cross_entropy", F.cross_entropy)
    if not ON_GPU:
        # Liger's kernels do not run in the interpreter. The tests run only its SwiGLU, as a stand-in.
        monkeypatch.setattr(liger.swiglu, "_swiglu_dispatch", lambda gate, up: F.silu(gate) * up)
    with mock.patch.dict(vars(modeling_llama)):
        yield liger.apply_liger_kernel_to_llama


def left_to(peer, model):
    left = report(model).left
    assert all(peer in entry.reason for entry in left), left
    return {entry.switch for entry in left}


def warns_of(peer):
    return pytest.warns(UserWarning, match=f"(?s)kernelgraft left kernels out.*{peer}")


def test_a_forward_from_ligers_package_is_named_beneath_a_wrapper():
    def forward(x):
        return x

    forward.__module__ = "liger_kernel.transformers.rms_norm"
    model = LLAMA.build()
    model.model.norm.forward = functools.wraps(forward, assigned=())(lambda x: forward(x))
    with warns_of("Liger has replaced its forward"):
        apply_kernels(model)
    assert left_to("Liger", model) == {"norm"}


@pytest.mark.parametrize("on_the_instance", [False, True])
def test_liger_first(apply_liger, on_the_instance):
    if on_the_instance:
        apply_liger(model=(model := LLAMA.build()))
    else:
        apply_liger()
        model = LLAMA.build()
    with pytest.raises(RuntimeError, match="Liger"):
        apply_kernels(model, strict=True)
    with warns_of("Liger"):
        apply_kernels(model)
    assert left_to("Liger", model) == {"norm", "activation", "rope", "fused_loss"}


def test_ligers_plain_cross_entropy(apply_liger):
    off = dict.fromkeys(("rope", "rms_norm", "swiglu", "fused_linear_cross_entropy"), False)
    apply_liger(cross_entropy=True, **off)
    with warns_of("F.cross_entropy"):
        apply_kernels(model := LLAMA.build())
    assert left_to("Liger", model) == {"fused_loss"}


def test_liger_second_on_the_instance(apply_liger):
    expected = step(LLAMA.build())
    apply_kernels(model := LLAMA.build())
    apply_liger(model=model, rope=False, rms_norm=False, fused_linear_cross_entropy=False)
    assert left_to("Liger", model) == {"activation"}
    with launches() as launched:
        found = step(model)
    assert {"rope", "norm_backward"} <= set(launched) and "swiglu_forward" not in launched
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 1e-4 * value.norm(), name
    apply_liger(model=model)
    assert left_to("Liger", model) == {"norm", "activation", "rope", "attention", "fused_loss"}


def test_liger_second_on_the_classes_wins_where_it_reaches_the_model(apply_liger):
    apply_kernels(model := LLAMA.build())
    apply_liger()
    assert left_to("Liger", model) == {"rope", "attention", "fused_loss"}


@pytest.mark.usefixtures("apply_liger")
def test_both_trainer_flags(tmp_path, capsys):
    plain = make_trainer(LLAMA.build(), arguments(tmp_path, use_kernelgraft=False))
    plain.train()
    theirs = {
        "use_liger_kernel": True,
        "liger_kernel_config": {"rope": False, "rms_norm": False, "fused_linear_cross_entropy": False},
    }
    both = make_trainer(LLAMA.build(), arguments(tmp_path, **theirs))
    strict = make_trainer(LLAMA.build(), arguments(tmp_path, kernelgraft_config={"strict": True}, **theirs))
    with warns_of("use_liger_kernel"), launches() as launched:
        both.train()
    assert "Liger has replaced its forward" in capsys.readouterr().err
    assert {"rope", "cross_entropy"} <= set(launched) and "swiglu_forward" not in launched
    assert logged_losses(both) == pytest.approx(logged_losses(plain), rel=1e-4)

    with pytest.raises(RuntimeError, match="Liger"):
        strict.train()
