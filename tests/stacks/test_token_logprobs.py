import contextlib
import warnings

import peft
import pytest
import torch
import transformers
from support import DEVICE, launches
from support.models import LLAMA, PAD, QWEN3_NEXT, VOCABULARY, with_lora
from support.runs import (
    LOSS_KERNELS,
    assert_same_runs,
    gradients_of,
    llama_first,
    logprobs_from_logits,
    slow_leads,
    weighted_sum,
)
from support.steps import a_batch, assert_bit_identical

from kernelgraft import apply_kernels, report, token_logprobs
from kernelgraft.step.memory.footprint import Allocations


def scored(version, model, batch=None):
    score = token_logprobs if version.patched else logprobs_from_logits
    with torch.autocast(DEVICE, version.precision, enabled=version.precision != torch.float32):
        logprobs = score(model, batch or a_batch())
    weighted_sum(logprobs).backward()
    return {"logprobs": logprobs.detach(), **gradients_of(model)}


def tempered_from_logits(model, batch, temperature):
    labels = batch["labels"][:, 1:]
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].float() / temperature
    choice = torch.distributions.Categorical(logits=logits)
    found = choice.log_prob(labels.clamp(min=0)), choice.entropy()
    return [torch.nn.functional.pad(y * (labels != -100), (1, 0)) for y in found]


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "from-logits"])
def test_a_temperature_and_the_entropy(fused):
    def run(version):
        model = version.patch(version.build(LLAMA), fused_loss=fused)
        if version.patched:
            with contextlib.nullcontext() if fused else pytest.warns(match="holds all the logits"):
                logprobs, entropy = token_logprobs(model, a_batch(), temperature=0.6, return_entropy=True)
        else:
            logprobs, entropy = tempered_from_logits(model, a_batch(), 0.6)
        (weighted_sum(logprobs) + weighted_sum(entropy.flip(0))).backward()
        return {"logprobs": logprobs.detach(), "entropy": entropy.detach(), **gradients_of(model)}

    assert_same_runs(LLAMA, run, without=() if fused else LOSS_KERNELS)


@pytest.mark.parametrize("temperature", [0, -1.0, float("inf"), float("nan"), None, True, "1"])
def test_a_bad_temperature(model, temperature):
    with pytest.raises((TypeError, ValueError), match="the temperature must be"):
        token_logprobs(model, a_batch(), temperature=temperature)


@pytest.fixture
def model():
    model = LLAMA.build(**LLAMA.shallow)
    apply_kernels(model, strict=True)
    return model


@llama_first
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients(row, precision):
    assert_same_runs(row, lambda version: scored(version, version.patch(version.build(row))), precision)


@slow_leads
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reference_model_is_fused_too(row, mode):
    def run(version):
        model = version.patch(version.build(row)).eval()
        with mode():
            return {
                "logprobs": (token_logprobs if version.patched else logprobs_from_logits)(model, a_batch())
            }

    assert_same_runs(row, run, backward=False)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            modules_to_save=["lm_head"],
            init_lora_weights=False,
        ),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt", "prefix"],
)
def test_through_peft(config):
    def run(version):
        model = version.build(LLAMA, num_hidden_layers=2)
        return scored(version, version.patch(peft.get_peft_model(model, config)))

    assert_same_runs(LLAMA, run)


@pytest.mark.slow
def test_the_router_loss_is_no_part_of_them():
    def run(version):
        model = version.build(QWEN3_NEXT, output_router_logits=True, router_aux_loss_coef=1.0)
        return scored(version, version.patch(model))

    assert_same_runs(QWEN3_NEXT, run)


def test_a_custom_loss_function_is_no_obstacle(model):
    expected = token_logprobs(model, a_batch())
    model.loss_function = lambda logits, **_: logits.square().mean()
    assert_bit_identical(token_logprobs(model, a_batch()), expected)


def test_their_mean_is_the_models_loss(model):
    batch = a_batch()
    logprobs, counted = token_logprobs(model, batch), batch["labels"] != -100
    assert not logprobs[~counted].any()
    torch.testing.assert_close(-logprobs[counted].mean(), model(**batch).loss)


