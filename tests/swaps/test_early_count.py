"""The fused loss counts its targets before the decoder runs, and again only if they have changed."""

from unittest import mock

import pytest
import torch
from support import DEVICE
from support.models import LLAMA, VOCABULARY
from support.steps import a_batch, unpatched_copy

from kernelgraft import apply_kernels, token_logprobs
from kernelgraft.kernels.ops.loss import api


@pytest.fixture
def model():
    model = LLAMA.build(**LLAMA.shallow)
    apply_kernels(model, strict=True)
    return model


@pytest.fixture
def events(model):
    events, later = [], api.Later
    model.model.register_forward_hook(lambda *_: events.append("decoder"))
    with mock.patch.object(api, "Later", lambda numbers: events.append("count") or later(numbers)):
        yield events


@pytest.mark.parametrize(
    "extra",
    [
        lambda batch: {},
        lambda batch: {"shift_labels": batch["labels"].flip(0)},
        lambda batch: {"labels": batch["input_ids"], "ignore_index": ord(" ")},
    ],
    ids=["labels", "shift_labels", "ignore_index"],
)
def test_the_one_count_comes_before_the_decoder(model, events, extra):
    batch = a_batch(2) | extra(a_batch(2))
    loss = model(**batch).loss
    assert events == ["count", "decoder"]
    torch.testing.assert_close(loss, unpatched_copy(model)(**batch).loss)


def test_per_token_losses_count_early_too(model, events):
    token_logprobs(model, a_batch(2))
    assert events == ["count", "decoder"]


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_labels_that_change_meanwhile_are_counted_anew(model, events, name):
    # After a packed batch, late labels are also read to see whether they score the padding.
    apply_kernels(model, strict=True, unpad=False)
    batch, plain = a_batch(2), unpatched_copy(model)
    batch[name] = batch["labels"].clone()

    def change(*_):
        batch[name][0] = -100

    model.model.register_forward_hook(change)
    loss = model(**batch).loss
    assert events == ["count", "decoder", "count"]
    torch.testing.assert_close(loss, plain(**batch).loss)


def test_labels_whose_changes_leave_no_trace_are_counted_late(model, events):
    apply_kernels(model, strict=True, unpad=False)
    with torch.inference_mode():
        token_logprobs(model, a_batch(2))
    assert events == ["decoder", "count"]


def test_an_early_copy_serves_any_ignore_index():
    x, weight = torch.randn(4, 8, device=DEVICE), torch.randn(5, 8, device=DEVICE)
    target = torch.tensor([1, 1, 1, 2], device=DEVICE)
    loss = api.linear_cross_entropy(x, weight, api.with_early_copy(target), ignore_index=2)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x @ weight.T, target, ignore_index=2))


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_outside_the_vocabulary(model, events, label):
    batch = a_batch(2)
    batch["labels"][1, 5] = label
    with pytest.raises(IndexError, match=f"target {label} is outside the vocabulary of {VOCABULARY}"):
        model(**batch)
    assert events == ["count", "decoder"]


@pytest.mark.gpu
@pytest.mark.parametrize("count_on", [None, "cpu", "cuda"])
def test_nothing_after_the_decoder_waits_for_the_device(model, count_on):
    batch = a_batch()
    if count_on is not None:
        batch["num_items_in_batch"] = torch.tensor(50, device=count_on)
    expected = model(**batch).loss
    expected.backward()
    busy = []

    def after_the_decoder(*_):
        # The debug mode does not see a wait for an event, but this one would have ended by then.
        torch.cuda._sleep(2_000_000_000)
        busy.append(torch.cuda.current_stream().record_event())
        torch.cuda.set_sync_debug_mode("error")

    model.model.register_forward_hook(after_the_decoder)
    try:
        loss = model(**batch).loss
        assert not busy[0].query()
        torch.autograd.grad(loss, [model.lm_head.weight, model.model.norm.weight])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(loss, expected)
