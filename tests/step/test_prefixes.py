"""Rows that begin alike run that beginning once, with the unpatched model's loss and gradients."""

import random

import numpy
import pytest
import torch
from support import DEVICE, launches
from support.flash import use_stand_in
from support.graphs import codes_of, decoder_of, replayed, report_on
from support.images import GEMMA3_IMAGES, LLAVA, image_batch
from support.models import (
    GEMMA3,
    GEMMA4,
    GPT_OSS,
    LIKE_LLAMA,
    LLAMA,
    LLAMA4,
    PAD,
    QWEN3_MOE,
    QWEN3_NEXT,
    with_lora,
)
from support.older import skip_if_it_keeps_its_padding
from support.steps import Expected, assert_same_step, step, unpatched_copy

import kernelgraft
from kernelgraft.step.packing import prefixes
from kernelgraft.step.packing.contents import Contents
from kernelgraft.step.packing.tokens import Tokens
from kernelgraft.step.state import state_of

MISTRAL = LIKE_LLAMA[0]
SWITCH = "share_prefixes"
PROMPT = "the same prompt:"
# Two forks, one row that is a prefix of another, two equal rows, and one that shares nothing.
ROWS = [PROMPT + "yes, surely", "another", PROMPT + "no", PROMPT + "yes, maybe not", PROMPT, PROMPT + "no"]
SHARED = 4 * len(PROMPT) + len("yes, ") + len("no")


@pytest.fixture(autouse=True)
def _graphs(request):
    if "kernels" not in request.node.name:
        request.getfixturevalue("with_graphs")


def batch_of(rows=ROWS):
    """An underscore is padding."""
    width = max(map(len, rows))
    tokens = torch.tensor([list(row.ljust(width, "_").encode()) for row in rows], device=DEVICE)
    real = tokens != ord("_")
    tokens = tokens.masked_fill(~real, PAD)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}


def shared(model):
    return state_of(decoder_of(model)).total("shared")


def patched(row=LLAMA, switches=None, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    kernelgraft.apply_kernels(model, **switches or {})
    return model


@pytest.mark.parametrize("row", [LLAMA, MISTRAL, GEMMA3, GPT_OSS, GEMMA4, LLAMA4], ids=repr)
def test_a_shared_prefix_runs_once_and_is_replayed(row):
    """The windows reach across the forks."""
    model = patched(row)
    expected = Expected(model, batch_of())
    expected.assert_met_by(model)
    assert shared(model) == SHARED, report_on(model, SWITCH)
    step(model, batch_of([text[:7] for text in ROWS]))
    expected.assert_met_in(step(model, batch_of()))
    assert replayed(model) == 2 and f"{shared(model):,} tokens" in report_on(model, SWITCH)
    assert "shared" in kernelgraft.report(model).summary


def test_the_kernels_run_on_a_tree(with_fast_dots):
    model = patched(MISTRAL)
    with launches() as launched:
        assert_same_step(model, batch_of())
    assert shared(model) == SHARED and launched["attention_by_key"] == 2


def test_a_flash_attentions_window_reaches_across_a_fork(monkeypatch):
    model = patched(MISTRAL)
    use_stand_in(model, "flash_attention_2", monkeypatch)
    assert_same_step(model, batch_of())
    assert shared(model) == SHARED


def test_prompts_that_are_padded_on_the_left():
    model, rows = patched(), ["___a prompt:yes", "___a prompt:no", "one of more:yes", "one of more:not so"]
    assert_same_step(model, batch_of(rows))
    assert shared(model) == 1 + len("a prompt:") + len("one of more:")


def test_full_rows_without_a_mask():
    model, batch = patched(), batch_of([PROMPT + "a", PROMPT + "b"])
    del batch["attention_mask"]
    assert_same_step(model, batch)
    assert shared(model) == len(PROMPT)


def test_a_routers_loss_counts_a_token_as_often_as_it_stood():
    model = patched(QWEN3_MOE, output_router_logits=True, router_aux_loss_coef=10.0)
    assert_same_step(model, batch_of())
    assert shared(model) == SHARED


def test_a_hook_on_a_hidden_state_sees_each_rows_own_gradient():
    model, seen = patched(), []
    for each in (model, unpatched_copy(model)):
        output = each(**batch_of(), output_hidden_states=True)
        output.hidden_states[1].register_hook(seen.append)
        output.loss.backward()
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-6)
    assert shared(model) == SHARED


def test_a_read_of_the_padding():
    model = patched()
    assert_same_step(model, batch_of(), lambda output: output.logits.square().mean())
    assert shared(model) == SHARED


