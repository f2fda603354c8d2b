"""Qwen4's hyper-connections and its indexer."""

import pytest
import torch
from support import launches
from support.guards import codes_left, warns_of_a_fallback
from support.models import QWEN4, QWEN4_MOE
from support.steps import a_batch, assert_same_step

from kernelgraft import apply_kernels, report

ONE_ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 100, "heads_per_ngram": 2}


def test_a_layer_that_adds_ngram_embeddings_to_its_streams():
    model = QWEN4_MOE.build(**NGRAMS, split_ngram_parts=1)
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model)
    QWEN4_MOE.assert_kernels_ran(launched)
    assert not [str(entry) for entry in report(model).swapped if entry.fallbacks]


def test_a_hook_that_changes_a_sites_results_is_honoured():
    model = QWEN4.build(**ONE_ATTENTION)
    site = model.model.language_model.layers[0].mlp_hyper_connection
    site.register_forward_hook(lambda _, args, out: (out[0], out[1].flip(-1), out[2] * 2))
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert_same_step(model)
    assert launched["mhc_mix_backward"] == 2


def test_a_layer_that_adds_differently_is_left_alone(monkeypatch):
    model = QWEN4.build(**ONE_ATTENTION)
    layer = type(model.model.language_model.layers[0])
    original = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: original(*args, **kwargs).flip(2))
    with pytest.warns(UserWarning, match="DecoderLayer x1 left alone"):
        apply_kernels(model)
    assert codes_left(model) == [("mhc", "formula")]
    assert_same_step(model)


def test_a_hook_in_the_indexer_still_gets_gradients():
    model, seen = QWEN4.build(**ONE_ATTENTION), []
    apply_kernels(model)
    indexer = model.model.language_model.layers[0].self_attn.indexer
    indexer.q_layernorm.register_forward_hook(lambda _, __, queries: seen.append(queries))
    with warns_of_a_fallback():
        model(**a_batch())
    assert torch.autograd.grad(seen[0].sum(), indexer.index_qk_proj.weight)[0].any()
