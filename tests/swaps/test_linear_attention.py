import functools
import sys
import warnings

import pytest
import torch
from support import DEVICE, ON_GPU, besides_attention, launches
from support.documents import SeparatelyUnlessPatched, packed_batch
from support.faults import one_percent_off
from support.models import DELTA_MODELS, QWEN3_5, QWEN3_NEXT
from support.older import HOLDS_HELPERS
from support.steps import Expected, a_batch, assert_same_step, batch_of, step, unpatched_copy
from transformers import AutoModelForCausalLM

from kernelgraft import apply_kernels, apply_kernels_to_qwen3_next, report, verify
from kernelgraft.graft.rebind import plain_function
from kernelgraft.kernels.ops.recurrence.autograd import RecurrenceFunction
from kernelgraft.kernels.ops.sigmoid_gate import SigmoidGateFunction
from kernelgraft.swaps import older_transformers
from kernelgraft.swaps.mixers import conv, delta_rule
from kernelgraft.swaps.mixers.documents import document_starts


@pytest.mark.parametrize("row", DELTA_MODELS[:2], ids=repr)
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packed_documents_equal_separate_runs(row, told_by):
    # Upstream's full attention goes by the positions alone.
    changes = {} if told_by == "position_ids" else {"layer_types": ["linear_attention"] * 2}
    model = row.build(use_cache=False, **changes)
    apply_kernels(model, strict=True)
    assert_same_step(SeparatelyUnlessPatched(model), packed_batch(told_by), objective=lambda loss: loss)


def test_verify_takes_separate_runs_as_the_reference(monkeypatch):
    model = QWEN3_NEXT.build(use_cache=False)
    apply_kernels(model, strict=True)
    assert verify(model, packed_batch())

    convolve = conv.causal_conv1d
    monkeypatch.setattr(conv, "causal_conv1d", lambda *args, document_starts, silu: convolve(*args))
    verdict = verify(model, packed_batch())
    assert (verdict.module, verdict.switch) == ("model.layers.0.linear_attn", "linear_attention")


def test_verify_passes_where_a_fast_decay_leaves_almost_no_gradient():
    model = QWEN3_NEXT.build()
    model.model.layers[0].linear_attn.A_log.data.fill_(2.7)
    verdict = verify(model, a_batch(2))
    assert verdict, verdict


@pytest.mark.parametrize(
    ("function", "module", "switch"),
    [
        (RecurrenceFunction, "0.linear_attn", "linear_attention"),
        (SigmoidGateFunction, "1.self_attn", "activation"),
    ],
)
def test_verify_finds_a_wrong_gradient(function, module, switch):
    with one_percent_off(function, 1):
        verdict = verify(QWEN3_NEXT.build(), a_batch(2))
    assert (verdict.module, verdict.switch) == (f"model.layers.{module}", switch)


