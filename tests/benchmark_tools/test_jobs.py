"""The benchmark's fine-tuning jobs: their batches, their figures, and tiny runs."""

import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from benchmarks.__main__ import job_entries, parsed
from benchmarks.jobs import CHAT, JOBS, tasks
from benchmarks.jobs.contenders import PLAIN, contender_named
from benchmarks.jobs.job import Schedule
from benchmarks.jobs.objectives import contrastive_loss, cross_entropy_by_row
from benchmarks.jobs.passes import gpu_figures
from benchmarks.jobs.tasks import scored_tokens
from benchmarks.jobs.worker import workers
from kernelgraft.commands.bench.timing.batches import IGNORED, lengths_of, right_padded, rows_of

ROOT = Path(__file__).parents[2]


def test_chat_batches_are_seeded_and_mostly_padding():
    lengths = lengths_of(CHAT, 200)
    assert lengths[:3] == lengths_of(CHAT, 3)
    assert min(map(min, lengths)) >= 16 and max(map(max, lengths)) == 2048
    assert 0.35 < sum(map(sum, lengths)) / sum(8 * max(rows) for rows in lengths) < 0.45


def test_neither_padding_nor_prompt_is_scored_and_a_flat_batch_scores_the_same():
    (rows,) = rows_of(CHAT, 1, 100)
    batch = right_padded(rows)
    places, lengths = torch.arange(batch["labels"].shape[1]), torch.tensor(lengths_of(CHAT, 1)).T
    assert torch.equal(batch["attention_mask"].bool(), places < lengths)
    assert torch.equal(batch["labels"] != IGNORED, (places < lengths) & (places >= (0.4 * lengths).round()))
    flat = {
        "labels": torch.cat([row["labels"] for row in rows])[None],
        "position_ids": torch.cat([torch.arange(len(row["labels"])) for row in rows])[None],
    }
    assert torch.equal(scored_tokens(flat), scored_tokens(batch))


def test_patterns_choose_jobs_and_contenders_in_their_order():
    words = ["job nemotron-h$", "job chat-1b$@Liger,lora=False:activation_budget=8"]
    entries = job_entries(parsed([*words, "--without", "eager"]))
    assert [(job.name, who.method, who.folder, who.switches) for job, who in entries] == [
        ("nemotron-h", "kernelgraft", None, {}),
        ("chat-1b", "Liger", None, {}),
        ("chat-1b", "kernelgraft", None, {"lora": False, "activation_budget": 8}),
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("liger", "The names are"), ("newest", "needs --newest"), ("lora=no", "look like")],
)
def test_a_wrong_contender_is_refused_before_anything_runs(name, message):
    with pytest.raises(SystemExit, match=message):
        contender_named(name, {})


def event(name, start_ms, ms, correlation, device=DeviceType.CUDA):
    return SimpleNamespace(
        name=lambda: name,
        start_ns=lambda: start_ms * 10**6,
        duration_ns=lambda: ms * 10**6,
        correlation_id=lambda: correlation,
        device_type=lambda: device,
        is_user_annotation=lambda: False,
    )


def test_gpu_time_counts_replayed_kernels_and_overlaps_once():
    events = [
        event("cudaGraphLaunch", 0, 1, 7, DeviceType.CPU),
        *(event("norm", 20, 2, 7), event("matmul", 1, 8, 7), event("copy", 2, 3, 8), event("copy", 8, 3, 9)),
    ]
    profiler = SimpleNamespace(
        profiler=SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events))
    )
    assert gpu_figures(profiler, steps=2, wall_ms=8) == {
        "gpu_ms": 6,
        "idle": 0.25,
        "launches": 2,
        "graph_replays": 0.5,
        "launches_in_graphs": 1,
        "kernels_ms": [("matmul", 4), ("copy", 3), ("norm", 1)],
    }


