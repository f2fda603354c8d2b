"""`kernelgraft run`, in real processes."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from support import ON_GPU
from support.models import LLAMA
from support.processes import ROOT, accelerate_launch, free_port

from kernelgraft.cli import main
from kernelgraft.commands.run.command import environment

TRAIN = Path(__file__).parent / "scripts" / "train.py"
RUN = sys.executable, "-m", "kernelgraft", "run"
KERNELS = {f"{name}_kernel" for name in ("norm_backward", "swiglu_backward", "rope", "cross_entropy")}


@pytest.fixture(autouse=True)
def _this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def finished(*words, **more):
    process = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **more)
    assert process.returncode == 0, process.stderr[-4000:]
    return process


def child(code, python=sys.executable, **more):
    """A Python under `kernelgraft run`, without the wait for the command's own imports."""
    return finished(python, "-c", code, env=environment({"strict": False}), **more)


def launched(process):
    found = re.findall(r"rank (\d) launched (\[.*?\])", process.stdout)
    return {int(rank): set(json.loads(names)) for rank, names in found}


def test_a_grandchild_trains_on_the_kernels_with_the_switches_and_reports_once(tmp_path):
    script = f"'{sys.executable}' '{TRAIN}' trainer '{tmp_path}'; true"
    process = finished(*RUN, "--no-rope", "--strict", "--", "sh", "-c", script)
    assert launched(process)[0] & KERNELS == KERNELS - {"rope_kernel"}
    assert process.stderr.count("kernelgraft on LlamaForCausalLM") == 1
    assert re.search("rope +LlamaAttention x1 left alone: switched off", process.stderr)


@pytest.mark.slow
def test_a_script_that_never_trains_reports_at_its_end():
    assert finished(*RUN, sys.executable, TRAIN, "idle").stderr.count("kernelgraft on LlamaForCausalLM") == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", ["loop", "trainer"])
def test_two_ranks_report_once(way, tmp_path, monkeypatch):
    if ON_GPU:
        if torch.accelerator.device_count() < 2:
            pytest.skip("needs 2 GPUs")
        launcher = accelerate_launch("ddp", 2)
    else:
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
        launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    process = finished(*RUN, sys.executable, *launcher, TRAIN, way, tmp_path)
    assert [names >= KERNELS for names in launched(process).values()] == [True, True]
    assert process.stderr.count("kernelgraft on") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "from transformers import Trainer",
        "from kernelgraft import TrainingArguments",
        "import kernelgraft; kernelgraft.apply_kernels()",
        "import transformers.modeling_utils",
    ],
)
def test_any_order_of_imports_reaches_models_and_trainer(first):
    code = f"""{first}
import kernelgraft.patching.future as future, transformers
assert future.takes_every_model()
assert transformers.Trainer.__init__.__code__.co_name == "patched_init"
assert type(transformers.trainer.__loader__).__name__ == "SourceFileLoader"
"""
    assert "kernelgraft" not in child(code).stderr


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_models_that_zero3_shards_as_they_are_built(tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"}
    alone |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    process = finished(*RUN, sys.executable, TRAIN.with_name("zero3.py"), tmp_path, env=os.environ | alone)
    found = re.findall(r"sharded (\w+), swapped (.*)", process.stdout)
    assert [(sharded, "rms_norm" in names) for sharded, names in found] == [("True", True)] * 3


def test_the_command_gets_the_process_with_its_input_signals_and_status():
    script = 'trap "exit 7" TERM; read line; echo $$ $line "$1"; grep SigIgn /proc/$$/status; read line'
    with subprocess.Popen(
        [*RUN, "sh", "-c", script, "sh", "--strict"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        print("hello", file=process.stdin, flush=True)
        assert process.stdout.readline() == f"{process.pid} hello --strict\n"
        ignored = int(process.stdout.readline().split()[1], 16)
        process.terminate()
    assert process.returncode == 7
    assert not ignored & 1 << (signal.SIGPIPE - 1)


def test_a_python_that_imports_no_model_imports_nothing_more():
    code = "import sys; print(*sorted(set(sys.modules) - {'sitecustomize'}))"
    assert child(code).stdout == finished(sys.executable, "-c", code).stdout


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); ANSWER = 42")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # As under a second `kernelgraft run`.
    monkeypatch.setenv("PYTHONPATH", environment({})["PYTHONPATH"])
    assert child("import sitecustomize; print(sitecustomize.ANSWER)").stdout == "mine\n42\n"


def test_a_python_without_kernelgraft_says_so_and_goes_on(tmp_path, monkeypatch):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers" / "modeling_utils.py").touch()
    monkeypatch.delenv("PYTHONPATH")
    process = child("import transformers.modeling_utils", tmp_path / "other/bin/python", cwd=tmp_path)
    assert "kernelgraft is not installed for" in process.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        ([str(TRAIN)], 126, "try `kernelgraft run python"),
        (["/nowhere/python3.11", "-X", "dev", "-uI", "train.py"], 2, "with -I"),
        (["/nowhere/python", "-Werror::ImportWarning", "-m", "train", "-E"], 127, "cannot run"),
        (["/nowhere/python", "train.py", "-S"], 127, "cannot run"),
    ],
)
def test_a_command_that_cannot_start_says_why(words, status, message, capsys):
    assert main(["run", *words]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a command"),
        (["--no-swiglu", "no-such-program"], "unrecognized arguments: --no-swiglu"),
        (["--activation-budget", "-1", "no-such-program"], "zero or more GiB"),
    ],
)
def test_a_wrong_option_starts_nothing(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert message in capsys.readouterr().err
