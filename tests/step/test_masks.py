"""A flattened batch gets the mask that Transformers would have built, or else keeps its padding."""

import functools

import pytest
import torch
import transformers
from support import DEVICE
from support.graphs import codes_of, dropped
from support.models import GEMMA3, GPT_OSS, LIKE_LLAMA, LLAMA
from support.steps import assert_same_step, right_padded, step, unpatched_copy
from transformers import masking_utils

import kernelgraft
from kernelgraft.kernels.runtime.device import reference_only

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


MASKS = {
    "prefix-LM": functools.partial(CAUSAL, or_mask_function=lambda b, h, q, k: k < 5),
    "narrowed": functools.partial(CAUSAL, and_mask_function=lambda b, h, q, k: (q - k) % 2 == 0),
    "two-way": two_way,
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


def test_a_models_own_attention_keeps_the_padding_under_a_mask_that_sees_it(monkeypatch):
    model = GPT_OSS.build()
    kernelgraft.apply_kernels(model)
    model(**right_padded())
    before = dropped(model)
    monkeypatch.setattr(transformers.models.gpt_oss.modeling_gpt_oss, "create_causal_mask", made_by_hand)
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
