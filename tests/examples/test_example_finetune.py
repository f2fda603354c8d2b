import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import finetune
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import launches
from support.accuracy import relative_error
from support.models import slow_unless
from support.steps import MODEL_ALLOWANCE
from support.training import example_tolerance
from toolkit.architectures import ARCHITECTURES
from toolkit.builtin_text import builtin_tokenizer
from toolkit.lora import add_lora
from toolkit.options import parse_options
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from kernelgraft.commands.check.loading import shrunken_copy

REPOSITORY = Path(__file__).parents[2]
SAMPLES = REPOSITORY / "examples" / "data"
ON_GPU = torch.cuda.is_available()

LOAD_WITHOUT_KERNELGRAFT = """
import sys
sys.modules["kernelgraft"] = None  # Importing it now fails.

from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

def loss_of(model, folder):
    ids = AutoTokenizer.from_pretrained(folder)(sys.argv[3], return_tensors="pt").input_ids
    return model(ids, labels=ids).loss.item()

full, adapter = sys.argv[1:3]
with_lora = AutoPeftModelForCausalLM.from_pretrained(adapter).float()
losses = [loss_of(AutoModelForCausalLM.from_pretrained(full), full), loss_of(with_lora, adapter)]
with with_lora.disable_adapter():
    print(*losses, loss_of(with_lora, adapter))
"""


def run_python(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY), *sys.path])
    environment["HF_HUB_OFFLINE"] = "1"
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_example(*arguments):
    finetune.main(parse_options(list(map(str, arguments))))


def assert_curves_match(folder, steps, tolerance=0.0):
    runs = json.loads((folder / "losses.json").read_text())
    patched, unpatched = runs["patched"]["losses"], runs["unpatched"]["losses"]
    assert len(patched) == steps
    assert patched == pytest.approx(unpatched, rel=max(tolerance, example_tolerance()))
    return patched


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    """The script as a user starts it, so that it chooses the interpreter itself."""
    folder = tmp_path_factory.mktemp("full")
    printed = run_python(finetune.__file__, "--compare", "--steps", 6, cwd=folder)
    return folder / "outputs" / "finetune", printed


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    with (folder / "printed").open("w") as printed, contextlib.redirect_stdout(printed):
        run_example(
            *("--architecture", "llama", "--lora", "--compare", "--data", SAMPLES / "questions.csv"),
            *("--steps", 3, "--batch-size", 3, "--accumulation", 2, "--gradient-checkpointing"),
            *("--output", folder),
        )
    return folder


def test_full_training_follows_the_unpatched_curve(full_run):
    folder, _ = full_run
    losses = assert_curves_match(folder, steps=6)
    assert losses[-1] < losses[0] - 0.2
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_what_a_run_prints(full_run):
    _, printed = full_run
    assert ("the real kernels run in Triton's interpreter" in printed) != ON_GPU
    memory = "peak GPU memory" if ON_GPU else "peak process memory"
    for expected in ("fused_loss", "tokens/s", memory, "Largest loss difference"):
        assert expected in printed


def test_a_run_on_uneven_rows_prints_the_padding_that_it_dropped(lora_run):
    assert "positions were padding, and dropped" in (lora_run / "printed").read_text()


def test_lora_follows_the_unpatched_curve(lora_run):
    losses = assert_curves_match(lora_run, steps=3)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "architecture",
    [slow_unless(name == "nemotron_h", name) for name in ARCHITECTURES if name not in ("llama", "nemotron")],
)
def test_the_other_architectures(architecture, tmp_path):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {architecture}")
    run_example("--architecture", architecture, "--lora", "--compare", "--steps", 2, "--output", tmp_path)
    assert_curves_match(tmp_path, steps=2)


@pytest.mark.parametrize("model_type", ["falcon_h1", "mamba", "mamba2", "llama4_text", "phimoe", "reformer"])
def test_lora_trains_where_all_linear_layers_would_fail(model_type):
    config = transformers.AutoConfig.for_model(model_type, is_decoder=True)
    config.axial_pos_embds = False  # Reformer's need rows of one length.
    with torch.device("meta"):
        full = AutoModelForCausalLM.from_config(config)
    model, tokens = add_lora(shrunken_copy(full).train(), 2), torch.randint(5, 50, (1, 16))
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    assert any(
        p.grad is not None and p.grad.any() for name, p in model.named_parameters() if "lora_B" in name
    )


def test_tool_calls_train_and_the_saved_tokenizer_keeps_its_padding(tmp_path, capsys):
    data = ["--data", SAMPLES / "tools.jsonl", "--sequence-length", 400, "--train-on-prompts"]
    run_example(*data, "--steps", 1, "--batch-size", 2, "--output", tmp_path)
    printed = capsys.readouterr()
    assert "2 record(s), 2 sequence(s)" in printed.out and "note:" not in printed.err
    assert AutoTokenizer.from_pretrained(tmp_path / "model").pad_token == "<|pad|>"


