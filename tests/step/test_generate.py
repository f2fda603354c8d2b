"""`generate` decodes from graphs, and gives the unpatched model's tokens, scores and cache."""

import contextlib
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import numpy
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support import DEVICE, ON_GPU, launches
from support.flash import use_stand_in
from support.generation import PROMPTS, assert_decodes_alike, forced, prompts, tensors_of
from support.graphs import codes_of, decoded, decoder_of, replayed, report_on, state_of
from support.images import (
    GEMMA3_IMAGES,
    GEMMA4_IMAGES,
    LLAVA,
    QWEN3_VL_IMAGES,
    collate_with_images,
)
from support.models import (
    DEEPSEEK_V4,
    FALCON_H1,
    GEMMA3,
    GEMMA4,
    GPT_OSS,
    LIKE_LLAMA,
    LLAMA,
    LLAMA4,
    NEMOTRON,
    NEMOTRON_H,
    PAD,
    QWEN3_MOE,
    QWEN3_NEXT,
    slow_unless,
    with_lora,
)  # fmt: skip
from support.older import skip_if_it_keeps_its_padding, skip_if_it_mixes_rows_while_decoding
from support.quantised import in_4_bits
from support.steps import in_float64, step, unpatched_copy

import kernelgraft
from kernelgraft.graft.classes import current_parts
from kernelgraft.step import state as step_state
from kernelgraft.step.decoding import cache as paged_cache
from kernelgraft.step.decoding import rows as decoding_rows
from kernelgraft.step.graphs import capture

MISTRAL, QWEN2, *_ = LIKE_LLAMA
SWITCH = "generate"
SAMPLING = {"do_sample": True, "max_new_tokens": 14, "top_k": 0}


@pytest.fixture(autouse=True)
def _graphs(request, monkeypatch):
    # So that each call outgrows its pages.
    monkeypatch.setattr(paged_cache, "FEWEST_FREE", 5)
    request.getfixturevalue("with_graphs")


def patched(row=LLAMA, switches=None, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes).eval()
    kernelgraft.apply_kernels(model, **switches or {})
    return model


def assert_replayed(model, calls=1, steps=11):
    """The first step of all runs in Python."""
    assert decoded(model) == (calls * steps, calls * steps - 1), report_on(model, SWITCH)


def prefilled(model):
    return step_state.state_of(decoder_of(model)).prefilled


def decoding_of(model):
    return next(part.decoding for part in current_parts(decoder_of(model)) if hasattr(part, "decoding"))


def all_steps(model):
    return [steps for kind in decoding_of(model).kinds.values() for steps in kind.steps.values()]


def sampled(model, batch=None, **options):
    """The output, and the generator's next draw."""
    torch.manual_seed(3)
    return model.generate(**batch or prompts(), **SAMPLING | options), torch.rand(4, device=DEVICE)


def assert_same_tokens(model, batch=None, **options):
    expected = sampled(unpatched_copy(model), batch, **options)
    torch.testing.assert_close(sampled(model, batch, **options), expected, rtol=0, atol=0)
    return expected[0]


QUICK = [LLAMA, GPT_OSS, GEMMA4, NEMOTRON_H, QWEN3_NEXT]
OTHERS = [MISTRAL, QWEN2, QWEN3_MOE, NEMOTRON, GEMMA3, FALCON_H1]


@pytest.mark.parametrize("row", [slow_unless(row in QUICK, row) for row in QUICK + OTHERS], ids=repr)
def test_the_logits_and_the_cache_are_the_unpatched_models(row):
    model = patched(row)
    skip_if_it_mixes_rows_while_decoding(model)
    assert_decodes_alike(model)
    # Without the padding, the repeated prompt, and where there is no recurrence the shared beginning.
    assert prefilled(model) == {"nemotron_h": 43, "qwen3_next": 43, "falcon_h1": 60}.get(row.model_type, 26)
    assert_decodes_alike(model, partial(forced, return_dict_in_generate=True))
    assert_replayed(model, calls=2)
    assert "21 of 22 steps" in report_on(model, SWITCH) and not codes_of(model, SWITCH)


