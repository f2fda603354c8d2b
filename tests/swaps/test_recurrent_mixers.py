"""Mamba-2 and KDA layers in every type that has them. `test_linear_attention.py` has the delta rule's."""

import functools
import importlib
import sys
import warnings

import pytest
import torch
from support import DEVICE, ON_GPU, launches
from support.documents import LENGTHS, SeparatelyUnlessPatched, packed_batch
from support.faults import one_percent_off
from support.graphs import codes_of, dropped, report_on
from support.guards import codes_left, left_unexpectedly, warns_of_a_fallback
from support.models import (
    BAMBA,
    FALCON_H1,
    GLM5_NEXT,
    GRANITE_HYBRID,
    HAS_MAMBA_HELPERS,
    KDA_MODELS,
    KIMI_LINEAR,
    MAMBA2,
    MAMBA_MODELS,
    NEMOTRON_H,
    PAD,
    ZAMBA2,
    slow_unless,
    with_lora,
)
from support.older import (
    attends_across_documents,
    keeps_its_scan,
    skip_if_it_keeps_its_padding,
    skip_if_it_mixes_rows_while_decoding,
)
from support.steps import Expected, a_batch, assert_same_step, batch_of, right_padded, step, unpatched_copy
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgraft import apply_kernels, report, verify
from kernelgraft.graft.classes import swaps_of
from kernelgraft.graft.rebind import plain_function
from kernelgraft.kernels.ops.forget_gate import ForgetGateFunction
from kernelgraft.kernels.ops.recurrence.autograd import RecurrenceFunction
from kernelgraft.kernels.runtime.torch_private import tree_map_only
from kernelgraft.swaps.packed_batch import is_recurrent

ROWS = [*MAMBA_MODELS, *KDA_MODELS]
TABLED = [NEMOTRON_H, GLM5_NEXT]
tabled_first = pytest.mark.parametrize("row", [slow_unless(row in TABLED, row) for row in ROWS], ids=repr)
tabled = pytest.mark.parametrize("row", TABLED, ids=repr)

ONLY_MIXERS = {
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": ["mamba", "moe"]},
    "mamba2": {},
    "bamba": {"attn_layer_indices": []},
    "granitemoehybrid": {"layer_types": ["mamba"] * 2},
    "glm5_next": {"layer_types": ["linear_attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention"] * 2},
}


def patched(row, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    apply_kernels(model, strict=True)
    return model


def mixers_of(model):
    return list(filter(is_recurrent, model.modules()))


def assert_mixers_ran(row, model, launched):
    assert set(launched) >= {*row.forward, *row.backward}
    found = report(model)
    assert not [entry for entry in found.left if entry.switch in ("linear_attention", "norm")]
    assert not [entry for entry in found.swapped if entry.fallbacks]


def assert_same_step_on_kernels(row, model, batch=None, **options):
    with launches() as launched:
        assert_same_step(model, batch, **options)
    assert_mixers_ran(row, model, launched)


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_a_padded_batch_runs_on_its_real_tokens(row):
    model = patched(row)
    assert_same_step_on_kernels(row, model, right_padded())
    assert dropped(model) == 30, report_on(model, "unpad")


def left_padded():
    return batch_of("1" * 14, "0" * 9 + "1" * 5, "00" + "1" * 9 + "000")


@tabled_first
def test_padding_on_the_left(row):
    model = patched(row)
    assert_same_step_on_kernels(row, model, left_padded())
    assert bool(dropped(model)) == (row is not GLM5_NEXT)


def test_padding_that_reaches_the_tokens_through_a_bias_stays():
    model = patched(NEMOTRON_H, use_bias=True)
    assert_same_step_on_kernels(NEMOTRON_H, model, left_padded())
    assert not dropped(model) and codes_of(model, "unpad") == {"padding_side"}


@pytest.mark.parametrize("row", [slow_unless(row is BAMBA, row) for row in ROWS], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float32, torch.bfloat16)],
    ids=["weights", "autocast"],
)
def test_in_bfloat16(row, dtype, autocast):
    # At a clamp that is met, bf16's rounding flips gradients by chance.
    changes = {"swiglu_limit": 10.0} if row is GLM5_NEXT else {}
    # A_log's gradient is about one cancelling sum, so plain PyTorch's error needs draws that differ in bf16.
    model = patched(row, dtype=dtype, **changes)
    assert_same_step_on_kernels(row, model, autocast=autocast, nudged_in=autocast)


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        (FALCON_H1, {"mamba_rms_norm": False}),
        (FALCON_H1, {"mamba_norm_before_gate": True}),
        (MAMBA2, {"time_step_limit": (0.01, 0.05), "use_conv_bias": False, "residual_in_fp32": False}),
        (GLM5_NEXT, {"linear_lower_bound": None}),
    ],
    ids=["no norm", "gate after the norm", "limits", "unbounded decay"],
)
@pytest.mark.slow
def test_other_settings(row, changes):
    model = patched(row, **changes)
    assert_same_step_on_kernels(row, model)
    assert_generates_the_same(model)