def test_qlora_runs_on_our_kernels_and_follows_the_unpatched_curve(tmp_path):
    pytest.importorskip("bitsandbytes")
    with launches() as launched:
        run_example("--architecture", "llama", "--qlora", "--compare", "--steps", 2, "--output", tmp_path)
    assert_curves_match(tmp_path, steps=2)
    assert launched["dequantise"] and (tmp_path / "adapter" / "adapter_model.safetensors").is_file()


@pytest.mark.slow
def test_qlora_quantises_the_experts_too(tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    run_example("--architecture", "qwen3_next", "--qlora", "--compare", "--steps", 2, "--output", tmp_path)
    assert "grouped experts (in 4 bits)" in capsys.readouterr().out
    assert_curves_match(tmp_path, steps=2)


def test_fp8_says_why_a_tiny_model_does_not_use_it(tmp_path, capsys):
    run_example("--fp8", "--steps", 1, "--output", tmp_path)
    assert "too small to gain from fp8" in capsys.readouterr().out


def test_checkpoints_load_without_kernelgraft(full_run, lora_run, tmp_path):
    full, adapter = full_run[0] / "model", lora_run / "adapter"
    text = " The two cambium layers have grown together."
    printed = run_python("-c", LOAD_WITHOUT_KERNELGRAFT, full, adapter, text, cwd=tmp_path)
    trained, with_adapter, untrained = map(float, printed.split())
    assert trained < untrained - 0.1
    assert with_adapter < untrained
    assert not list(full.glob("*.bin"))


def test_a_checkpoint_folder_trains_further(full_run, tmp_path, capsys):
    model, data = full_run[0] / "model", SAMPLES / "chats.jsonl"
    run_example("--model", model, "--data", data, "--steps", 1, "--output", tmp_path)
    printed = capsys.readouterr().out
    assert "3 record(s)" in printed
    assert "too few steps to time" in printed
    assert (tmp_path / "model" / "model.safetensors").is_file()


def test_a_split_of_a_saved_data_set_trains(tmp_path, capsys):
    texts = {"train": ["A scion."], "extra": ["A rootstock.", "A graft."]}
    splits = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    run_example("--data", tmp_path / "saved", "--split", "extra", "--steps", 1, "--output", tmp_path)
    assert "2 record(s)" in capsys.readouterr().out
    assert (tmp_path / "model" / "model.safetensors").is_file()


def test_a_split_needs_data(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--split", "test"])
    assert "--split describes the data given with --data" in capsys.readouterr().err


def test_a_model_folder_without_a_tokenizer(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"^error: .*the tokenizer of --model"):
        run_example("--model", tmp_path, "--output", tmp_path)


@pytest.mark.slow
def test_a_type_without_a_table_trains_on_the_kernels(tmp_path):
    config = GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    builtin_tokenizer(300).save_pretrained(tmp_path)
    with launches() as launched:
        run_example("--model", tmp_path, "--data", SAMPLES / "notes.txt", "--output", tmp_path, "--steps", 2)
    assert {"norm_backward", "swiglu_backward", "cross_entropy"} <= set(launched)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "broken.csv"], r"^error: broken\.csv: line 3: .*3 field"),
        (["--data", "./absent/chats"], r"^error: \./absent/chats: no such file"),
        (["--model", "./absent"], r"^error: --model \./absent is not a folder"),
        (["--output", "broken.csv"], "^error: cannot create --output"),
        (["--data", SAMPLES / "notes.txt", "--without", "nrom"], "(?s)^error: .*nrom.*fused_loss"),
    ],
)
def test_mistakes_end_in_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("broken.csv").write_text("prompt,completion\na,b\nc,d,e\n")
    with pytest.raises(SystemExit, match=message):
        run_example(*arguments)


PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def own_float32_error(name):
    """Of the unpatched model's loss. A real vocabulary and depth round more than the built-in model's."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "When should I graft apples? In spring as the buds swell."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    plain, exact = (
        F.cross_entropy(model.to(dtype)(tokens).logits[0, :-1], tokens[0, 1:], reduction="none")
        for dtype in (torch.float32, torch.float64)
    )
    return relative_error(plain, exact)


@pytest.mark.skipif(
    os.environ.get("KERNELGRAFT_TEST_DOWNLOADS") != "1",
    reason="downloads a 270 MB model; set KERNELGRAFT_TEST_DOWNLOADS=1 to run it",
)
def test_a_pretrained_model_follows_the_unpatched_curve(tmp_path, capsys):
    data = tmp_path / "pair.csv"
    data.write_text("question,answer\nWhen should I graft apples?,In spring as the buds swell.\n")
    run_example(
        *("--model", PRETRAINED, "--data", data, "--compare"),
        *("--steps", 2, "--output", tmp_path),
    )
    assert ("the real kernels run in Triton's interpreter" in capsys.readouterr().out) != ON_GPU
    # Both steps see the same record, so the second loss checks the first step's gradients.
    first, second = assert_curves_match(tmp_path, 2, MODEL_ALLOWANCE * own_float32_error(PRETRAINED))
    assert second < first - 0.2
