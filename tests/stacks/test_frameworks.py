"""Other projects' own commands under `kernelgraft run`, against the same commands without it."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import ON_GPU
from support.models import LLAMA, PAD, VOCABULARY
from support.processes import ROOT
from support.runs import DRAWS, Version
from support.steps import model_bound, records
from support.tolerance import assert_within, errors_of

pytestmark = pytest.mark.slow

TEXTS = [bytes(record["input_ids"]).decode() for record in records(8)]
SETTINGS = {
    "max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "adam_epsilon": 1e-2,
    "logging_steps": 1, "save_steps": 2, "report_to": "none", "bf16": False, "use_cpu": not ON_GPU,
}  # fmt: skip
# A user's own, which must still run.
SITECUSTOMIZE = """
import atexit, sys
launch = "kernelgraft.kernels.runtime.launch"
atexit.register(lambda: print("launched:", *getattr(sys.modules.get(launch), "launch_counts", ())))
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


def program(name):
    return Path(sys.executable).with_name(name)


def save_model(version, folder):
    version.build(LLAMA).save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(VOCABULARY)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=chr(1), eos_token=chr(2), pad_token=chr(PAD)
    ).save_pretrained(folder)


def trl_sft(folder):
    (folder / "data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    settings = SETTINGS | {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out"}
    return [program("trl"), "sft", *(f"--{name}={value}" for name, value in settings.items())]


def llama_factory(folder):
    rows = [{"instruction": text[:6], "input": "", "output": text[6:]} for text in TEXTS]
    (folder / "data/rows.json").write_text(json.dumps(rows))
    (folder / "data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    settings = SETTINGS | {
        "model_name_or_path": "model", "dataset": "rows", "output_dir": "out", "template": "default",
        "stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_rank": 4,
    }  # fmt: skip
    (folder / "job.yaml").write_text(json.dumps(settings))
    return [program("llamafactory-cli"), "train", "job.yaml"]


def ms_swift(folder):
    rows = [{"query": text[:6], "response": text[6:]} for text in TEXTS]
    (folder / "data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = SETTINGS | {
        "model": "model", "model_type": "llama", "dataset": "data/rows.jsonl", "output_dir": "out",
        "template": "default", "add_version": False, "check_model": False, "torch_dtype": "float32",
        "lora_rank": 4, "lora_dropout": 0.0, "fp16": False,
    }  # fmt: skip
    return [program("swift"), "sft", *(f"--{name}={value}" for name, value in settings.items())]


def outcome(version, command_in, folder):
    """The command's output, and Adam's running mean of each gradient from its checkpoint."""
    (folder / "data").mkdir(parents=True)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    save_model(version, folder / "model")
    paths = [str(folder / "site"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "PYTHONPATH": os.pathsep.join(paths),
        "HOME": str(folder),
        "USE_HF": "1",
        "CUDA_VISIBLE_DEVICES": "0",
    }
    process = subprocess.run(
        [*[sys.executable, "-m", "kernelgraft", "run"] * version.patched, *command_in(folder)],
        cwd=folder, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )  # fmt: skip
    assert process.returncode == 0, process.stdout[-6000:]
    state = torch.load(folder / "out/checkpoint-2/optimizer.pt")["state"]
    return process.stdout, {str(index): entry["exp_avg"] for index, entry in state.items()}


@pytest.mark.parametrize(
    ("command_in", "kernels"),
    [
        pytest.param(trl_sft, (), marks=needs("trl"), id="trl"),
        pytest.param(llama_factory, ("cross_entropy",), marks=needs("llamafactory"), id="llamafactory"),
        pytest.param(ms_swift, ("cross_entropy",), marks=needs("swift"), id="swift"),
    ],
)
def test_a_command_trains_on_the_kernels_to_the_same_gradients(command_in, kernels, tmp_path):
    def run(version):
        return outcome(version, command_in, tmp_path / str(version))

    (said, found), (said_plain, plain) = run(Version(patched=True)), run(Version())
    print(said)
    assert said.count("kernelgraft on ") == 1
    launched = " ".join(line for line in said.splitlines() if line.startswith("launched:"))
    assert [name for name in ("rope", *LLAMA.backward, *kernels) if name not in launched] == []
    assert "_kernel" not in said_plain.partition("launched:")[2]
    assert found.keys() == plain.keys() and any(mean.any() for mean in plain.values())
    draws = (errors_of(run(Version(seed=seed))[1], plain) for seed in range(DRAWS))
    assert_within(errors_of(found, plain), draws, model_bound, torch.float32, alike=True)
