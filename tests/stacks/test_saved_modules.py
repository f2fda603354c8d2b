"""PEFT's `modules_to_save` inside the layers: a wrapper that calls a trained copy, or else the original."""

import pytest
import torch
from support.generation import forced
from support.graphs import decoded, decoder_of, dropped, report_on, with_graphs  # noqa: F401
from support.guards import assert_alike
from support.models import BERT, LLAMA, with_lora
from support.steps import right_padded, step, unpatched_copy

import kernelgraft
from kernelgraft.step.state import state_of

pytestmark = pytest.mark.usefixtures("with_graphs")
SAVED = {
    "norms": (LLAMA, ["input_layernorm", "post_attention_layernorm"]),
    "an MLP": (LLAMA, ["layers.1.mlp"]),
    "a layer": (LLAMA, ["layers.1"]),
    "a layer that takes its mask by position": (BERT, ["layer.1"]),
}


def patched_and_plain(name):
    row, saved = SAVED[name]
    model = row.build(use_cache=False)
    model = with_lora(model, target_modules=r".*\.0\..*\.(q_proj|query)", modules_to_save=saved)
    for place, parameter in model.named_parameters():
        # Or calling the wrong one would not show.
        if "modules_to_save" in place:
            parameter.data *= 1.5
    kernelgraft.apply_kernels(model)
    return model, unpatched_copy(model)


@pytest.mark.parametrize("name", SAVED)
def test_replays_follow_the_adapters_switch(name):
    def with_reference(model):
        """As in DPO, the reference's pass comes between the policy's forward and backward passes."""

        def objective(output):
            with torch.no_grad(), model.disable_adapter():
                reference = model(**right_padded()).loss
            return reference * output.loss

        # The softmax cancels a key's bias, whose gradient is mere rounding.
        return {
            name: x for name, x in step(model, right_padded(), objective).items() if "key.bias" not in name
        }

    model, plain = patched_and_plain(name)
    for _ in range(4):
        assert_alike(with_reference(model), with_reference(plain))
    histories = state_of(decoder_of(model)).histories.values()
    assert dropped(model) and [bool(each.replayed) for each in histories] == [True, True], histories


@pytest.mark.parametrize("name", ["norms", "an MLP", "a layer"])
def test_decoding_follows_the_adapters_switch(name):
    results = []
    for model in (models := patched_and_plain(name)):
        logits = [forced(model.eval(), use_cache=True)["logits"]]
        with model.disable_adapter():
            logits.append(forced(model, use_cache=True)["logits"])
        results.append(logits)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert decoded(models[0])[1] == 20, report_on(models[0], "generate")
