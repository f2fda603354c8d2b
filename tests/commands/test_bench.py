"""`kernelgraft bench`. Without a GPU it is told that there is one, and its figures mean nothing."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from support import DEVICE, launches
from support.models import GPT_OSS, LLAMA, QWEN3_5

from benchmarks.models import LLAMA_8B, config_of
from kernelgraft.cli import main
from kernelgraft.commands.bench import command, sides, timing
from kernelgraft.commands.bench.estimate import longest_that
from kernelgraft.commands.bench.plan import batch_with, padding_of
from kernelgraft.commands.bench.timing import training
from kernelgraft.commands.bench.timing.batches import lengths_of
from kernelgraft.kernels.runtime.device import reference_only

SMALL = "--batch-size=2", "--length=16", "--steps=1"
FULL = {"error": "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "output": ""}
BROKEN = {"error": "ValueError: no such layer", "output": "Traceback (most recent call last)"}


def timed(ms, gib, loss=2.0):
    return {
        "device": "a card",
        "ms": ms,
        "reserved_mib": 1024 * gib,
        "first_pass_steps_ms": [1500],
        "losses": [loss],
    }


def folder_of(row, folder, **changes):
    row.make_config(**row.shallow | changes).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "kernel_device", lambda: torch.device(DEVICE))
    return folder_of(LLAMA, tmp_path)


def answering(monkeypatch, unpatched, patched):
    monkeypatch.setattr(command, "time_side", lambda _, side: patched if side == "patched" else unpatched)


@pytest.mark.parametrize(("rows", "longest", "padding"), [(8, 2048, 0.6), (4, 512, 0.05), (2, 64, 0.3)])
def test_the_batches_have_the_padding_and_the_longest_row_that_were_asked_for(rows, longest, padding):
    batch = batch_with(rows, longest, padding, steps=12)
    assert padding_of(batch, 12) == pytest.approx(padding, abs=0.01)
    assert max(map(max, lengths_of(batch, 12))) == longest


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (LLAMA, ["--lora", "--checkpointing", "--padding=0.25"]),
        pytest.param(QWEN3_5, [], marks=pytest.mark.slow),
    ],
    ids=["lora", "multimodal"],
)
def test_both_sides_train_alike_and_only_one_on_the_kernels(
    row, options, model, tmp_path, monkeypatch, capsys
):
    launched = {}

    def in_this_process(plan, side):
        found = {}
        with launches() as launched[side]:
            sides.measure(found.update, plan, side == "patched")
        capsys.readouterr()
        return found

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton.knobs.compilation.listener", None)
    monkeypatch.setattr(command, "time_side", in_this_process)
    assert main(["bench", folder_of(row, tmp_path), *SMALL, *options, "--no-rope", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert not launched["unpatched"]
    assert {"rope", "norm_backward", "cross_entropy"} & set(launched["patched"]) == {
        "norm_backward",
        "cross_entropy",
    }
    assert ("fused LoRA" in result["report"]) == ("--lora" in options)
    assert result["tokens_per_step"] == (24 if options else 32)
    assert result["patched"]["tokens_per_second"] == pytest.approx(
        1e3 * result["tokens_per_step"] / result["patched"]["step_ms"]
    )
    losses = [result[side]["last_loss"] for side in sides.SIDES]
    assert losses[0] == pytest.approx(losses[1], rel=torch.finfo(torch.bfloat16).eps)


@pytest.mark.slow
def test_in_real_processes_progress_is_shown_and_the_output_is_only_json(model, capfd):
    assert main(["bench", model, *SMALL, "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["speedup"] > 0
    assert "unpatched: timing: 100%" in printed.err and printed.err.count("3/3") >= 2


@pytest.mark.gpu
def test_a_model_that_is_too_large_for_the_gpu_runs_out_of_memory(tmp_path, capsys):
    huge = folder_of(LLAMA, tmp_path, hidden_size=2**16, vocab_size=2**24)
    assert main(["bench", huge, *SMALL]) == 1
    assert "Both sides run out of memory" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("unpatched", "patched", "status", "words"),
    [
        (timed(40, 8), timed(16, 2), 0, "at 2.50x the speed, in 25% of the memory"),
        (
            timed(40, 8),
            timed(16, 2),
            0,
            "patched         2,000       16.0       2.00          1.5      2.0000",
        ),
        (timed(40, 8), timed(16, 2, float("nan")), 0, "not finite"),
        (FULL, timed(16, 2), 0, "Unpatched, it runs out of memory. With kernelgraft it fits."),
        (timed(40, 8), FULL, 1, "Only the patched side runs out of memory"),
        (FULL, FULL, 1, "Both sides run out of memory. Try --lora, --qlora, a smaller"),
        (BROKEN, timed(16, 2), 1, "The unpatched side failed: ValueError: no such layer"),
    ],
)
def test_each_outcome_is_put_plainly(unpatched, patched, status, words, model, monkeypatch, capsys):
    answering(monkeypatch, unpatched, patched)
    assert main(["bench", model, *SMALL]) == status
    printed = capsys.readouterr()
    assert words in printed.out
    assert ("Traceback" in printed.err) == (unpatched is BROKEN)
    assert main(["bench", model, *SMALL, "--json"]) == status
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["unpatched"]["status"] == "out of memory") == (unpatched is FULL)


def test_a_short_quantised_model_is_timed_at_its_length_and_unquantised(model, tmp_path, monkeypatch, capsys):
    answering(monkeypatch, timed(40, 8), timed(16, 2))
    folder_of(LLAMA, tmp_path, max_position_embeddings=512, quantization_config={"quant_method": "awq"})
    assert main(["bench", model]) == 0
    printed = capsys.readouterr().out
    assert "4 rows of 512 tokens" in printed and "timed without that" in printed


@pytest.mark.slow
@pytest.mark.parametrize("row", [LLAMA, GPT_OSS], ids=repr)
def test_qlora_and_another_optimizer_are_what_is_timed(row, model, tmp_path, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes")
    trainers, stock_trainer = [], training.stock_trainer

    def in_this_process(plan, side):
        found = {}
        with reference_only():
            sides.measure(found.update, plan, side == "patched")
        capsys.readouterr()
        return found

    def keep(*args, **kwargs):
        trainers.append(stock_trainer(*args, **kwargs))
        return trainers[-1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton.knobs.compilation.listener", None)
    monkeypatch.setattr(command, "time_side", in_this_process)
    monkeypatch.setattr(training, "stock_trainer", keep)
    sizes = {"hidden_size": 64, "intermediate_size": 64} | (
        {"layer_types": ["full_attention"]} if row is GPT_OSS else {}
    )
    options = "--qlora", "--lora-targets=q_proj", "--optimizer=sgd", "--json"
    assert main(["bench", folder_of(row, tmp_path, **sizes), *SMALL, *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (
        all(result[side]["last_loss"] > 0 for side in sides.SIDES)
        and result["estimate"]["optimizer_gib"] == 0
    )
    assert ("grouped experts (in 4 bits)" in result["report"]) == (row is GPT_OSS)
    for trainer in trainers:
        assert type(trainer.optimizer.optimizer) is torch.optim.SGD
        assert any(type(module).__name__ == "Linear4bit" for module in trainer.model.modules())


def llama_8b(folder):
    config_of("llama", LLAMA_8B | {"max_position_embeddings": 131072}).save_pretrained(folder)
    return str(folder)


def test_without_a_gpu_it_gives_an_estimate_and_says_that_it_is_one(tmp_path, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(command, "kernel_device", lambda: None)
    options = "--qlora", "--lora-targets=q_proj", "--batch-size=1", "--length=32768", "--memory=12"
    assert main(["bench", llama_8b(tmp_path), *options]) == 3
    printed = capsys.readouterr()
    assert "no GPU" in printed.err
    assert re.search(
        r"Estimate, not measured: .* weights take 5.3 .* It should fit.\nOf 32 layers", printed.out
    )
    assert re.search("recomputes 32, offloads [1-9].* tiles of 4,096", printed.out)


@pytest.mark.parametrize(("gib", "fits"), [(1, True), (1e-6, False)])
def test_the_estimate_of_the_longest_row(gib, fits, model, monkeypatch, capsys):
    monkeypatch.setattr(command, "kernel_device", lambda: None)
    assert main(["bench", model, "--longest", f"--memory={gib}", "--json"]) == 3
    result = json.loads(capsys.readouterr().out)
    assert (result["longest_row"], result["estimate"]["fits"]) == (2048 * fits, fits)
    assert main(["bench", model, "--longest"]) == 2


@pytest.mark.parametrize("first", [0, 30000, 10**6])
@pytest.mark.parametrize("most", [0, 1024, 5000, 41000, 10**7])
def test_the_search_for_the_longest_row(most, first):
    tried = []
    found = longest_that(lambda length: tried.append(length) or length <= most, first, limit=131000)
    assert (
        found <= min(most, 131000) < max(found + 1024, found * 17 / 16) and len(set(tried)) == len(tried) < 16
    )


@pytest.mark.parametrize(("beyond", "status"), [(FULL, 0), (BROKEN, 1)])
def test_the_longest_row_is_searched_on_the_patched_side(
    beyond, status, model, tmp_path, monkeypatch, capsys
):
    def time_side(plan, side):
        return FULL if side == "unpatched" else timed(16, 2) if plan.batch.longest < 5000 else beyond

    monkeypatch.setattr(command, "time_side", time_side)
    assert main(["bench", folder_of(LLAMA, tmp_path, max_position_embeddings=10**5), "--longest"]) == status
    printed = capsys.readouterr().out
    assert ("The longest row that fits has 4,096 tokens" in printed) == (beyond is FULL)
    assert ("The patched side failed" in printed) == (beyond is BROKEN)


@pytest.mark.gpu
def test_memory_caps_both_sides(tmp_path, capsys):
    assert main(["bench", folder_of(LLAMA, tmp_path, vocab_size=2**22), *SMALL, "--memory=0.5"]) == 1
    assert "Both sides run out of memory" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("{", [], "cannot read the config"),
        ('{"model_type": "resnet"}', [], "'resnet'"),
        (None, ["--length=4096"], "takes at most 2048 tokens"),
        (None, ["--lora-targets=absent"], "PEFT cannot add these adapters"),
        (None, ["--batch-size=1", "--padding=0.5"], "cannot be 50% padding"),
    ],
)
def test_what_cannot_be_timed_ends_with_status_2(config, options, message, model, capsys):
    if config:
        Path(model, "config.json").write_text(config)
    assert main(["bench", model, *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [
        "--padding=60",
        "--padding=nan",
        "--batch-size=0",
        "--length=1",
        "--steps=x",
        "--memory=0",
        "--activation-budget=all",
    ],
)
def test_a_wrong_number_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "unread", option])
    assert f"{option.partition('=')[0]}: expected" in capsys.readouterr().err


def test_the_timing_code_imports_nothing_from_around_it():
    files = list(Path(timing.__file__).parent.glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    assert {node.level for node in nodes if isinstance(node, ast.ImportFrom)} == {0, 1}