def test_padding_on_the_left_and_in_the_middle_with_its_positions():
    batch = {name: value[:2, :12].clone() for name, value in a_batch().items()}
    mask = batch["attention_mask"]
    mask[0, :3] = mask[1, 5:8] = 0
    batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)
    batch["labels"] = batch["input_ids"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    model = QWEN3_NEXT.build()
    apply_kernels(model, strict=True)
    assert_same_step(model, batch)


@pytest.mark.parametrize("length", [12, 7])
@pytest.mark.parametrize(
    "positions", [torch.arange(12) // 2, torch.arange(12) % 5], ids=["repeated", "restarted"]
)
def test_under_a_mask_a_row_is_one_document_as_it_is_for_attention(positions, length):
    batch = batch_of("1" * 12, "1" * length + "0" * (12 - length)) | {
        "position_ids": positions[None].to(DEVICE)
    }
    model = QWEN3_NEXT.build()
    apply_kernels(model, strict=True)
    assert_same_step(model, batch)


def test_a_cache_carries_on_from_a_prompt():
    model = QWEN3_NEXT.build().eval()
    tokens = a_batch()["input_ids"][:2, :12]
    with torch.no_grad():
        expected = model(tokens).logits
        # Older releases carry on from a cache with single tokens only.
        prompt = [10] if HOLDS_HELPERS else [2, 8]
        apply_kernels(model, strict=True)
        cache, pieces = None, []
        for piece in tokens.split([*prompt, 1, 1], 1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache = output.cache if hasattr(output, "cache") else output.past_key_values
            pieces.append(output.logits)
    torch.testing.assert_close(torch.cat(pieces, 1), expected)


@pytest.mark.parametrize("row", DELTA_MODELS, ids=repr)
def test_no_call_enters_upstreams_helpers_and_no_head_is_repeated(row):
    model = row.build()
    apply_kernels(model, strict=True)
    called = set()
    sys.setprofile(
        lambda frame, event, argument: called.add(
            getattr(argument, "__name__", "") if event == "c_call" else frame.f_code.co_name
        )
    )
    try:
        model.model.get_decoder().layers[0](torch.randn(1, 5, 48, device=DEVICE), position_embeddings=None)
        assert "repeat_interleave" not in called
        model(**a_batch(1))
        model.eval().generate(a_batch(1)["input_ids"], max_new_tokens=2, min_new_tokens=2)
    finally:
        sys.setprofile(None)
    assert {"apply_rule", "apply_rule_next", "convolve", "convolve_next"} <= called
    assert called.isdisjoint(delta_rule.DeltaNetSwap.helpers)


def test_it_works_the_same_where_another_package_has_taken_over_the_helpers(monkeypatch):
    model = QWEN3_NEXT.build()
    expected, source = Expected(model), sys.modules[type(model).__module__]
    for name in older_transformers.HELD if HOLDS_HELPERS else delta_rule.DeltaNetSwap.helpers:

        def refuse(*args, **kwargs):
            raise RuntimeError("FLA refuses this GPU")

        if HOLDS_HELPERS:
            monkeypatch.setattr(source, older_transformers.HELD[name][1][-1], refuse)
            setattr(model.model.layers[0].linear_attn, name, refuse)
        else:
            refuse.__wrapped__ = plain_function(getattr(source, name))
            monkeypatch.setattr(source, name, refuse)
    apply_kernels(model, strict=True)
    found = expected.run(model)
    assert verify(model, a_batch(1))
    monkeypatch.undo()
    expected.assert_met_in(found)


@pytest.mark.skipif(not HOLDS_HELPERS, reason="in this Transformers, the helpers are global")
@pytest.mark.parametrize("change", ["helper", "hook", "forward"])
def test_a_layer_that_holds_its_helpers_falls_back_for_others(change):
    model, calls = QWEN3_NEXT.build(), []
    expected, mixer = step(model), model.model.layers[0].linear_attn
    apply_kernels(model, strict=True)
    if change == "hook":
        mixer.conv1d.register_forward_hook(lambda *_: calls.append(change))
    elif change == "helper":
        rule = mixer.chunk_gated_delta_rule
        mixer.chunk_gated_delta_rule = lambda *args, **kwargs: calls.append(change) or rule(*args, **kwargs)
    else:
        plain = functools.partial(type(mixer).__base__.forward, mixer)
        mixer.forward = lambda **kwargs: calls.append(change) or plain(**kwargs)
    with warnings.catch_warnings(), launches() as launched:
        warnings.simplefilter("ignore")
        torch.testing.assert_close(step(model), expected)
    assert calls == [change] and "recurrence_prepare" not in launched
    assert "linear_attention" in {entry.switch for entry in report(model).left}


def test_the_router_loss():
    model = QWEN3_NEXT.build(output_router_logits=True, router_aux_loss_coef=0.5)
    apply_kernels_to_qwen3_next(model, strict=True)
    assert model(**a_batch()).aux_loss > 0
    assert_same_step(model)


@pytest.mark.parametrize(("off", "gone"), [("rope", "rope"), ("activation", "sigmoid_gate")])
def test_the_two_swaps_of_attention_switch_apart(off, gone):
    model = QWEN3_NEXT.build()
    apply_kernels(model)
    apply_kernels(model, **{off: False})
    with launches() as launched:
        model(**a_batch())
    assert {"rope", "sigmoid_gate"} - set(launched) == {gone}


def test_the_text_model_of_qwen3_5():
    model = AutoModelForCausalLM.from_config(QWEN3_5.make_config().text_config).to(DEVICE)
    apply_kernels_to_qwen3_next(model, strict=True)
    with launches() as launched:
        model(**a_batch())
    assert besides_attention(launched) == QWEN3_5.forward


def test_a_compiled_layer():
    torch.compiler.reset()
    model = QWEN3_5.build(use_cache=False)
    apply_kernels(model, strict=True)
    expected = step(unpatched_copy(model))
    for layer in model.get_decoder().layers:
        layer.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with launches() as launched:
        torch.testing.assert_close(step(model), expected)
    assert {"recurrence_key_gradients", "conv_backward", "rope"} <= set(launched)


def along_three_axes(text):
    return text.expand(3, *text.shape)


@pytest.mark.parametrize("form", [along_three_axes, lambda text: text + 1], ids=["three-axes", "from-one"])
def test_other_forms_of_positions_keep_documents_apart(form):
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    model = QWEN3_5.build(rope_parameters=rope, use_cache=False).eval()
    apply_kernels(model, strict=True)
    tokens, positions = (
        a_batch()["input_ids"][:1, :9],
        torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=DEVICE),
    )
    sample = (positions[0] == 0).cumsum(0)
    blocks = (sample[:, None] == sample).tril()[None, None]
    packed = model(tokens, position_ids=form(positions), attention_mask=blocks).logits
    torch.testing.assert_close(packed[:, 4:], model(tokens[:, 4:]).logits, rtol=1e-4, atol=1e-4)


def test_an_image_stays_in_its_document():
    # An image of two by two and a word, then a word, the same image and a word.
    time = [0, 0, 0, 0, 2, 0, 1, 1, 1, 1, 3]
    height = [0, 0, 1, 1, 2, 0, 1, 1, 2, 2, 3]
    width = [0, 1, 0, 1, 2, 0, 1, 2, 1, 2, 3]
    starts = document_starts(torch.zeros(1, 11), {}, torch.tensor([[time], [height], [width]]))
    assert starts[0].nonzero().flatten().tolist() == [0, 5]


def test_a_wrapped_decoder_does_not_stop_a_strict_program():
    model = QWEN3_5.build()
    decoder = model.get_decoder()
    decoder.forward = functools.partial(decoder.forward)
    with pytest.warns(UserWarning, match="Qwen3_5TextModel x1 left alone"):
        apply_kernels(model, strict=True)
