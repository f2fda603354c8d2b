"""Publishing a run's figures, into a copy of the manual."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks import publish
from benchmarks.present.plots import HEADLINE

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Publishes results with these contents, and returns the lines that the pages gained."""
    for folder in (publish.STORE, publish.PAGES):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / publish.PLOTS).mkdir()
    monkeypatch.setattr(publish, "ROOT", tmp_path)

    def lines():
        return {
            line for page in (tmp_path / publish.PAGES).iterdir() for line in page.read_text().split("\n")
        }

    def run(*options, **contents):
        results = {"commit": "abc1234", "gpu": "A card", "versions": {"torch": "2"}, "tiny": False}
        results |= {"jobs": {}, "cases": {}, "studies": {}, "copy_rate": 3e12, "matmul_rate": 7e14}
        (tmp_path / "results.json").write_text(json.dumps(results | contents))
        before = lines()
        publish.main([str(tmp_path / "results.json"), *options])
        return lines() - before

    return run


def timed(ms, **versions):
    return {
        "parameters": 1.24e9, "layers": 16, "versions": {"torch": "2"} | versions, "ms": ms,
        "reserved_mib": 4096, "gpu_ms": 80, "idle": 1 - 80 / ms, "first_pass_ms": 2 * ms,
        "first_pass_steps_ms": [1500], "losses": [3, ms / 100], "output": "long",
    }  # fmt: skip


def job(**contenders):
    return {
        "model": "llama", "batch": "4 x 500", "training": "LoRA", "schedule": {"steps": 12, "profiled": 4},
        "real_tokens": 500, "padded_tokens": 2000, "contenders": contenders,
    }  # fmt: skip


def test_the_pages_hold_the_published_figures():
    blocks = publish.blocks_of(publish.published())
    pages = [page.read_text() for page in (ROOT / publish.PAGES).glob("*.md")]
    assert [publish.with_tables(page, blocks) for page in pages] == pages
    assert {match[2] for page in pages for match in publish.BLOCK.finditer(page)} >= blocks.keys()
    assert HEADLINE.keys() <= publish.published()["jobs"].keys()


def test_one_job_is_replaced_whole_and_the_rest_keep_their_figures(run, capsys, tmp_path):
    before = publish.published()
    new = job(kernelgraft=timed(100), eager={"error": "CUDA out of memory"}, Unsloth=timed(200, torch="1"))
    assert run(jobs={"chat-8b": new}) >= {
        "| chat-8b | kernelgraft | 100.0 | 80.0 | 4.0 | 20% | 5,000 | 200.0 | 1.5 |  |",
        "| chat-8b | Unsloth | 200.0 (2.00x) | 80.0 (1.00x) | 4.0 | 60% | 2,500 | 400.0 | 1.5 | 1.0e+00 |",
        "| chat-8b | eager | out of memory |  |  |  |  |  |  |  |",
        "| chat-8b | llama: 1.2B, 16 layers | 4 x 500 | 500 (25%) | LoRA | 12 / 4 |",
        "| chat-8b | abc1234 | A card | torch 2; for Unsloth, torch 1 |",
    }
    after = publish.published()
    assert list(after["jobs"].pop("chat-8b")["contenders"]) == ["kernelgraft", "eager", "Unsloth"]
    assert "Liger" in before["jobs"].pop("chat-8b")["contenders"]
    assert after == before
    assert "chat-8b loses the figures of Liger" in capsys.readouterr().out
    assert [plot.name for plot in (tmp_path / publish.PLOTS).iterdir()] == ["headline.png"]


def test_one_case_changes_only_its_own_row(run):
    ours = {"ms": 0.5, "extra_mib": 64}
    case = {"by_wall_time": False, "floor_ms": 0.4, "point": None, "contenders": {"kernelgraft": ours}}
    assert run(cases={"gelu 8192x8192": case}) == {
        "| gelu 8192x8192 | 0.500 / 64 |  |  |  |  |  | 1.25 |",
        "| gelu 8192x8192 | abc1234 | A card (copy 3.0 TB/s, bf16 matmul 700 TFLOP/s) | torch 2 |",
    }


def test_a_run_outside_a_checkout_takes_its_commit_from_the_command_line(run):
    gained = run("--commit=fed4321", commit=None, studies={"study longest sequence": {"eager": 8192}})
    assert gained >= {"| eager | 8,192 |", "| study longest sequence | fed4321 | A card | torch 2 |"}


@pytest.mark.parametrize(
    ("options", "contents", "message"),
    [
        ([], {"tiny": True}, "--tiny"),
        ([], {"commit": None}, "--commit"),
        (["--commit=fed4321"], {}, "was measured at abc1234"),
        ([], {"jobs": {"moe": job(kernelgraft={"error": "no"}, eager=timed(1))}}, "no time of kernelgraft"),
        ([], {"jobs": {"gone": job(kernelgraft=timed(1))}}, "do not exist: gone"),
    ],
)
def test_unfit_results_change_nothing(run, options, contents, message):
    before = publish.published()
    with pytest.raises(SystemExit, match=message):
        run(*options, **contents)
    assert publish.published() == before