@tabled_first
@pytest.mark.parametrize("reentrant", [False, slow_unless(False, True)])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing(row, reentrant):
    model = patched(row)
    expected = Expected(model, right_padded())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as launched:
        expected.assert_met_by(model)
    assert_mixers_ran(row, model, launched)
    assert dropped(model)


@tabled_first
def test_adapters_on_a_mixer_are_fused(row):
    targets = ["in_proj"] if row in MAMBA_MODELS else ["q_proj", "k_proj", "v_proj", "f_b_proj", "b_proj"]
    model = with_lora(patched(row), target_modules=targets)
    with launches() as launched:
        assert_same_step(model, right_padded(), autocast=torch.bfloat16)
    assert {"conv_backward", "recurrence_scan_backward", "lora_down_gradient"} <= set(launched)
    fused = {entry.module_class for entry in report(model).swapped if entry.switch == "lora"}
    assert type(mixers_of(model)[0]).__name__ in fused and dropped(model)


def packed_cases():
    for row in ROWS:
        yield slow_unless(row in (*TABLED, MAMBA2, GRANITE_HYBRID, ZAMBA2), row, "position_ids")
        if row.model_type in ONLY_MIXERS:
            yield from (slow_unless(row is NEMOTRON_H, row, name) for name in ("cu_seq_lens_q", "seq_idx"))


@pytest.mark.parametrize(("row", "told_by"), list(packed_cases()), ids=str)
def test_packed_documents_equal_separate_runs(row, told_by):
    # Upstream's softmax attention goes by the positions alone, if by anything.
    has_attention = told_by == "position_ids" and not attends_across_documents(row)
    model = patched(row, **{} if has_attention else ONLY_MIXERS[row.model_type])
    with launches() as launched:
        assert_same_step(SeparatelyUnlessPatched(model), packed_batch(told_by), objective=lambda loss: loss)
    assert_mixers_ran(row, model, launched)
    assert "reads across documents" not in report_on(model, "unpad")


@pytest.mark.parametrize("told_by", ["position_ids", "seq_idx"])
def test_glm_gives_each_document_a_row_and_drops_that_padding(told_by):
    model, batch = patched(GLM5_NEXT), packed_batch(told_by)
    asked = {"output_hidden_states": True, "output_router_logits": True, "use_cache": False}
    two_rows = {name: x.repeat(2, 1) for name, x in batch.items() if name != "use_cache"}
    with torch.no_grad():
        found = model(**two_rows, **asked)
        alone = [unpatched_copy(model)(tokens, **asked) for tokens in batch["input_ids"].split(LENGTHS, 1)]
    assert dropped(model)
    for name, axis in (("hidden_states", 1), ("router_logits", 0)):
        for layer, ours in enumerate(found[name]):
            theirs = torch.cat([output[name][layer] for output in alone], axis)
            torch.testing.assert_close(ours, torch.cat([theirs] * 2), rtol=1e-3, atol=1e-4)