def at_other_positions(model):
    batch = batch_of()
    positions = torch.arange(batch["input_ids"].shape[1], device=DEVICE).repeat(len(ROWS), 1)
    positions[2] *= 2
    return batch | {"position_ids": positions}


def as_embeddings(model):
    batch = batch_of()
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    return batch | {"inputs_embeds": embeddings.detach().requires_grad_()}


def with_a_hooked_embedding(model):
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, y: y * torch.arange(1, len(y) + 1, device=DEVICE)[:, None, None]
    )
    return batch_of()


@pytest.mark.parametrize(
    ("prepare", "code"),
    [
        (at_other_positions, "argument"),
        (as_embeddings, "argument"),
        (with_a_hooked_embedding, "hook"),
        (lambda _: batch_of() | {"is_causal": False}, "mask"),
    ],
    ids=["positions", "embeddings with a gradient", "a hook", "two-way"],
)
def test_rows_that_only_seem_alike_stay_apart(prepare, code):
    model = patched()
    batch = prepare(model)
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert not shared(model) and codes_of(model, SWITCH) == {code}


def test_dropout_must_differ_between_rows():
    model = with_lora(LLAMA.build(), lora_dropout=0.5)
    kernelgraft.apply_kernels(model)
    logits = model(**batch_of()).logits
    assert not torch.allclose(logits[2, 3], logits[5, 3])
    assert not shared(model) and codes_of(model, SWITCH) == {"dropout"}
    with torch.no_grad():
        model.eval()(**batch_of(), use_cache=False)
    assert shared(model) == SHARED


@pytest.mark.parametrize("noise", ["a module in training mode", "no setting"])
def test_equal_rows_draw_their_own_noise_in_evaluation(noise, monkeypatch):
    model = patched(attention_dropout=0.5).eval()
    model.model.layers[0].self_attn.train()
    if noise == "no setting":
        monkeypatch.setattr(Contents, "drops_out", lambda _: False)
    with torch.no_grad():
        logits = model(**batch_of([PROMPT] * 2), use_cache=False).logits
    assert not torch.allclose(logits[0], logits[1]) and not shared(model)


def test_a_recurrence_goes_without_and_says_so():
    model = patched(QWEN3_NEXT)
    assert_same_step(model, batch_of())
    assert not shared(model) and "recurrence" in report_on(model, SWITCH)


@pytest.mark.parametrize("same_images", [True, False])
@pytest.mark.parametrize("row", [LLAVA, GEMMA3_IMAGES], ids=repr)
def test_images_must_agree_too(row, same_images):
    """The tokens of Gemma 3's images see each other, which a tree cannot hold."""
    model = patched(row).eval()
    # A matmul may round equal rows differently, and only equal embeddings are shared.
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, y: y.bfloat16().float())
    batch = {name: x[[0, 0]] for name, x in image_batch(model).items()}
    batch["pixel_values"][1] += not same_images
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).loss, unpatched_copy(model)(**batch).loss)
    assert (shared(model) > 1) == (same_images and row is LLAVA)


@pytest.mark.parametrize("switch", [SWITCH, "unpad"])
def test_the_switch(switch):
    model = patched(switches={switch: False})
    assert_same_step(model, batch_of())
    assert not shared(model) and "switched off" in report_on(model, SWITCH)


@pytest.mark.parametrize("seed", range(40))
def test_each_token_of_a_tree_sees_the_tokens_before_it_in_its_rows(seed):
    draw, (rows, width) = random.Random(seed), (7, 9)
    ids = numpy.array([[draw.random() < 0.2 for _ in range(width)] for _ in range(rows)], int)
    spans = numpy.array([(draw.choice((0, 0, 2)), draw.randint(3, width)) for _ in range(rows)])
    real = (spans[:, :1] <= numpy.arange(width)) & (numpy.arange(width) < spans[:, 1:])
    tokens, window = Tokens(real, real, ids=ids).with_last_left_padding(), draw.choice((None, 1, 2, 4))
    tree = prefixes.tree_of(tokens)
    first, last = prefixes.intervals_in(tree, tokens, window, len(tree.indices))
    columns, sources = tree.indices % width, tree.sources.reshape(rows, width)
    for row, column in zip(*tokens.kept.nonzero(), strict=True):
        query = sources[row, column]
        seen = (first <= query) & (query < last) & (column - columns < (window or width))
        before = [key for key in range(column + 1) if real[row, key] and column - key < (window or width)]
        assert numpy.flatnonzero(seen).tolist() == sources[row, before].tolist()
        assert ids.ravel()[tree.indices[query]] == ids[row, column] and columns[query] == column