def test_chunks_and_a_temperature_that_counts_positions():
    model = patched(LLAMA4, attention_chunk_size=8, floor_scale=4, no_rope_layers=[1, 0])
    assert_decodes_alike(model)
    assert_replayed(model)


@pytest.mark.parametrize("row", [LLAMA, QWEN3_MOE], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)], ids=["bf16", "autocast"]
)
def test_adapters_in_16_bits(row, dtype, autocast):
    # With all experts chosen, no rounding changes a choice.
    experts = ["experts.gate_up_proj", "experts.down_proj"] * (row is QWEN3_MOE)
    adapted = {"target_modules": ["q_proj", "v_proj"], "target_parameters": experts} if experts else {}
    model = with_lora(patched(row, dtype=dtype, num_experts_per_tok=4), **adapted).eval()
    with launches() as launched:
        assert_decodes_alike(model, partial(forced, autocast=autocast), autocast)
    assert_replayed(model)
    assert not ON_GPU or min(launched["paged_attention"], launched["few_rows_matmul"]) >= 2 * 11


def test_adapters_on_4_bit_weights():
    """In training mode, since on some processors bitsandbytes otherwise repacks its weights."""
    plain = LLAMA.build(hidden_size=64, intermediate_size=128, dtype=torch.bfloat16)
    model = in_4_bits(LLAMA, plain, torch.bfloat16)
    wide = with_lora(in_4_bits(LLAMA, plain, torch.bfloat16).dequantize())
    reference = with_lora(in_4_bits(LLAMA, plain, torch.bfloat16))
    model = with_lora(model)
    kernelgraft.apply_kernels(model)
    with launches() as launched:
        assert_decodes_alike(model, twins=(reference, in_float64(wide)))
    assert_replayed(model)
    assert not ON_GPU or launched["few_rows_matmul"] >= 8 * 11


@pytest.mark.parametrize(
    "row",
    [QWEN3_VL_IMAGES, GEMMA3_IMAGES, *(slow_unless(False, r) for r in (GEMMA4_IMAGES, LLAVA))],
    ids=repr,
)
def test_prompts_with_images(row):
    model = patched(row)
    texts = [
        {"input_ids": list(text), "labels": list(text)}
        for text in (b"a first prompt", b"second", b"a first prompt")
    ]
    batch = collate_with_images(model.config, texts)
    shifts = (batch.pop("labels").shape[1] - batch["attention_mask"].sum(1)).tolist()
    for name, x in batch.items():
        is_by_token = name.endswith(("input_ids", "attention_mask", "type_ids"))
        batch[name] = (torch.stack(list(map(torch.roll, x, shifts))) if is_by_token else x).to(DEVICE)
    # Equal tokens with other images are other prompts, and then each prompt comes again.
    batch = {name: torch.cat((x, x)) for name, x in batch.items()}
    assert_decodes_alike(model, partial(forced, batch=batch))
    assert_replayed(model)
    assert prefilled(model) < batch["input_ids"].numel() and not codes_of(model, SWITCH), report_on(
        model, SWITCH
    )


