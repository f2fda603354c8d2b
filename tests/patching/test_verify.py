import pytest
import torch
from support import DEVICE
from support.faults import one_percent_off
from support.models import LLAMA, NEMOTRON, with_lora
from support.steps import a_batch, assert_bit_identical

from kernelgraft import apply_kernels, report, verify
from kernelgraft.kernels.ops.linear.autograd import GatedMLPFunction, LinearGroupFunction
from kernelgraft.kernels.ops.loss.autograd import LinearCrossEntropyFunction
from kernelgraft.kernels.ops.rope import RopeFunction
from kernelgraft.patching.verify import verdict as verification


@pytest.mark.parametrize(
    ("function", "position", "module", "switch"),
    [
        (GatedMLPFunction, 5, "model.layers.0.mlp", "activation"),
        (LinearGroupFunction, 3, "model.layers.0.self_attn", "attention"),
        (RopeFunction, 1, "model.layers.0.self_attn", "rope"),
        (LinearCrossEntropyFunction, 1, "LlamaForCausalLM", "fused_loss"),
    ],
)
def test_a_wrong_gradient_is_traced_to_its_module(function, position, module, switch):
    with one_percent_off(function, position):
        verdict = verify(LLAMA.build(), a_batch())
    assert (bool(verdict), verdict.module, verdict.switch) == (False, module, switch)
    assert f"{switch}=False" in str(verdict)


def test_bf16_with_dropout_passes():
    model = with_lora(NEMOTRON.build(dtype=torch.bfloat16, attention_dropout=0.2), lora_dropout=0.3)
    with torch.autocast(DEVICE, torch.bfloat16):
        verdict = verify(model, a_batch())
    assert str(verdict).startswith("match")


@pytest.mark.parametrize("patched", [False, True])
def test_everything_is_left_as_it_was(patched):
    model = LLAMA.build(attention_dropout=0.1).eval()
    if patched:
        apply_kernels(model, rope=False)
    gradient = model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    state, before = torch.get_rng_state(), report(model)

    assert verify(model, a_batch())

    assert report(model) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert_bit_identical(model.state_dict(), weights)


def test_a_batch_with_nothing_to_learn_is_refused():
    batch = a_batch()
    batch["labels"].fill_(-100)
    with pytest.raises(ValueError, match="unpatched model's loss is not finite"):
        verify(LLAMA.build(), batch)


def test_a_mismatch_is_checked_against_further_draws_of_the_noise(monkeypatch):
    measure = verification._tolerances

    def unlucky_at_first(step, expected, seeds):
        luck = 1e-3 if seeds is verification.FIRST_DRAWS else 1
        return {name: luck * tolerance for name, tolerance in measure(step, expected, seeds).items()}

    monkeypatch.setattr(verification, "_tolerances", unlucky_at_first)
    assert verify(LLAMA.build(), a_batch())


@pytest.mark.slow
def test_the_cpus_softmax_over_a_real_vocabulary_is_not_blamed_on_the_fused_loss():
    model = LLAMA.build(vocab_size=150_000, num_hidden_layers=1)
    model.lm_head.weight.data *= 5
    verdict = verify(model, a_batch(1))
    assert verdict, verdict


def test_a_match_takes_four_steps():
    model, steps = LLAMA.build(num_hidden_layers=1), []
    model.model.register_forward_pre_hook(lambda *_: steps.append(None))
    assert verify(model, a_batch(1))
    assert len(steps) == 4
