"""The benchmark's fine-tuning jobs: their batches, their figures, their tables, and tiny runs."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from benchmarks.jobs.shared.batches import IGNORED, lengths_of, right_padded, rows_of
from torch.autograd import DeviceType

import kernelgraft
from benchmarks import publish
from benchmarks.__main__ import job_entries, parsed
from benchmarks.jobs import CHAT, JOBS, tasks
from benchmarks.jobs.contenders import PLAIN, contender_named
from benchmarks.jobs.job import Schedule
from benchmarks.jobs.passes import gpu_figures
from benchmarks.jobs.tasks import scored_tokens
from benchmarks.jobs.worker import workers
from benchmarks.present.jobs import HEADLINE, job_tables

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
    words = ["job nemotron-h$", "job chat-1b$@Liger,lora=False:activation_budget=8", "--earlier", str(ROOT)]
    entries = job_entries(parsed([*words, "--without", "eager"]))
    assert [(job.name, who.method, who.folder, who.switches) for job, who in entries] == [
        ("nemotron-h", "kernelgraft", None, {}),
        ("nemotron-h", "kernelgraft", ROOT, {}),
        ("chat-1b", "Liger", None, {}),
        ("chat-1b", "kernelgraft", None, {"lora": False, "activation_budget": 8}),
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("liger", "The names are"), ("earlier", "needs --earlier"), ("lora=no", "look like")],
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


def found(ms, gib, loss=2.0):
    return {
        "parameters": 1.24e9, "layers": 16, "versions": {"torch": "2"}, "ms": ms, "reserved_mib": 1024 * gib,
        "gpu_ms": 80, "idle": 1 - 80 / ms, "first_pass_ms": 2 * ms,
        "first_pass_steps_ms": [1500], "losses": [3, loss],
    }  # fmt: skip


def part(name, contenders, steps=12, **changes):
    job = {
        "model": "llama", "batch": "4 x 500", "training": "LoRA",
        "schedule": {"steps": steps, "profiled": 4}, "real_tokens": 500, "padded_tokens": 2000,
        "peers_from": JOBS[f"job {name}"].peers_from, "contenders": contenders,
    }  # fmt: skip
    return {
        "gpu": "A card",
        "versions": {},
        "tiny": False,
        "cases": {},
        "studies": {},
        "jobs": {name: job},
    } | changes


PARTS = [
    part("chat-8b-budget", {"kernelgraft": found(80, 9)}),
    part("chat-8b", {"kernelgraft": found(999, 1), "eager": {"error": "CUDA out of memory"}, "compile": {}}),
    part("chat-8b", {"kernelgraft": found(100, 4), "earlier": found(250, 5), "Unsloth": found(200, 3, 2.5)}),
]


@pytest.mark.parametrize(
    ("block", "row"),
    [
        ("jobs", "chat-8b | 100.0 / 4.0 | 250.0 / 5.0 | out of memory | interrupted | 200.0 / 3.0"),
        (
            "job headline",
            "LoRA on chats, Llama 8B |  | 2.00x (Unsloth) | 1.00x (Unsloth) | 4.0 |  | 3.0 (Unsloth)",
        ),
        ("jobs", "chat-8b-budget | 80.0 / 9.0 | 250.0 / 5.0 | out of memory | interrupted | 200.0 / 3.0"),
        ("job definitions", "chat-8b | llama: 1.2B, 16 layers | 4 x 500 | 500 (25%) | LoRA | 12 / 4"),
        ("jobs over earlier", "chat-8b | 2.50x | 2.50x | 1.00x | 0.80x"),
        ("job details", "chat-8b | Unsloth | 200.0 | 2,500 | 80.0 | 60% | 400.0 | 1.5 | 3.0 | 5.0e-01"),
    ],
    ids=lambda value: value[:16],
)  # fmt: skip
def test_tables_of_merged_runs(block, row):
    assert f"| {row} |" in job_tables(publish.merged_jobs(PARTS))[block].splitlines()


def test_the_headline_has_a_few_jobs_and_the_best_peer_for_each_figure():
    assert {f"job {name}" for name in HEADLINE} <= JOBS.keys()
    contenders = {"kernelgraft": found(100, 4), "eager": found(500, 9), "earlier": found(10, 1)}
    contenders |= {"compile": found(90, 8), "Liger": found(300, 5) | {"gpu_ms": 60}}
    contenders["Unsloth"] = {key: value for key, value in found(400, 7).items() if key != "gpu_ms"}
    parts = [part(name, contenders) for name in ("chat-1b", "moe")]
    assert job_tables(publish.merged_jobs(parts))["job headline"].splitlines()[2:] == [
        "| LoRA on chats, Llama 1B | 5.00x | 0.90x (`torch.compile`) | 0.75x (Liger) | "
        "4.0 | 9.0 | 5.0 (Liger) |"
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"steps": 3}, "--steps"), ({"tiny": True}, "--tiny"), ({"gpu": "B"}, "different GPUs")],
)
def test_runs_that_cannot_be_compared_are_not_merged(changes, message):
    with pytest.raises(SystemExit, match=message):
        publish.merged_jobs([*PARTS, part("chat-8b", {}, **changes)])


def test_publishing_jobs_alone_keeps_the_other_tables(tmp_path, monkeypatch):
    page = "<!-- measured: ops -->\nold\n<!-- end -->\n<!-- measured: job machine -->\n{}\n<!-- end -->"
    (tmp_path / "page.md").write_text(page.format("old"))
    (tmp_path / "results.json").write_text(json.dumps(PARTS[2]))
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(publish, "PAGES", ["page.md"])
    publish.main([str(tmp_path / "results.json")])
    assert (tmp_path / "page.md").read_text() == page.format("One A card, with torch 2.")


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
def test_the_command_races_two_checkouts_and_outlives_a_failure(tmp_path):
    copy = shutil.copytree(Path(kernelgraft.__file__).parent, tmp_path / "earlier/kernelgraft")
    with (copy / "__init__.py").open("a") as file:
        file.write("\nreport = lambda model: 'from the copy'\n")
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "job small-1b@typo=True,kernelgraft,earlier,eager",
        "--tiny",
    ]
    command += [
        "--steps=2",
        "--profiled=1",
        "--processes=2",
        f"--earlier={copy.parent}",
        f"--output={tmp_path}",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    ran = json.loads((tmp_path / "results.json").read_text())["jobs"]["small-1b"]["contenders"]
    assert "typo" in ran["typo=True"]["error"]
    assert ran["earlier"]["report"] == "from the copy"
    assert "LlamaRMSNorm" in ran["kernelgraft"]["report"]
    assert len(ran["eager"]["losses"]) == 5
    assert ran["kernelgraft"]["losses"] == pytest.approx(ran["eager"]["losses"], abs=0.02)
    assert "| small-1b | earlier |" in (tmp_path / "results.md").read_text()
