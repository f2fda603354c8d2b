"""Whichever of Transformers' attentions was asked for, ours runs with that one's meaning.

The flash attentions are stand-ins under their names.
"""

import dataclasses
import sys

import pytest
import torch
from support import DEVICE, launches
from support.flash import HUB, use_stand_in
from support.graphs import codes_of, dropped, replayed, report_on
from support.models import GEMMA3, GPT_OSS, LIKE_LLAMA, LLAMA, QWEN3_NEXT, slow_unless
from support.older import skip_if_it_keeps_its_padding
from support.steps import assert_same_step, batch_of, right_padded, step, unpatched_copy
from transformers.integrations import flash_attention

import kernelgraft

MISTRAL, _, QWEN3, _ = LIKE_LLAMA
# The cap is low enough to be met.
GEMMA2 = dataclasses.replace(
    GEMMA3,
    model_type="gemma2",
    config=GEMMA3.config | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
)
FLASH = "flash_attention_2"
pytestmark = pytest.mark.usefixtures("ops_in_pytorch")


def patched(row, attention, monkeypatch, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    if "flash" in attention:
        use_stand_in(model, attention, monkeypatch)
    else:
        model.set_attn_implementation(attention)
    kernelgraft.apply_kernels(model)
    return model


@pytest.mark.parametrize(
    ("row", "attention"),
    [
        slow_unless(attention != HUB or row is GPT_OSS, row, attention)
        for row in (LLAMA, MISTRAL, GEMMA2, GPT_OSS, QWEN3_NEXT)
        for attention in ("eager", FLASH, HUB)
    ],
    ids=str,
)
def test_the_padding_is_dropped(row, attention, monkeypatch):
    """Only the second of the flash attentions applies gpt-oss's sinks."""
    model = patched(row, attention, monkeypatch)
    # In float64, eager attention gives NaN where a window holds only padding.
    assert_same_step(model, batch_of("1" * 20, "1" * 13 + "0" * 7, "1" * 16 + "0" * 4))
    assert dropped(model) == 11, report_on(model, "unpad")


@pytest.mark.parametrize(
    ("row", "attention"), [(GEMMA2, "eager"), (GPT_OSS, "eager"), (MISTRAL, FLASH)], ids=str
)
def test_the_kernels_run_on_full_rows_too(row, attention, monkeypatch, with_fast_dots):
    model = patched(row, attention, monkeypatch)
    with launches() as launched:
        assert_same_step(model, batch_of("1" * 12, "1" * 12))
    assert launched["attention_by_key"] == 2


def test_full_causal_rows_stay_with_sdpa_and_not_our_kernels(monkeypatch, with_fast_dots):
    model = patched(GEMMA3, "sdpa", monkeypatch)
    kernelgraft.apply_kernels(model, cuda_graphs=False)
    with launches() as launched:
        assert_same_step(model, batch_of("1" * 12, "1" * 12))
    # Only the layer with a window.
    assert launched["attention_by_key"] == 1


def test_sdpa_ignores_a_cap_or_refuses_it_as_it_does_unpatched(monkeypatch):
    model = patched(GEMMA2, "eager", monkeypatch)
    model.config._attn_implementation = "sdpa"
    try:
        unpatched_copy(model)(**right_padded())
    except ValueError:
        with pytest.raises(ValueError, match="softcap"):
            model(**right_padded())
    else:
        assert_same_step(model, right_padded())
        assert dropped(model)


@pytest.mark.parametrize("row", [LLAMA, GEMMA2], ids=repr)
def test_flex_attention(row, monkeypatch):
    """Its meaning is eager's, which runs here without a compiler."""
    model = patched(row, "eager", monkeypatch)
    expected = step(unpatched_copy(model), right_padded())
    model.set_attn_implementation("flex_attention")
    torch.testing.assert_close(step(model, right_padded()), expected, rtol=1e-3, atol=1e-5)
    assert dropped(model) == 30


@pytest.mark.gpu
@pytest.mark.slow
def test_flex_attention_itself(monkeypatch):
    model = patched(GEMMA2, "flex_attention", monkeypatch)
    expected = step(unpatched_copy(model), right_padded())
    torch.testing.assert_close(step(model, right_padded()), expected, rtol=1e-3, atol=1e-5)
    assert dropped(model) == 30


def test_flash_takes_the_layers_window_and_not_the_masks(monkeypatch):
    model = patched(QWEN3, FLASH, monkeypatch, use_sliding_window=True, max_window_layers=0, sliding_window=4)
    model.config.sliding_window = 64
    assert_same_step(model, right_padded())
    assert dropped(model)


def test_flash_with_left_padding(monkeypatch):
    model, batch = patched(LLAMA, FLASH, monkeypatch), batch_of("0000011111", "1111111111")
    assert_same_step(
        model, batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
    )
    assert dropped(model) == 4 and not codes_of(model, "unpad")


def documents(rows=1, **given):
    positions = torch.tensor([[*range(7), *range(5), 0, *range(3)]] * rows, device=DEVICE)
    tokens = torch.randint(3, 100, positions.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False} | given


def with_bounds():
    bounds = torch.tensor([0, 4, 16], dtype=torch.int32, device=DEVICE)
    return documents(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=12, max_length_k=12)


@pytest.mark.parametrize(
    "batch",
    [
        documents,
        with_bounds,
        lambda: documents(attention_mask=torch.ones(1, 16, device=DEVICE)),
        lambda: documents(rows=2),
    ],
    ids=["by positions", "by bounds", "under a mask that hides nothing", "not in two rows"],
)
def test_flash_finds_documents_in_its_own_way_and_is_replayed(batch, monkeypatch, with_graphs):
    model = patched(LLAMA, FLASH, monkeypatch)
    assert_same_step(model, batch())
    expected = step(unpatched_copy(model), batch())
    for _ in range(2):
        torch.testing.assert_close(step(model, batch()), expected, rtol=1e-3, atol=1e-5)
    assert replayed(model) == 2, report_on(model, "cuda_graphs")


def test_a_wrapper_inside_flash_attention_falls_back(monkeypatch):
    model, stock = patched(LLAMA, FLASH, monkeypatch), flash_attention._flash_attention_forward
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda *a, **k: stock(*a, **k) / 2)
    assert_same_step(model, right_padded())
    assert not dropped(model) and codes_of(model, "unpad") == {"replaced"}


def test_someones_own_eager_function_falls_back(monkeypatch):
    home = sys.modules[type(LLAMA.build()).__module__]
    stock = home.eager_attention_forward
    monkeypatch.setattr(home, "eager_attention_forward", lambda *a, **k: stock(*a, **k))
    model = patched(LLAMA, "eager", monkeypatch)
    assert_same_step(model, right_padded())
    assert not dropped(model) and codes_of(model, "unpad") == {"replaced"}


def test_attention_weights_fall_back(monkeypatch):
    model, batch = patched(LLAMA, "eager", monkeypatch), right_padded() | {"output_attentions": True}
    torch.testing.assert_close(model(**batch).attentions, unpatched_copy(model)(**batch).attentions)
    assert not dropped(model) and codes_of(model, "unpad") == {"recorded_outputs"}
