"""The patching contract, checked for each row of the table of architectures."""

import inspect

import pytest
import torch
import transformers
from support import DEVICE, ON_GPU, besides_attention, launches
from support.guards import left_unexpectedly
from support.models import LEADS, MODELS, every_model, slow_unless, with_lora
from support.older import keeps_its_scan, picks_query_by_query
from support.steps import a_batch, assert_bit_identical, assert_same_step, step, unpatched_copy
from transformers import AutoModel

import kernelgraft
from kernelgraft import apply_kernels, report, verify
from kernelgraft.patching.table import ARCHITECTURES

leads_first = pytest.mark.parametrize("row", [slow_unless(row in LEADS, row) for row in MODELS], ids=repr)


def family_call(row):
    return getattr(kernelgraft, f"apply_kernels_to_{row.family}")


def left_by_surprise(row, model):
    left = left_unexpectedly(model)
    return [e for e in left if not (keeps_its_scan(row) and e.switch == "linear_attention")]


def test_every_architecture_has_a_row():
    assert {row.model_type for row in MODELS} == set(ARCHITECTURES)


@every_model
def test_every_kernel_runs_as_often_as_it_should(row):
    model = row.build(lora=True)
    family_call(row)(model, strict=True)
    with launches() as launched:
        model(**a_batch())
    # Two for each block of experts, and two more where this PEFT takes "all-linear" to mean them too.
    assert launched.pop("experts_matmul", 0) in (n * launched["experts_collect"] for n in (2, 4))
    launched = besides_attention(launched)
    assert launched.keys() == row.forward.keys() if picks_query_by_query(model) else launched == row.forward
    assert not left_by_surprise(row, model)


@leads_first
def test_the_model_stays_the_same_model(row):
    def description(model):
        modules = [(path, str(type(m)), inspect.signature(m.forward)) for path, m in model.named_modules()]
        return modules, [(name, id(p)) for name, p in model.named_parameters()], list(model.state_dict())

    model = row.build()
    before, classes, text = description(model), [type(m) for m in model.modules()], repr(model)
    apply_kernels(model)
    assert description(model) == before
    assert repr(model) == text
    assert all(map(isinstance, model.modules(), classes))


@leads_first
def test_nothing_leaks_and_undo_is_exact(row):
    first, second = row.build().eval(), row.build().eval()
    before, classes = first(**a_batch()).logits, [type(m) for m in first.modules()]
    patch = apply_kernels(first)
    with launches() as launched:
        assert_bit_identical(second(**a_batch()).logits, before)
        patch.undo()
        assert_bit_identical(first(**a_batch()).logits, before)
    assert not launched
    assert [type(m) for m in first.modules()] == classes


@leads_first
def test_a_checkpoint_is_the_unpatched_models(row, tmp_path):
    model = row.build()
    model.save_pretrained(tmp_path / "plain")
    apply_kernels(model)
    model.save_pretrained(tmp_path / "patched")
    plain, patched = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("plain", "patched")
    )
    assert "model.safetensors" in patched
    assert patched == plain


@every_model
def test_the_call_without_a_model_patches_later_ones(row):
    earlier = row.build()
    with family_call(row)(strict=True):
        later = row.build()
    assert not report(earlier).swapped
    assert not left_by_surprise(row, later)
    assert not report(row.build()).swapped


@every_model
def test_a_full_size_model_passes_every_probe(row):
    """With the default config, whose vocabulary, limits and Sinkhorn rounds are a real model's."""
    config = type(row.make_config())()
    text = config.get_text_config()
    if "num_hidden_layers" in vars(text):
        text.num_hidden_layers = 4
    text.num_key_value_heads = text.num_key_value_heads or text.num_attention_heads
    # Qwen4's experimental config has no default for its indexer.
    vars(text).update(
        {
            name: row.config[name]
            for name in row.config
            if vars(text).get(name, 0) is None and "indexer" in name
        }
    )
    with torch.device("meta"):
        model = row.auto.from_config(config)
    apply_kernels(model, strict=True)
    assert "fused_loss" in {entry.switch for entry in report(model).swapped}


@leads_first
def test_the_base_model(row):
    model = row.build(AutoModel)
    apply_kernels(model, strict=True)
    batch = {"input_ids": a_batch()["input_ids"]}
    with launches() as launched:
        assert_same_step(model, batch, lambda output: output.last_hidden_state.sin().mean())
    assert set(row.forward) - set(launched) == {"cross_entropy"}


@leads_first
def test_hidden_states_are_still_recorded(row):
    model = row.build().eval()
    expected = model(**a_batch(), output_hidden_states=True).hidden_states
    apply_kernels(model)
    found = model(**a_batch(), output_hidden_states=True).hidden_states
    assert len(found) > 2
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@leads_first
def test_generation_gives_the_same_tokens(row):
    model = row.build().eval()
    prompt = a_batch()["input_ids"][:2, :9]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "do_sample": False}
    expected = model.generate(prompt, **options)
    apply_kernels(model, strict=True)
    with launches() as launched:
        assert torch.equal(model.generate(prompt, **options), expected)
    assert "norm_forward" in launched


@leads_first
def test_verify_passes(row):
    verdict = verify(row.build(), a_batch())
    assert verdict, verdict


@pytest.mark.parametrize("row", MODELS[:2], ids=repr)
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("lora", [False, True], ids=["bare", "lora"])
def test_classification(row, task, lora):
    model = row.build(getattr(transformers, f"AutoModelFor{task}"), classifier_dropout=0.0)
    if lora:
        kind = "SEQ_CLS" if "Sequence" in task else "TOKEN_CLS"
        model = with_lora(model, task_type=kind, target_modules=["q_proj", "up_proj"])
    # Enough rows that the error is not that of a few logits alone.
    batch = a_batch(24)
    batch["labels"] = (batch["input_ids"][:, 0] if "Sequence" in task else batch["input_ids"]) % 2
    family_call(row)(model, strict=True)
    with launches() as launched:
        assert_same_step(model, batch)
    assert set(row.forward) - set(launched) == {"cross_entropy"}


@pytest.mark.parametrize("row", MODELS[:2], ids=repr)
def test_compile_with_a_quarter_of_the_labels_ignored(row):
    torch.compiler.reset()
    model = row.build(num_hidden_layers=1, use_cache=False)
    apply_kernels(model, strict=True)
    tokens = a_batch()["input_ids"][:, :12]
    batch = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(torch.arange(12, device=DEVICE) % 4 == 1, -100),
    }
    plain = unpatched_copy(model)
    expected = step(plain, batch)
    model.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with launches() as launched:
        torch.testing.assert_close(step(model, batch), expected)
    row.assert_kernels_ran(launched)
    torch.testing.assert_close(
        model(**batch).logits.sum(-1), plain(**batch).logits.sum(-1), rtol=1e-4, atol=1e-4
    )