@pytest.mark.parametrize("name", ["eager", "flash_attention_2"])
def test_other_attention_implementations(name, monkeypatch):
    model = MISTRAL.build().eval()
    use_stand_in(model, name, monkeypatch) if "flash" in name else model.set_attn_implementation(name)
    kernelgraft.apply_kernels(model)
    # In float64, eager attention makes NaN of left padding.
    assert_decodes_alike(model, partial(forced, batch=prompts(PROMPTS[: 3 if name == "eager" else 4])))
    assert_replayed(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3},
        {"do_sample": False, "top_k": None, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"num_return_sequences": 3},
        {"prefill_chunk_size": 8},
        {"do_sample": False, "top_k": None, "num_beams": 3, "num_return_sequences": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_seed_gives_the_same_tokens(options):
    model = patched(MISTRAL)
    assert_same_tokens(model, **options)
    assert decoded(model)[1] > 5, report_on(model, SWITCH)


def test_beams_of_a_recurrence():
    model = patched(QWEN3_NEXT)
    assert_same_tokens(model, do_sample=False, top_k=None, num_beams=2)
    assert decoded(model)[1] > 5


def test_prompts_given_as_embeddings_or_without_padding():
    model, batch = patched(), prompts()
    assert_same_tokens(
        model, {"inputs_embeds": model.model.embed_tokens(batch.pop("input_ids")).detach(), **batch}
    )
    assert_same_tokens(model, {"input_ids": prompts(["a"])["input_ids"]})
    with torch.inference_mode():
        assert_same_tokens(model, prompts(["one", "two"]))
    assert decoded(model)[1] > 25 and not codes_of(model, SWITCH)


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON_H], ids=repr)
def test_rows_that_end_leave_the_step(row, monkeypatch):
    monkeypatch.setattr(decoding_rows, "FEWEST_ROWS", 1)
    monkeypatch.setattr(decoding_rows, "STEPS_TO_SHRINK", 2)
    model = patched(row)
    for _ in range(2):
        tokens = assert_same_tokens(
            model, num_return_sequences=3, eos_token_id=list(range(12)), max_new_tokens=40
        )
    assert len(set((tokens[:, 20:] != PAD).sum(1).tolist())) > 4
    (steps,) = all_steps(model)
    assert max(steps.graphs) == 12 and min(steps.graphs) <= 4


def test_pages_follow_the_tokens_that_can_still_be_seen():
    table = paged_cache.Table(numpy.array([[0, 1, 2], [-1, 1, 3], [4, 5, 6]]), window=3)
    kept, count = table.renumber(numpy.array([True, True, False]), column=3, free=2)
    assert (kept.tolist(), count) == ([1, 2, 3], 7)
    assert table.pages.tolist() == [[-1, 0, 1, 3, 4], [-1, 0, 2, 5, 6], [-1] * 5]


def test_memory_does_not_follow_max_new_tokens_and_is_given_back():
    model, held = patched(), []

    def stop(input_ids, scores, **_):
        held.extend(
            weakref.ref(pages.tensors[0]) for pages in all_steps(model)[0].pages.values() if pages.tensors
        )
        assert all(len(keys()) <= 26 + 4 * 5 for keys in held)
        return torch.full((4,), input_ids.shape[1] > 23, device=DEVICE)

    model.generate(**prompts(), max_new_tokens=10**6, stopping_criteria=[stop])
    assert held and not any(keys() is not None for keys in held)
    steps = weakref.ref(all_steps(model)[0])
    kernelgraft.apply_kernels(model).undo()
    gc.collect()
    assert steps() is None


def test_a_model_that_has_generated_is_freed_without_the_collector():
    model = patched()
    # The first call's imports and probes leave cycles of their own.
    forced(patched())
    gc.disable()
    try:
        forced(model)
        decoder = weakref.ref(model.model)
        del model
        assert decoder() is None
    finally:
        gc.enable()


def test_a_forward_in_mixed_precision_is_replayed_and_another_wrapper_is_not():
    AcceleratorState._reset_state(reset_partial_state=True)
    model = Accelerator(mixed_precision="bf16").prepare(patched())
    AcceleratorState._reset_state(reset_partial_state=True)
    forced(model)
    assert_replayed(model)
    forward = model.forward
    model.forward = wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    forced(model)
    assert decoded(model) == (11, 10) and "replaced" in codes_of(model, SWITCH)


def test_a_streamer_and_a_stopping_rule_see_each_token_once():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.zeros(()))

    def run(model):
        streamer, lengths = Streamer(), []

        def stop(input_ids, scores, **_):
            lengths.append(input_ids.shape[1])
            # It may call the model itself.
            model(input_ids[:1, -3:])
            return input_ids[:, -1] % 3 == 0

        return sampled(model, streamer=streamer, stopping_criteria=[stop]), streamer, lengths

    model = patched()
    torch.testing.assert_close(run(model), run(unpatched_copy(model)), rtol=0, atol=0)
    assert decoded(model)[1]