def test_glms_rows_for_documents_have_no_width_at_which_cudnn_gives_nan():
    model, widths = patched(GLM5_NEXT, dtype=torch.bfloat16), []
    indexer = model.model.language_model.layers[1].self_attn.indexer
    indexer.wk.register_forward_hook(lambda _, __, keys: widths.append(keys.shape[1]))
    tokens = torch.randint(PAD, (1, 69), device=DEVICE)
    positions = torch.arange(69, device=DEVICE)[None] % 64
    model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss.backward()
    assert widths == [128]
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@tabled
def test_documents_inside_padded_rows_stay_apart(row):
    model, batch = patched(row, use_cache=False, **ONLY_MIXERS[row.model_type]), right_padded()
    batch["position_ids"] = torch.arange(batch["labels"].shape[1], device=DEVICE)[None] % 9
    flattened = model(**batch).loss
    assert dropped(model)
    apply_kernels(model, unpad=False)
    torch.testing.assert_close(flattened, model(**batch).loss)
    assert not torch.allclose(flattened, unpatched_copy(model)(**batch).loss)


@tabled_first
def test_verify_takes_separate_runs_as_the_reference(row):
    verdict = verify(patched(row), packed_batch())
    assert verdict, verdict


@pytest.mark.parametrize(
    ("row", "function", "culprit"),
    [
        (NEMOTRON_H, RecurrenceFunction, "layers.0.mixer"),
        (KIMI_LINEAR, ForgetGateFunction, "self_attn.forget_gate"),
    ],
    ids=["mamba2", "forget gate"],
)
def test_verify_finds_a_wrong_gradient(row, function, culprit):
    with one_percent_off(function, 1):
        verdict = verify(patched(row), a_batch(2))
    assert verdict.module.endswith(culprit) and verdict.switch == "linear_attention"


def assert_generates_the_same(model):
    skip_if_it_mixes_rows_while_decoding(model)
    prompts = a_batch()["input_ids"][:2, :9].clone()
    prompts[0, :4] = PAD
    options = {"attention_mask": (prompts != PAD).long(), "max_new_tokens": 3, "min_new_tokens": 3}
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = unpatched_copy(model).eval().generate(prompts, **options)
    with launches() as launched:
        found = model.eval().generate(prompts, **options)
    assert launched["conv_forward"] == launched["recurrence_prepare"] == 3 * len(mixers_of(model))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits)


@tabled_first
def test_generation_from_a_left_padded_batch(row):
    assert_generates_the_same(patched(row))


@pytest.mark.parametrize("row", [slow_unless(row in (*TABLED, BAMBA), row) for row in ROWS], ids=repr)
@torch.no_grad()
def test_a_cache_carries_on_from_a_prompt(row):
    def in_pieces(model):
        carried, pieces = {}, []
        for piece in a_batch()["input_ids"][:2, :12].split([2, 8, 1, 1], 1):
            output = model(piece, use_cache=True, **carried)
            name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
            carried = {name: output[name]}
            pieces.append(output.logits)
        return pieces

    model = patched(row).eval()
    skip_if_it_mixes_rows_while_decoding(model)
    with launches() as launched:
        found = in_pieces(model)
    assert launched["conv_forward"] == launched["recurrence_prepare"] == 4 * len(mixers_of(model))
    torch.testing.assert_close(found, in_pieces(unpatched_copy(model)))


@pytest.mark.parametrize("row", [NEMOTRON_H, KIMI_LINEAR], ids=repr)
def test_speculative_decoding_steps_back_to_the_same_states(row):
    model, prompt = patched(row).eval(), a_batch()["input_ids"][:1, :4].repeat(1, 3)
    options = {"max_new_tokens": 6, "do_sample": False, "prompt_lookup_num_tokens": 3}
    try:
        expected = unpatched_copy(model).generate(prompt, **options)
    except ValueError as refusal:
        assert "stateful" in str(refusal)
        pytest.skip("this Transformers cannot step a recurrent state back")
    with launches() as launched:
        assert torch.equal(model.generate(prompt, **options), expected)
    assert "recurrence_scan_forward" in launched


@tabled
def test_it_works_the_same_where_another_package_has_taken_over_the_helpers(row, monkeypatch):
    model = patched(row)
    expected, mixer = Expected(model), mixers_of(model)[0]
    source = sys.modules[type(mixer).__module__]
    for name in swaps_of(mixer)[0].helpers:

        def refuse(*args, **kwargs):
            raise RuntimeError("the other package's kernel ran")

        refuse.__wrapped__ = plain_function(getattr(source, name))
        monkeypatch.setattr(source, name, refuse)
    model = unpatched_copy(model)
    apply_kernels(model, strict=True)
    found = expected.run(model)
    model.eval().generate(a_batch(1)["input_ids"], max_new_tokens=2, min_new_tokens=2)
    monkeypatch.undo()
    expected.assert_met_in(found)


