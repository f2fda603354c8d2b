"""The study of decoding: its arithmetic, its floor, and tiny runs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.jobs import GRPO_1B, GRPO_8B
from benchmarks.jobs.contenders import contender_named
from benchmarks.present.studies import study_table
from benchmarks.studies import DECODING_1B, decoding

TINY = GRPO_1B.tiny()


def test_a_tokens_time_leaves_out_the_prefill_and_the_capture(monkeypatch):
    calls = []
    monkeypatch.setattr(decoding, "time", SimpleNamespace(perf_counter=lambda: sum(calls) / 1e3))

    def generate(tokens):
        calls.append(50 + 2 * tokens + 700 * (len(calls) == 2))
        return [tokens]

    times = decoding.call_times(generate, (10, 30), repeat_for=0.3)
    assert (times["ms"], times["first_long_call_ms"], times["long_call_ms"]) == pytest.approx((2, 810, 110))
    assert len(times["pairs_ms"]) == 2


def test_a_row_that_stops_early_is_an_error():
    with pytest.raises(RuntimeError, match=r"got \[3, 4\] new tokens"):
        decoding.call_times(lambda tokens: [tokens, 3], (10, 30), repeat_for=0)


def test_the_floor_counts_the_weights_that_a_step_reads_and_the_cache(monkeypatch):
    monkeypatch.setattr("benchmarks.models.training_device", lambda: "meta")
    model = decoding.model_of(GRPO_8B)
    weights, with_cache = (decoding.floor_ms(model, tokens) * 3e9 for tokens in (0, 10))
    # Llama 8B without its embedding, and float32 adapters.
    assert weights == pytest.approx(2 * (8_030_261_248 - 128256 * 4096) + 4 * 41_943_040)
    assert with_cache - weights == pytest.approx(10 * 128 * 1024)


def test_qlora_has_the_same_weights_in_four_bits():
    plain, quantised = (decoding.model_of(replace(TINY, nf4=nf4)) for nf4 in (False, True))
    assert decoding.floor_ms(quantised, 0) < 0.8 * decoding.floor_ms(plain, 0)
    tokens = torch.arange(8, device=plain.device)[None]
    torch.testing.assert_close(quantised.train()(tokens).logits, plain(tokens).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "contender",
    [
        pytest.param(contender_named("kernelgraft", {}), marks=pytest.mark.slow),
        decoding.PEERS[0],
        pytest.param(decoding.PEERS[1], marks=pytest.mark.slow),
    ],
    ids=lambda contender: contender.name,
)
def test_a_contender_gets_a_line_of_the_table_for_each_count_of_rows(contender, monkeypatch):
    monkeypatch.setattr(decoding, "REPEAT_FOR", 0)
    monkeypatch.setattr("gc.freeze", lambda: None)
    if contender.name == decoding.BATCHED:
        # Its cache starts with whatever was freed before, and one NaN there ends a process's use of the GPU.
        monkeypatch.setattr(torch, "empty", torch.zeros)
    told = {}
    decoding.measure(told.update, TINY, contender, [2, 1], (2, 3))
    assert told["rows"]["2"]["floor_ms"] > told["rows"]["1"]["floor_ms"]
    study = {"LoRA": {contender.name: told}, "QLoRA": {contender.name: {"error": "CUDA out of memory"}}}
    lines = [line.split(" | ")[2:4] for line in study_table(DECODING_1B, study).splitlines()[2:]]
    assert [line[0] for line in lines] == ["1", "2", ""] and lines[2][1] == "out of memory"
