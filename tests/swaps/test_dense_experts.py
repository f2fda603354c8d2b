"""Llama 4's experts, which upstream runs on every token."""

import pytest
import torch
from support import ON_GPU, launches
from support.models import LLAMA4, with_lora
from support.steps import a_batch, assert_same_step, step, unpatched_copy

from kernelgraft import apply_kernels, report


def one_block(**changes):
    return LLAMA4.build(**LLAMA4.shallow | changes)


def experts_entry(model):
    (entry,) = (entry for entry in report(model).swapped if entry.switch == "experts")
    return entry


@pytest.mark.parametrize("chosen", [1, 3])
def test_each_token_goes_only_to_its_experts(chosen):
    model, rows = one_block(num_experts_per_tok=chosen), []
    apply_kernels(model, unpad=False)

    def note(_, args):
        rows.append(len(args[0]))

    # The hook is taken for one of `verify`'s, which leave the path as it is.
    note.__module__ = "kernelgraft.test"
    with model.model.layers[0].feed_forward.experts.register_forward_pre_hook(note):
        model(**a_batch())
    assert rows == [chosen * a_batch()["input_ids"].numel()]
    with launches() as launched:
        assert_same_step(model)
    assert launched["experts_collect"] and not experts_entry(model).fallbacks


@pytest.mark.parametrize("child", ["router", "experts"])
def test_a_hook_sees_what_it_would_unpatched(child):
    model = one_block()
    hooks = {
        "router": lambda _, __, out: (out[0] + 0.1, out[1]),
        "experts": lambda _, __, out: out.roll(1, 0),
    }
    getattr(model.model.layers[0].feed_forward, child).register_forward_hook(hooks[child])
    apply_kernels(model, unpad=False)
    with launches() as launched:
        assert_same_step(model)
    assert not launched["experts_collect"] and list(experts_entry(model).fallback_codes) == ["argument"]


def test_adapters_on_the_experts_are_fused():
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = with_lora(one_block(), target_modules=["q_proj"], target_parameters=targets)
    apply_kernels(model)
    with launches() as launched:
        assert_same_step(model)
    (entry,) = (entry for entry in report(model).swapped if entry.kernel == "grouped LoRA")
    assert launched["experts_collect"] and not entry.fallbacks


def test_a_compiled_block():
    torch.compiler.reset()
    model = one_block(use_cache=False)
    apply_kernels(model, unpad=False)
    expected = step(unpatched_copy(model))
    model.model.layers[0].feed_forward.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with launches() as launched:
        torch.testing.assert_close(step(model), expected)
    assert launched["experts_collect"]