@pytest.mark.gpu
def test_the_profiler_sees_into_a_graph_that_was_captured_before_it():
    x, graph = torch.ones(2**20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin_().cos_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.replay()
        torch.cuda.synchronize()
    assert gpu_figures(profiler, steps=1, wall_ms=1)["launches_in_graphs"] == 2


def test_a_tiny_job_is_timed_and_keeps_the_losses_that_trainer_would_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton.knobs.compilation.listener", None)
    job, schedule, told = JOBS["job chat-full"].tiny(), Schedule(2, 1), {}
    tasks.measure(told.update, job, PLAIN, tmp_path, schedule)
    assert told["ms"] == pytest.approx(sum(told["steps_ms"]) / 2) and len(told["first_pass_steps_ms"]) == 2
    trainer = tasks.prepared_trainer(
        told.update, job, PLAIN, tmp_path, schedule.order(), logging_strategy="steps", logging_steps=1
    )
    trainer.train()
    logged = trainer.state.log_history[:-1]
    assert told["losses"] == pytest.approx([entry["loss"] for entry in logged], abs=1e-4)
    assert told["gradient_norms"] == pytest.approx([entry["grad_norm"] for entry in logged], rel=0.01)


def cross_entropy(model, batch):
    return torch.nn.functional.cross_entropy(model(**batch).logits.float(), batch["labels"])


@pytest.mark.parametrize(
    ("name", "model_class", "first_loss"),
    [
        ("own-loss", "PeftModelForCausalLM", math.log(512)),
        ("smoothing", "PeftModelForCausalLM", math.log(512)),
        ("classifier", "PeftModelForSequenceClassification", cross_entropy),
        ("embedding", "Qwen3Model", contrastive_loss),
        ("modernbert", "ModernBertForSequenceClassification", cross_entropy),
    ],
)
def test_a_job_trains_its_own_head_on_its_own_loss(name, model_class, first_loss, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = tasks.prepared_trainer(lambda _: None, JOBS[f"job {name}"].tiny(), PLAIN, tmp_path, [0])
    batch = next(iter(trainer.get_train_dataloader()))
    expected = first_loss(trainer.model, batch).item() if callable(first_loss) else first_loss
    assert type(trainer.model).__name__ == model_class
    assert trainer.args.label_smoothing_factor == (0.1 if name == "smoothing" else 0)
    assert trainer.train().training_loss == pytest.approx(expected, abs=0.15)


def tiny_trainer(name, tmp_path, order=(0,)):
    return tasks.prepared_trainer(lambda _: None, JOBS[f"job {name}"].tiny(), PLAIN, tmp_path, order)


def test_a_job_with_images_sends_one_for_each_row_through_the_tower(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, seen = tiny_trainer("qwen3-vl", tmp_path), []
    tower = trainer.model.get_base_model().model.visual
    tower.merger.register_forward_hook(lambda _, __, tokens: seen.append(len(tokens)))
    assert trainer.train().training_loss == pytest.approx(math.log(512), abs=0.15)
    assert seen == [8 * 4]


def test_a_job_keeps_the_attention_that_it_asks_for(tmp_path):
    assert tiny_trainer("eager-attention", tmp_path).model.config._attn_implementation == "eager"


def test_a_step_with_accumulation_takes_its_own_batches_in_each_pass(tmp_path):
    job = replace(JOBS["job notebook-8b"], nf4=False).tiny()
    trainer = tasks.prepared_trainer(lambda _: None, job, PLAIN, tmp_path, [0, 1, 0])
    lengths = [batch["attention_mask"].sum(1).tolist() for batch in trainer.get_train_dataloader()]
    assert trainer.args.gradient_accumulation_steps == 4
    assert lengths == lengths_of(job.batch, 8) + lengths_of(job.batch, 4)


@pytest.mark.parametrize(("name", "group"), [("system-prompt", 8), ("dpo-long-prompt", 2), ("grpo-1b", 8)])
def test_neighbours_begin_with_the_same_unscored_prompt(name, group):
    job = JOBS[f"job {name}"]
    (rows,), (lengths,) = job.batches(1, 1000), lengths_of(job.prompts, 1)
    prompts = [tuple(row["input_ids"][: lengths[index // group]].tolist()) for index, row in enumerate(rows)]
    assert [prompts.index(prompt) for prompt in prompts] == [i - i % group for i in range(len(rows))]
    for row, prompt, own in zip(rows, prompts, *lengths_of(job.batch, 1), strict=True):
        assert (row["labels"][: len(prompt)] == IGNORED).all() and len(row["labels"]) == len(prompt) + own


def measured(name, tmp_path, monkeypatch, watch):
    """The figures of a tiny job's eager contender. `watch` gets the trainer before it runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton.knobs.compilation.listener", None)
    prepare, job, told = tasks.prepared_trainer, JOBS[f"job {name}"].tiny(), {}

    def prepare_and_watch(*arguments):
        watch(trainer := prepare(*arguments))
        return trainer

    monkeypatch.setattr(tasks, "prepared_trainer", prepare_and_watch)
    tasks.measure(told.update, job, PLAIN, tmp_path, Schedule(2, 1).fitted(job, PLAIN))
    return told


@pytest.mark.parametrize(
    ("name", "rows"), [("grpo-1b", 16), pytest.param("grpo-nemotron-h", 8, marks=pytest.mark.slow)]
)
def test_trl_alone_takes_a_short_grpo_step_and_two_timed_ones_with_a_cache(name, rows, tmp_path, monkeypatch):
    shapes = []

    def watch(trainer):
        embedding = trainer.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))

    told = measured(name, tmp_path, monkeypatch, watch)
    # Replies of 2, 4 and 4 tokens, whose first comes from the prefill.
    assert shapes.count((rows, 1)) == 1 + 3 + 3
    assert len(told["first_pass_steps_ms"]) == len(told["steps_ms"]) == 1
    assert 3.5 < told["reply_tokens"] <= 4 and all(told["gradient_norms"])


@pytest.mark.parametrize(("name", "steps"), [("kernelgraft", 10), ("generate=False", 3), ("eager", 3)])
def test_only_slow_contenders_take_few_grpo_steps(name, steps):
    assert len(Schedule(4, 1).fitted(JOBS["job grpo-1b"], contender_named(name, {})).order()) == steps


def test_an_evaluation_is_timed_batch_by_batch_without_gradients(tmp_path, monkeypatch):
    modes = []

    def watch(trainer):
        embedding = trainer.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled()))

    told = measured("chat-1b-eval", tmp_path, monkeypatch, watch)
    assert modes == [False] * (2 + 4 + 2 + 1)
    assert len(told["steps_ms"]) == 2 and told["losses"] == pytest.approx([math.log(512)], abs=0.15)


def test_the_loss_by_row_weighs_rows_alike_and_hides_the_labels():
    logits = torch.tensor([[[0.0, 0.0]] * 3, [[0.0, math.log(3)]] * 3])
    batch = {"input_ids": None, "labels": torch.tensor([[0, 1, IGNORED], [0, 0, 0]])}
    loss = cross_entropy_by_row(lambda input_ids: SimpleNamespace(logits=logits), batch)
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2)


def test_the_contrastive_loss_pairs_the_last_real_tokens_of_neighbours():
    hidden, mask = torch.ones(4, 2, 2), torch.tensor([[1, 0], [1, 1], [1, 1], [1, 0]])
    hidden[range(4), [0, 1, 1, 0]] = torch.eye(2).repeat_interleave(2, 0)
    loss = contrastive_loss(lambda **_: SimpleNamespace(last_hidden_state=hidden), {"attention_mask": mask})
    assert loss.item() == pytest.approx(0, abs=1e-6)


def fail(tell, how):
    tell({"before": how})
    if how == "raise":
        raise MemoryError("no room")
    if how == "exit":
        os._exit(3)
    time.sleep(60)


@pytest.mark.slow
def test_a_worker_that_fails_gives_its_cause_and_what_it_had_told(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    causes = {
        "raise": "MemoryError: no room",
        "exit": "the process died with exit code 3",
        "hang": "timed out after 20 s",
    }
    with workers(tmp_path, timeout=20) as start:
        for how, cause in causes.items():
            result = start(PLAIN).run(fail, how)
            assert (result["before"], result["error"]) == (how, cause)
    assert "in fail" in result["output"]


@pytest.mark.slow
def test_the_command_races_the_contenders_and_outlives_a_failure(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "job small-1b@typo=True,kernelgraft,eager", "--tiny"]
    command += ["--steps=2", "--profiled=1", "--processes=2", f"--output={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True)
    ran = json.loads((tmp_path / "results.json").read_text())["jobs"]["small-1b"]["contenders"]
    assert "typo" in ran["typo=True"]["error"]
    assert "LlamaRMSNorm" in ran["kernelgraft"]["report"]
    # Two passes of two steps, one step between them, and one under the profiler.
    assert len(ran["eager"]["losses"]) == 6
    assert ran["kernelgraft"]["losses"] == pytest.approx(ran["eager"]["losses"], abs=0.02)
    assert "| small-1b | eager |" in (tmp_path / "results.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("names", [("fsdp2-8b", "ddp-1b", "device-map-8b"), ("zero2-1b", "zero3-8b")])
def test_jobs_under_an_engine_learn_what_they_do_without_one(names, tmp_path):
    """A job that did not run under its engine ends in an error."""
    if "zero3-8b" in names and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    pattern = f"job ({'|'.join(names)}|chat-1b|chat-8b)$@kernelgraft"
    command = [sys.executable, "-m", "benchmarks", pattern, "--tiny", "--steps=2", "--profiled=1"]
    subprocess.run([*command, "--processes=1", f"--output={tmp_path}"], cwd=ROOT, check=True)
    jobs = json.loads((tmp_path / "results.json").read_text())["jobs"]
    for name in names:
        found, alone = (jobs[x]["contenders"]["kernelgraft"] for x in (name, f"chat-{name[-2:]}"))
        assert "error" not in found and "fused LoRA" in found["report"]
        assert found["gradient_norms"] == pytest.approx(alone["gradient_norms"], rel=0.02)


@pytest.mark.slow
def test_a_contenders_process_can_still_choose_its_transformers():
    """Unsloth must be imported before Transformers, and `newest` brings its own."""
    code = "import sys, benchmarks.jobs.tasks; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"
