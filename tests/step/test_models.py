"""The models that people pick first drop their padding and are replayed, with images where they take them."""

import dataclasses

import pytest
import torch
import transformers
from support import DEVICE
from support.graphs import codes_of, dropped, replayed, report_on
from support.images import (
    GEMMA3_IMAGES,
    GEMMA4_IMAGES,
    GRID_TOWER,
    IMAGE,
    LLAMA4_IMAGES,
    QWEN3_VL_IMAGES,
    image_batch,
)
from support.models import GEMMA4, GPT_OSS, LLAMA, LLAMA4, QWEN4, QWEN4_MOE, slow_unless
from support.older import skip_if_it_keeps_its_padding
from support.steps import Expected, a_batch, assert_same_step, right_padded, step, unpatched_copy

import kernelgraft

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
GPT2 = dataclasses.replace(
    LLAMA, model_type="gpt2", config=dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
)
BERT = dataclasses.replace(
    LLAMA, model_type="bert", config={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
)
MODERNBERT = dataclasses.replace(
    LLAMA,
    model_type="modernbert",
    config={"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2, "head_dim": 12},
)
# Its chunks and its temperature act within these rows.
LLAMA4_LONG = dataclasses.replace(
    LLAMA4,
    config=LLAMA4.config
    | {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5, "no_rope_layers": [1, 0]},
)
# An image's four tokens see each other, but only within the window.
NARROW_WINDOW = dataclasses.replace(GEMMA3_IMAGES, config=GEMMA3_IMAGES.config | {"sliding_window": 2})
TWO_WAY_IMAGES = dataclasses.replace(
    GEMMA4_IMAGES, config=GEMMA4_IMAGES.config | {"use_bidirectional_attention": "vision"}
)
ROWS = {
    "gemma3": GEMMA3_IMAGES,
    "gemma3 with a window shorter than an image": NARROW_WINDOW,
    "gemma4_text": GEMMA4,
    "gemma4": GEMMA4_IMAGES,
    "gemma4 with two-way images": TWO_WAY_IMAGES,
    "qwen3_vl": QWEN3_VL_IMAGES,
    "gpt_oss": GPT_OSS,
    "llama4_text": LLAMA4_LONG,
    "llama4": LLAMA4_IMAGES,
    "gpt2": GPT2,
    "bert": BERT,
    "modernbert": MODERNBERT,
    "qwen4": dataclasses.replace(QWEN4, vision=GRID_TOWER, outer={"image_token_id": IMAGE}),
    "qwen4_moe": dataclasses.replace(QWEN4_MOE, vision=GRID_TOWER, outer={"image_token_id": IMAGE}),
}


@pytest.fixture(autouse=True)
def _graphs(with_graphs):
    """Every test here has them."""


def built(row, auto=None, **changes):
    skip_if_it_keeps_its_padding(row)
    is_encoder = row in (BERT, MODERNBERT)
    return row.build(auto or (transformers.AutoModelForMaskedLM if is_encoder else None), **changes)


@pytest.mark.parametrize(
    ("name", "checkpoints"),
    [slow_unless(not on or name in ("gemma4", "bert"), name, on) for name in ROWS for on in (False, True)],
)
def test_it_drops_its_padding_and_is_replayed(name, checkpoints):
    row = ROWS[name]
    model = built(row)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = a_batch() if row.vision is None else image_batch(model)
    other = a_batch(2) if row.vision is None else image_batch(model, 2)
    expected = Expected(model, batch)
    kernelgraft.apply_kernels(model)
    expected.assert_met_by(model)
    step(model, other)
    before = dropped(model)
    for _ in range(2):
        expected.assert_met_in(step(model, batch))
    assert dropped(model) - before == 2 * (batch["attention_mask"] == 0).sum() > 0, report_on(model, "unpad")
    assert replayed(model) == 3, report_on(model, "cuda_graphs")


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl"])
def test_a_read_of_the_padding_reaches_the_vision_tower(name):
    model = built(ROWS[name])
    kernelgraft.apply_kernels(model)
    assert_same_step(model, image_batch(model), lambda output: output.logits.square().mean())
    assert dropped(model)


def test_an_image_under_the_padding_keeps_it():
    model = built(QWEN3_VL_IMAGES)
    kernelgraft.apply_kernels(model)
    batch = image_batch(model)
    batch["attention_mask"][0, 2] = 0
    assert batch["input_ids"][0, 2] == IMAGE
    del batch["mm_token_type_ids"]
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1], device=DEVICE).expand(3, 3, -1)
    assert_same_step(model, batch)
    assert not dropped(model) and codes_of(model, "unpad") == {"mask"}


def test_shared_keys_under_reentrant_checkpointing():
    """Upstream then gives them no gradient through the later layers, and nor does a replay."""
    model = built(GEMMA4)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    expected = Expected(model, a_batch())
    kernelgraft.apply_kernels(model)
    for _ in range(2):
        expected.assert_met_in(step(model, a_batch()))
    assert replayed(model) == 1


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("row", [BERT, MODERNBERT, GPT2], ids=repr)
def test_a_classifier(row, side):
    """BERT's pooler reads the first position, which may be padding."""
    model, batch = built(row, transformers.AutoModelForSequenceClassification), right_padded()
    if side == "left":
        batch = {name: x.flip(1) for name, x in batch.items()}
    batch["labels"] = torch.tensor([0, 1, 1], device=DEVICE)
    if row is not MODERNBERT:
        batch["token_type_ids"] = batch["input_ids"] % 2
    kernelgraft.apply_kernels(model)
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert dropped(model)


@pytest.mark.parametrize("row", [BERT, GPT2], ids=repr)
def test_all_outputs_are_the_unpatched_models(row):
    model, batch = built(row, transformers.AutoModel).eval(), right_padded() | {"output_hidden_states": True}
    del batch["labels"]
    expected = dict(model(**batch))
    kernelgraft.apply_kernels(model)
    found = dict(model(**batch))
    assert dropped(model) and list(found) == list(expected)
    for name in found.keys() - {"cache", "past_key_values"}:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-4)


def test_a_hook_between_the_model_and_its_layers_is_called():
    model, seen = built(BERT), []
    kernelgraft.apply_kernels(model)
    model.bert.encoder.register_forward_hook(lambda _, args, output: seen.append(output[0].shape[:2]))
    for _ in range(3):
        step(model, right_padded())
    assert seen == [(3, 22)] * 3 and codes_of(model, "unpad") == codes_of(model, "cuda_graphs") == {"hook"}


def test_attention_that_goes_around_the_attention_function_keeps_the_padding():
    model = built(GPT2, reorder_and_upcast_attn=True)
    kernelgraft.apply_kernels(model)
    step(model, right_padded())
    model.set_attn_implementation("eager")
    batch = right_padded()
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert dropped(model) == 30
