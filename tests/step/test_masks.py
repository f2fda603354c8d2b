"""A packed batch gets the mask that Transformers would have built, or else keeps its padding."""

import functools
import random
import sys

import numpy
import pytest
import torch
import transformers
from support import DEVICE
from support.graphs import codes_of, dropped
from support.models import DEEPSEEK_V4, GEMMA3, LIKE_LLAMA, LLAMA, QWEN3_NEXT
from support.older import skip_if_it_keeps_its_padding
from support.steps import assert_same_step, batch_of, right_padded, step, unpatched_copy
from transformers import masking_utils

import kernelgraft
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.step.packing import intervals
from kernelgraft.step.packing.tokens import Tokens

_, QWEN2, QWEN3, _ = LIKE_LLAMA
CAUSAL = masking_utils.create_causal_mask


@pytest.fixture(autouse=True)
def _ops_in_pytorch():
    with reference_only():
        yield


def two_way(config, inputs_embeds, attention_mask, **_):
    return masking_utils.create_bidirectional_mask(config, inputs_embeds, attention_mask)


def ignoring_the_padding(**given):
    return CAUSAL(**given | {"attention_mask": torch.ones_like(given["attention_mask"])})


def changed_afterwards(**given):
    mask = CAUSAL(**given)
    return None if mask is None else mask.transpose(2, 3)


def made_by_hand(inputs_embeds, **_):
    width = inputs_embeds.shape[1]
    return inputs_embeds.new_zeros(len(inputs_embeds), 1, width, width)


HELD = {
    "prefix-LM": functools.partial(CAUSAL, or_mask_function=lambda b, h, q, k: k < 5),
    "blocks": functools.partial(CAUSAL, or_mask_function=lambda b, h, q, k: q // 3 == k // 3),
    "two-way": two_way,
}
MASKS = {
    "narrowed": functools.partial(CAUSAL, and_mask_function=lambda b, h, q, k: (q - k) % 2 == 0),
    "ignoring the padding": ignoring_the_padding,
    "changed afterwards": changed_afterwards,
    "made by hand": made_by_hand,
}


def assert_keeps_its_padding(model):
    assert_same_step(model, right_padded())
    assert not dropped(model) and codes_of(model, "unpad") == {"mask"}


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_another_mask_keeps_the_padding(mask, patched_first, monkeypatch):
    model = LLAMA.build()
    if patched_first:
        kernelgraft.apply_kernels(model)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", MASKS[mask])
    if not patched_first:
        kernelgraft.apply_kernels(model)
    assert_keeps_its_padding(model)


@pytest.mark.parametrize("mask", HELD)
def test_a_mask_of_intervals_drops_the_padding(mask, monkeypatch):
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", HELD[mask])
    assert_same_step(model, right_padded())
    assert dropped(model) == 30
    # Without padding, SDPA may get no mask, and is then causal whatever the mask would have been.
    assert_same_step(model, batch_of("1" * 9, "1" * 9))


def given_mask(additive):
    """Two documents in each row, of which the second sees all of itself."""
    real, places = right_padded()["attention_mask"].bool(), torch.arange(22, device=DEVICE)
    first = places < 4
    seen = (first == first[:, None]) & ((places <= places[:, None]) | ~first) & real[:, None, None]
    # A padded query must see something.
    seen |= ~real[:, None, :, None]
    seen &= real[:, None, None]
    return torch.where(seen, 0.0, torch.finfo(torch.float32).min) if additive else seen


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_for_all_queries_and_keys_is_read(additive):
    model, mask = LLAMA.build(), given_mask(additive)
    kernelgraft.apply_kernels(model)
    batch = right_padded() | {"attention_mask": mask}
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert dropped(model) == 30


@pytest.mark.parametrize("change", ["a bias", "a gap", "booleans for eager", "one for each head"])
def test_a_given_mask_that_intervals_cannot_hold_keeps_the_padding_for_that_call(change):
    model, mask = LLAMA.build(), given_mask(additive=change != "booleans for eager")
    if change == "booleans for eager":
        model.set_attn_implementation("eager")
    elif change == "one for each head":
        mask = mask.repeat(1, 4, 1, 1)
    else:
        mask[0, 0, 10, 8] = -1.0 if change == "a bias" else -torch.inf
    kernelgraft.apply_kernels(model)
    batch = right_padded() | {"attention_mask": mask}
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert not dropped(model) and codes_of(model, "unpad") == {"mask"}
    model(**right_padded())
    assert dropped(model) == 30


def test_a_recurrence_reads_left_padding_that_only_attentions_mask_hides():
    skip_if_it_keeps_its_padding(QWEN3_NEXT)
    model, batch = QWEN3_NEXT.build(), batch_of("0000011111", "1111111111")
    causal = torch.ones(10, 10, dtype=torch.bool, device=DEVICE).tril()
    batch["attention_mask"] = causal & batch["attention_mask"].bool()[:, None, None]
    batch["input_ids"][0, :5] = 7
    kernelgraft.apply_kernels(model)
    assert_same_step(model, batch)
    assert not dropped(model) and codes_of(model, "unpad") == {"padding_side"}


def test_a_decoder_that_is_told_to_look_both_ways():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    assert_same_step(model, right_padded() | {"is_causal": False})
    assert dropped(model) == 30


@pytest.mark.parametrize("seed", range(40))
def test_the_intervals_of_any_mask_function_are_those_of_its_mask(seed):
    draw, (rows, width) = random.Random(seed), (3, 17)
    real = numpy.array([[draw.random() < 0.8 for _ in range(width)] for _ in range(rows)])
    documents = torch.tensor([[draw.random() < 0.2 for _ in range(width)] for _ in range(rows)]).cumsum(1)
    parts = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_overlay(draw.randint(1, 9)),
        masking_utils.sliding_window_bidirectional_overlay(draw.randint(0, 9)),
        masking_utils.chunked_overlay(draw.randint(1, 9), torch.tensor([0, 2, 5])),
        masking_utils.packed_sequence_mask_function(documents),
    ]
    function = masking_utils.and_masks(*draw.sample(parts, draw.randint(1, 3)))
    tokens, places = Tokens(real, real).with_last_left_padding(), torch.arange(width)
    dense = function(torch.arange(rows)[:, None, None], 0, places[:, None], places)
    dense = dense.expand(rows, width, width) & torch.from_numpy(real)[:, None]
    kept = torch.from_numpy(tokens.kept).flatten()
    expected = torch.block_diag(*dense)[kept][:, kept]
    for found in (intervals.of_function(function, tokens), intervals.of_dense(dense[:, None], tokens)):
        first, last = torch.from_numpy(intervals.packed(found, tokens, len(expected)))
        queries = torch.arange(len(expected))[:, None]
        assert torch.equal((first <= queries) & (queries < last), expected)