@pytest.mark.parametrize("row", [GEMMA3, QWEN3_NEXT], ids=repr)
def test_a_conversation_goes_on_from_its_cache(row):
    def run(model):
        stop = [lambda input_ids, scores, **_: torch.full((4,), input_ids.shape[1] % 10 == 9, device=DEVICE)]
        batch, cache = prompts(), transformers.DynamicCache(config=model.config)
        name = "cache" if "cache" in model(batch["input_ids"], use_cache=True) else "past_key_values"
        forced(model, batch, stopping_criteria=stop, **{name: cache})
        assert cache.get_seq_length(1) == 28
        batch = {name: torch.cat((x, x[:, -1:].repeat(1, 10)), 1) for name, x in batch.items()}
        return forced(model, batch, stopping_criteria=stop, **{name: cache}) | tensors_of(cache)

    model = patched(row)
    assert_decodes_alike(model, run)
    assert_replayed(model, calls=2, steps=8)


def test_graphs_follow_the_weights_and_the_adapters():
    model = patched(lora=True)
    assert_decodes_alike(model)
    (steps,) = all_steps(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    assert_decodes_alike(model)
    with model.disable_adapter():
        assert_decodes_alike(model)
    assert_decodes_alike(model)
    assert steps in all_steps(model) and decoded(model) == (44, 42)
    model.add_adapter("other", LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    model.set_adapter("other")
    assert_decodes_alike(model.eval())
    model.merge_adapter()
    assert_decodes_alike(model)
    model.get_input_embeddings().weight.data = model.get_input_embeddings().weight.flip(0)
    assert_decodes_alike(model)
    assert decoded(model) == (77, 72), report_on(model, SWITCH)


@pytest.mark.parametrize(
    ("row", "options"),
    [(LLAMA, {"target_modules": ["lm_head"]}), (LLAMA, {"use_dora": True}), (QWEN3_MOE, {})],
    ids=["head", "dora", "router"],
)
def test_adapters_that_peft_computes(row, options):
    model = with_lora(patched(row), **options).eval()
    for context in (contextlib.nullcontext, model.disable_adapter, contextlib.nullcontext):
        with context():
            assert_decodes_alike(model)
    assert decoded(model)[1] >= 30, report_on(model, SWITCH)


def test_a_graph_casts_the_live_weights_under_autocast():
    model = patched()
    run = partial(forced, autocast=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        run(model)
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert_decodes_alike(model, run, torch.bfloat16)
    assert_replayed(model, calls=2)


def test_trainings_graphs_and_decodings_outlast_each_other_while_there_is_room(monkeypatch):
    model = patched(lora=True).train()
    for _ in range(2):
        step(model), step(model), forced(model)
    recordings = state_of(model).recordings
    assert recordings is not None and replayed(model) == 3
    assert_replayed(model, calls=2)
    decoding_of(model).pool(decoder_of(model), DEVICE).bytes = recordings.pool.bytes = 2**40
    forced(model)
    assert state_of(model).recordings is None
    step(model)
    assert not all_steps(model)


def test_a_short_call_captures_nothing_until_such_calls_add_up():
    model = patched()
    assert_same_tokens(model, max_new_tokens=3)
    assert decoded(model) == (0, 0) and codes_of(model, SWITCH) == {"short_call"}
    for _ in range(3):
        assert_same_tokens(model, max_new_tokens=3)
    assert decoded(model) == (4, 0)
    assert_same_tokens(model, max_new_tokens=1)
    for _ in range(4):
        assert_same_tokens(model, max_new_tokens=3)
    assert decoded(model) == (12, 4)


def test_an_interrupted_call_leaves_the_next_unharmed():
    def interrupt(input_ids, scores, **_):
        if input_ids.shape[1] > 25:
            raise KeyboardInterrupt
        return input_ids[:, 0] < 0

    model = patched(NEMOTRON_H)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompts(), max_new_tokens=12, stopping_criteria=[interrupt])
    assert_decodes_alike(model)
    assert decoded(model) == (16, 15)


def test_threads_take_turns():
    model, batches = patched(), [prompts(), prompts(["other rows", "fewer"])] * 2
    expected = [unpatched_copy(model).generate(**batch, max_new_tokens=10) for batch in batches]
    # The test's imitation of graphs holds for this thread alone.
    context = torch.no_grad if ON_GPU else kernelgraft.kernels.runtime.device.reference_only
    with ThreadPoolExecutor(2) as threads:
        found = list(
            threads.map(context()(lambda batch: model.generate(**batch, max_new_tokens=10)), batches)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert decoded(model)[1] > 20


def test_an_assistant_is_replayed_and_the_model_that_checks_it_is_not():
    model, assistant = patched(), patched(num_hidden_layers=1)
    assistant.generation_config.update(num_assistant_tokens=6, assistant_confidence_threshold=0.0)
    assert_same_tokens(model, prompts(["one row"]), assistant_model=assistant, do_sample=False, top_k=None)
    assert decoded(assistant)[1] and codes_of(model, SWITCH) == {"argument"}


def test_a_generation_with_gradients_is_left_to_transformers():
    model = patched()
    generate = inspect.unwrap(type(model).generate)
    output = generate(model, **prompts(), max_new_tokens=9, return_dict_in_generate=True, output_logits=True)
    assert output.logits[-1].requires_grad and codes_of(model, SWITCH) == {"argument"}


def test_bad_options_get_transformers_errors():
    with pytest.raises(ValueError, match="strictly positive"):
        patched().generate(**prompts(), do_sample=True, temperature=-1.0, max_new_tokens=9)
    with pytest.raises(ValueError, match="not used by the model"):
        patched().generate(**prompts(), nonsense=1)


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize(
    ("row", "changes", "options", "code"),
    [
        (DEEPSEEK_V4, {}, {}, "cache"),
        (LLAMA, {}, {"use_cache": False}, "cache"),
        (LLAMA, {}, {"cache_implementation": "static", "disable_compile": True}, "cache"),
        (LLAMA, {}, {"batch": prompts(side=str.ljust)}, "mask"),
        (LLAMA, {"rope_parameters": DYNAMIC, "max_position_embeddings": 24}, {}, "size"),
        (LLAMA, {}, {"output_hidden_states": True}, "recorded_outputs"),
        (QWEN3_MOE, {"output_router_logits": True}, {"batch": prompts(["alone"])}, "recorded_outputs"),
    ],
)
def test_what_falls_back_is_reported(row, changes, options, code):
    model = patched(row, **changes)
    assert_same_tokens(model, **options)
    assert decoded(model) == (0, 0) and code in codes_of(model, SWITCH)


def test_a_step_that_syncs_is_not_captured():
    model = patched(rope_parameters=DYNAMIC)
    assert_decodes_alike(model)
    assert decoded(model) == (11, 0) and codes_of(model, SWITCH) == {"host_sync"}


def test_a_capture_that_fails_warns_and_goes_on(monkeypatch):
    def fail(*args):
        raise RuntimeError("refused")

    monkeypatch.setattr(capture.Pool, "capturing", fail)
    model = patched()
    with pytest.warns(UserWarning, match="could not be captured"):
        assert_decodes_alike(model)
    assert decoded(model) == (11, 0)


def test_a_hook_fires_for_every_token():
    model, calls = patched(), []
    forced(model)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    forced(model)
    assert len(calls) == 12 and "hook" in codes_of(model, SWITCH)


def test_prompt_tuning_is_left_to_transformers():
    model = get_peft_model(patched(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    for _ in range(2):
        assert_same_tokens(model)
    assert decoded(model) == (0, 0) and codes_of(model, SWITCH)


@pytest.mark.parametrize("off", ["generate", "cuda_graphs", "unpad"])
def test_the_switches(off):
    model = patched(switches={off: False})
    assert_decodes_alike(model)
    assert decoded(model) == ((11, 10) if off == "unpad" else (0, 0))