@pytest.mark.parametrize(
    ("extra", "scored_positions"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"attention_mask": [1, 1, 1, 1, 0, 0]}, [1, 2, 3]),
        ({"attention_mask": [0, 0, 1, 1, 1, 1]}, [3, 4, 5]),
        ({"position_ids": [0, 1, 2, 0, 1, 2]}, [1, 2, 4, 5]),
    ],
    ids=["plain", "right-padding", "left-padding", "packed"],
)
def test_without_labels_the_inputs_are_scored(model, extra, scored_positions):
    lists = {"input_ids": [5, 6, 7, 8, 9, 10], **extra}
    batch = {name: torch.tensor([values], device=DEVICE) for name, values in lists.items()}
    labels = torch.full_like(batch["input_ids"], -100)
    labels[0, scored_positions] = batch["input_ids"][0, scored_positions]
    assert token_logprobs(model, batch)[0].nonzero()[:, 0].tolist() == scored_positions
    # On a GPU these two are replayed, which rounds otherwise than the first call.
    assert_bit_identical(token_logprobs(model, batch), token_logprobs(model, batch | {"labels": labels}))


def test_every_label_ignored(model):
    batch = a_batch()
    logprobs = token_logprobs(model, batch | {"labels": torch.full_like(batch["labels"], -100)})
    logprobs.sum().backward()
    assert not logprobs.any()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.slow
def test_the_logits_are_never_whole():
    model, batch, vocabulary = LLAMA.build(vocab_size=1024, **LLAMA.shallow), a_batch(160), 1024
    apply_kernels(model, strict=True)
    with Allocations() as made:
        token_logprobs(model, batch).sum().backward()
    assert 2 * max(made.sizes.values()) < batch["labels"].numel() * vocabulary * 4


def test_lora_on_the_head_is_right_and_warns():
    def run(version):
        model = with_lora(
            version.patch(version.build(LLAMA), strict=False), target_modules=["q_proj", "lm_head"]
        )
        with pytest.warns(match="not a plain Linear") if version.patched else contextlib.nullcontext():
            results = scored(version, model)
        assert not version.patched or "1 calls fell back" in str(report(model))
        return results

    assert_same_runs(LLAMA, run, without=LOSS_KERNELS, backward=False)


def test_strict_refuses_to_hold_the_logits(model):
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="its head has a hook"):
        token_logprobs(model, a_batch())


def test_a_head_that_the_kernel_cannot_take_at_the_call_is_right_and_warns():
    model = LLAMA.build(**LLAMA.shallow)
    apply_kernels(model, norm=False, activation=False, rope=False)
    # The weight passes the first check, and only the call finds an input of another type.
    model.model.norm.register_forward_hook(lambda _, args, output: output.as_subclass(Marked))
    with pytest.warns(match="it was given a Marked"):
        found = token_logprobs(model, a_batch())
    torch.testing.assert_close(found, logprobs_from_logits(model, a_batch()))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("supported", [True, False], ids=["unpatched", "unsupported"])
def test_a_model_without_the_fused_loss_is_right_and_warns(supported):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, pad_token_id=PAD)
    model = (LLAMA.build() if supported else transformers.GPT2LMHeadModel(config).to(DEVICE)).eval()
    with pytest.warns(match="holds all the logits"), launches() as launched:
        found = token_logprobs(model, a_batch())
    assert not launched
    torch.testing.assert_close(found, logprobs_from_logits(model, a_batch()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch["input_ids"], "expected a dict"),
        (lambda batch: {"attention_mask": batch["attention_mask"]}, "needs labels or input_ids"),
        (lambda batch: {"input_ids": [[1, 2]]}, "must hold tensors"),
        (lambda batch: batch | {"input_ids": [[1, 2]]}, "must hold tensors"),
        (lambda batch: batch | {"labels": batch["labels"][:, 1:]}, "of one shape"),
        (lambda batch: {"input_ids": batch["input_ids"][0]}, "of one shape"),
        (lambda batch: batch | {"logits_to_keep": 2}, "may not have logits_to_keep"),
        (lambda batch: batch | {"labels": batch["input_ids"] + VOCABULARY}, "outside the vocabulary"),
    ],
)
def test_a_bad_batch(model, change, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        token_logprobs(model, change(a_batch()))


def test_a_model_without_a_head(model):
    with warnings.catch_warnings(), pytest.raises(ValueError, match="use a causal-LM model"):
        warnings.simplefilter("ignore")
        token_logprobs(model.model, a_batch())


def test_a_wrapper_that_drops_the_request_is_an_error(model):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, input_ids, labels, **_):
            return self.inner(input_ids, labels=labels)

    with pytest.raises(RuntimeError, match="does not pass on the keywords"):
        token_logprobs(Wrapper(), a_batch())