def test_a_models_own_attention_keeps_the_padding_under_a_mask_that_sees_it(monkeypatch):
    model = DEEPSEEK_V4.build()
    kernelgraft.apply_kernels(model)
    model(**right_padded())
    before = dropped(model)
    monkeypatch.setattr(
        sys.modules[type(model).__module__], "create_sliding_window_causal_mask", made_by_hand
    )
    assert_same_step(model, right_padded())
    assert dropped(model) == before > 0


def test_a_registered_mask_keeps_the_padding(monkeypatch):
    def local(*args, mask_function, **kwargs):
        narrow = masking_utils.and_masks(mask_function, masking_utils.sliding_window_overlay(4))
        return masking_utils.sdpa_mask(
            *args, mask_function=narrow, **kwargs | {"allow_is_causal_skip": False}
        )

    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", local)
    assert_keeps_its_padding(model)


@pytest.mark.parametrize("row", [QWEN2, QWEN3, GEMMA3], ids=repr)
def test_the_window_is_the_masks_and_not_the_layers(row):
    windows = {} if row is GEMMA3 else {"use_sliding_window": True, "max_window_layers": 0}
    model = row.build(sliding_window=64, **windows)
    kernelgraft.apply_kernels(model)
    model.config.sliding_window = 4
    assert_same_step(model, right_padded())
    assert dropped(model)


def test_a_pruned_layer_moves_the_windows():
    kinds = ["sliding_attention", "full_attention"] * 2
    model = GEMMA3.build(sliding_window=4, num_hidden_layers=4, layer_types=kinds, use_cache=False)
    del model.model.layers[0]
    model.config.num_hidden_layers = 3
    kernelgraft.apply_kernels(model)
    assert_same_step(model, right_padded())
    assert dropped(model)


def test_a_keyword_that_sdpa_reads_is_not_swallowed():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    batch = right_padded() | {"position_bias": torch.randn(1, 4, 22, 22, device=DEVICE)}
    torch.testing.assert_close(step(model, batch), step(unpatched_copy(model), batch), rtol=1e-3, atol=1e-5)
    assert not dropped(model)


def test_one_position_for_all_tokens():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model)
    assert_same_step(model, right_padded() | {"position_ids": torch.tensor([[3]], device=DEVICE)})
    tokens = right_padded()["input_ids"]
    assert_same_step(model, {"input_ids": tokens, "labels": tokens, "position_ids": tokens[:1, :1]})