@pytest.mark.parametrize("row", [NEMOTRON_H, slow_unless(False, GLM5_NEXT)], ids=repr)
def test_a_helper_that_is_replaced_later_runs_and_a_strict_program_goes_on(row, monkeypatch):
    model, calls = patched(row), []
    source = sys.modules[type(mixers_of(model)[0]).__module__]
    theirs = source.causal_conv1d_fn
    monkeypatch.setattr(source, "causal_conv1d_fn", lambda *a, **k: calls.append(1) or theirs(*a, **k))
    with warns_of_a_fallback():
        found = step(model, right_padded())
    assert calls and not dropped(model) and ("linear_attention", "replaced") in codes_left(model)
    Expected(model, right_padded()).assert_met_in(found)


@pytest.mark.parametrize("row", [NEMOTRON_H, slow_unless(False, GLM5_NEXT)], ids=repr)
def test_a_mixer_that_we_cannot_take_does_not_stop_a_strict_program(row):
    skip_if_it_keeps_its_padding(row)
    model = row.build()
    mixer = next(module for module in model.modules() if hasattr(module, "conv1d"))
    mixer.activation = "relu"
    apply_kernels(model, strict=True)
    assert [(entry.switch, entry.code) for entry in left_unexpectedly(model)] == [
        ("linear_attention", "module")
    ]
    assert_same_step(model)


@pytest.mark.parametrize(
    ("row", "path"),
    [
        (NEMOTRON_H, "mamba2.mamba2_scan"),
        (GLM5_NEXT, "delta_rule.gated_delta_rule"),
        (GLM5_NEXT, "kda.forget_gate"),
    ],
    ids=str,
)
def test_a_formula_that_is_one_percent_off_is_refused(row, path, monkeypatch):
    skip_if_it_keeps_its_padding(row)
    home, _, name = f"kernelgraft.swaps.mixers.{path}".rpartition(".")
    op = getattr(importlib.import_module(home), name)
    off = functools.partial(tree_map_only, torch.Tensor, lambda y: 1.01 * y)
    monkeypatch.setattr(f"{home}.{name}", lambda *args, **kwargs: off(op(*args, **kwargs)))
    model = row.build()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apply_kernels(model, strict=True)
    left = left_unexpectedly(model)
    assert [(entry.switch, entry.code) for entry in left] == [("linear_attention", "formula")]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op.overloadpacket.__name__, args))
        return op(*args, **kwargs or {})


@tabled
def test_a_mixer_copies_nothing_for_tokens_that_are_not_there(row):
    mixer, x = mixers_of(patched(row))[0], torch.randn(1, 5, 48, device=DEVICE, requires_grad=True)
    with Ops() as ops, launches() as launched:
        mixer(x).sum().backward()
    assert "conv_backward" in launched
    assert not [args for name, args in ops.seen if name == "cat" and len(args[0]) == 1]
    assert not [args for name, args in ops.seen if name == "slice_backward" and args[2] == 1]


@pytest.mark.parametrize("row", [NEMOTRON_H, slow_unless(False, KIMI_LINEAR)], ids=repr)
def test_a_compiled_layer(row):
    torch.compiler.reset()
    model = patched(row, use_cache=False)
    expected = Expected(model)
    model.get_decoder().layers[0].compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with launches() as launched:
        expected.assert_met_in(step(model))
    assert set(launched) >= {*row.forward, *row.backward}


@pytest.mark.skipif(HAS_MAMBA_HELPERS, reason="this Transformers has the helpers")
@pytest.mark.parametrize("row", list(filter(keeps_its_scan, MAMBA_MODELS)), ids=repr)
def test_an_older_mamba_layer_stays_and_the_report_says_what_to_do(row):
    model = row.build(use_cache=False)
    apply_kernels(model, strict=True)
    assert ("linear_attention", "library_version") in codes_left(model) and "5.17" in str(report(model))
    with launches() as launched:
        assert_same_step(model, right_padded())
    assert "norm_backward" in launched and not dropped(model)
