"""`DataParallel`, with both replicas on one GPU if there are not two. On a CPU its copies are imitated."""

import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ON_GPU, PACKED_ATTENTION, launches
from support.graphs import codes_of, decoder_of, dropped
from support.models import LLAMA
from support.runs import assert_same_runs, gradients_of, llama_first
from support.steps import batch_of, unpatched_copy
from torch.nn.parallel.scatter_gather import Gather, gather

import kernelgraft
from kernelgraft.graft.fallbacks import Code
from kernelgraft.step.state import state_of
from kernelgraft.swaps.loss import gather as ours
from kernelgraft.swaps.loss.lazy_logits import Logits

pytestmark = [pytest.mark.usefixtures("with_fast_dots"), pytest.mark.filterwarnings("ignore:Was asked to")]
BATCH = batch_of("1" * 12, "1" * 3 + "0" * 9, "1" * 7 + "0" * 5, "1" * 5 + "0" * 7) | {"use_cache": False}
REAL, TARGETS = BATCH["attention_mask"].bool(), BATCH["labels"][:, 1:]
replication = importlib.import_module("torch.nn.parallel.replicate")


def on_cpu(model, **batch):
    has_gradients = torch.is_grad_enabled()

    def run(index, replica):
        with torch.set_grad_enabled(has_gradients):
            return replica(**{k: x.chunk(2)[index] if torch.is_tensor(x) else x for k, x in batch.items()})

    # Triton's interpreter cannot run in two threads at once.
    with ThreadPoolExecutor(1) as thread:
        return gather(list(thread.map(run, (0, 1), replication.replicate(model, [0, 1]))), "cpu")


@pytest.fixture
def parallel(monkeypatch):
    if ON_GPU:
        devices = [0, min(1, torch.cuda.device_count() - 1)]
        yield lambda model, **batch: torch.nn.DataParallel(model, devices)(**batch)
        return
    monkeypatch.setattr(replication, "_get_device_index", lambda device, *_: device)
    monkeypatch.setattr(
        replication,
        "_broadcast_coalesced_reshape",
        lambda tensors, *_, **__: [[x.view_as(x) for x in tensors], [x.clone() for x in tensors]],
    )
    monkeypatch.setattr(Gather, "apply", lambda _, dim, *parts: torch.cat(torch.atleast_1d(parts), dim))
    ours.install.cache_clear()
    yield on_cpu
    ours.install.cache_clear()


def reads(model):
    return state_of(decoder_of(model)).total("reads")


def patched(**changes):
    model = LLAMA.build(num_hidden_layers=1, **changes)
    # Or each replica would add the hooks that record hidden states to tables that all of them share.
    model(**BATCH, output_hidden_states=True)
    kernelgraft.apply_kernels(model)
    return model


def assert_same(model, run):
    """Returns the patched model's launches."""
    results = []
    for each in (unpatched_copy(model), model):
        with launches() as launched:
            loss = run(each)
            trained = [p for p in each.parameters() if p.requires_grad] * loss.requires_grad
            results.append(
                [loss, *(torch.autograd.grad(loss, trained, allow_unused=True) if trained else ())]
            )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    return launched


@llama_first
def test_each_replica_drops_its_padding(row, parallel):
    def run(version):
        model = version.patch(version.build(row))
        loss = parallel(model, **BATCH).loss.mean()
        loss.backward()
        assert not version.patched or (dropped(model) == 21 and not reads(model))
        return gradients_of(model) | {"loss": loss.detach()}

    assert_same_runs(row, run)


LOSSES = {
    "the model's": lambda output: output.loss.mean(),
    "of the logits": lambda output: F.cross_entropy(output.logits[:, :-1].mT, TARGETS, label_smoothing=0.1),
    "of a hidden state too": lambda output: output.loss.sum() + output.hidden_states[1][REAL].square().mean(),
}


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (True, True)])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_is_fused_and_no_logits_are_made(loss, lora, checkpointing, parallel):
    model = patched(lora=lora)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with mock.patch.object(Logits, "compute", side_effect=AssertionError):
        launched = assert_same(model, lambda m: LOSSES[loss](parallel(m, **BATCH, output_hidden_states=True)))
    assert set(launched) >= {"cross_entropy", *PACKED_ATTENTION}
    assert dropped(model) == 21 and not reads(model) and not codes_of(model, "fused_loss")
    assert codes_of(model, "attention") == {Code.DATA_PARALLEL}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("read", [lambda x: x.logits, lambda x: x.hidden_states[1]], ids=["logits", "hidden"])
def test_the_padding_can_be_read_and_have_a_gradient(read, trains, parallel):
    model = patched().train(trains)
    with torch.set_grad_enabled(trains):
        assert_same(model, lambda m: read(parallel(m, **BATCH, output_hidden_states=True)).sin().mean())
    assert dropped(model) == 21 and reads(model) == 2


def test_the_report_counts_whole_logits(parallel):
    model = patched()
    assert_same(model, lambda m: parallel(m, **BATCH).logits.softmax(-1)[REAL].square().sum())
    assert codes_of(model, "fused_loss") == {Code.LOGITS_READ} and not reads(model)


@pytest.mark.parametrize("change", [torch.Tensor.detach, lambda z: z / 2, lambda z: z[:, 1:]])
def test_logits_that_a_hook_has_changed(change, parallel):
    model = patched()
    model.register_forward_hook(lambda _, __, output: {"loss": output.loss, "logits": change(output.logits)})

    def run(each):
        output = parallel(each, **BATCH)
        return output["loss"].sum() + F.cross_entropy(output["logits"][:, -11:].mT, TARGETS)

    assert_same(model, run)


def test_a_cache_is_made_at_once(parallel):
    model = patched(use_cache=True)
    batch = BATCH | {"use_cache": None}
    assert_same(model, lambda each: parallel(each, **batch).past_key_values.layers[0].keys.sum().detach())
    assert codes_of(model, "unpad") == {Code.CACHE}


def test_the_replicas_weights_are_freed_without_a_collection(parallel):
    model, copies = patched(), []
    model.register_forward_hook(
        lambda replica, *_: copies.extend(
            weakref.ref(x.weight) for x in (replica.lm_head, replica.model.layers[0].mlp.up_proj)
        )
    )
    parallel(model, **BATCH).loss.sum().backward()
    gc.disable()
    try:
        copies.clear()
        parallel(model, **BATCH).loss.sum().backward()
        assert len(copies) == 4 and not any(held() is not None for held in copies)
    finally:
        gc.enable()
