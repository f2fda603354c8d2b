"""The study of GRPO's reward curves: its task, its table, and that the task can be learnt."""

import statistics

import pytest

from benchmarks.jobs.trl_trainers import number_tokenizer
from benchmarks.present.studies import study_table
from benchmarks.studies import REWARDS, rewards


def test_the_answer_is_the_prompts_first_token_and_no_other():
    tokenizer = number_tokenizer(rewards.CONFIG["vocab_size"])
    for question in rewards.questions(20, seed=0):
        first, *others = tokenizer(question["prompt"])["input_ids"]
        assert first == question["answer"] and others and not set(others) & set(rewards.ANSWERS)


def test_a_reply_gains_nothing_by_ending_early():
    assert rewards.share_right([3] * 8, 3) == rewards.share_right([3, 4, 4, 4] * 8, 3) == 0.25


def test_the_table_has_each_windows_mean_and_counts_the_replayed_steps():
    ours = {"rewards": [step // 10 / 10 for step in range(60)], "replays": [0, 0, *[31] * 58]}
    lines = study_table(REWARDS, [{"kernelgraft": ours, "unpatched": {"error": "no"}}]).splitlines()
    assert (
        lines[2] == "| 0 | kernelgraft | 0.000 | 0.100 | 0.200 | 0.300 | 0.400 | 0.500 | 0.250 | 58 of 60 |"
    )
    assert "| 0 | unpatched | failed |" in lines[3] and len({line.count("|") for line in lines}) == 1


@pytest.mark.slow
def test_the_unpatched_model_learns_to_read_the_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    told = {}
    rewards.train(told.update, rewards.SIDES["unpatched"], seed=0, steps=40)
    assert told["rewards"][0] < 0.1 and statistics.mean(told["rewards"][-5:]) > 0.5
    assert told["replays"] == [0] * 40
