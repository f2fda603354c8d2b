"""`kernelgraft check`."""

import json
import os
import subprocess
import sys

import pytest
import transformers
from support import ON_GPU
from support.faults import one_percent_off
from support.models import LLAMA, MODELS, REFUSED, slow_unless

from kernelgraft.cli import main
from kernelgraft.commands.check import command
from kernelgraft.commands.check.loading import empty_model, shrunken_copy
from kernelgraft.kernels.ops.rope import RopeFunction
from kernelgraft.patching.table import STEP_SWITCHES

# Settings of published checkpoints that the defaults lack.
PUBLISHED = {
    "llama": {
        "hidden_size": 2048, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 128256,
        "tie_word_embeddings": True, "eos_token_id": [128001, 128009], "torch_dtype": "bfloat16",
        "max_position_embeddings": 131072, "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen2": {
        "hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2, "use_sliding_window": True,
        "architectures": ["Qwen2ForSequenceClassification"],
    },
    "qwen3_moe": {
        "num_experts": 128, "head_dim": 128, "decoder_sparse_step": 3, "mlp_only_layers": [2],
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "nemotron_h": {
        "hybrid_override_pattern": "MEMEM*EMEMEM*E", "n_routed_experts": 128, "num_experts_per_tok": 6,
        "moe_latent_size": 1024, "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
    },
    "deepseek_v4": {
        "num_hidden_layers": 6, "compress_ratios": [0, 0, 4, 128, 4, 128, 0], "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    },
    "qwen3_5_text": {"linear_num_value_heads": 48, "architectures": ["Qwen3_5ForCausalLM"]},
}  # fmt: skip


def config_file(folder, model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    path = folder / "config.json"
    path.write_text(json.dumps({"model_type": model_type, **settings}))
    return path


def assert_verified(status, printed):
    assert status == 0, printed
    assert "float32: match" in printed and ("bf16 autocast: match" in printed) == ON_GPU
    # Some hybrids keep their padding, and are not replayed.
    kernels = [line for line in printed.splitlines() if not line.strip().startswith(STEP_SWITCHES)]
    left = [line for line in kernels if "left alone" in line or "it lacks" in line]
    assert [line for line in left if not any(name in line for name in REFUSED)] == []


@pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in MODELS], ids=repr)
def test_a_default_config(row, tmp_path, capsys):
    config_file(tmp_path, row.model_type)
    status, (printed, error) = main(["check", str(tmp_path)]), capsys.readouterr()
    if row.model_type == "qwen4_exp" and "Transformers cannot build" in error:
        pytest.skip(f"Transformers {transformers.__version__} has no usable defaults for it")
    assert_verified(status, printed)
    assert f"transformers {transformers.__version__}" in printed and "weights on meta" in printed
    assert set(printed.split("kernels that ran: ")[1].strip().split(", ")) >= {*row.forward, *row.backward}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_published_config(model_type, tmp_path, capsys):
    status = main(["check", str(config_file(tmp_path, model_type, **PUBLISHED[model_type]))])
    assert_verified(status, capsys.readouterr().out)


def long_rope(size, **more):
    factors = {"short_factor": [1.0] * size, "long_factor": [1 + i / size for i in range(size)]}
    return {"max_position_embeddings": 128, "rope_scaling": {"rope_type": "longrope", **factors, **more}}


# The batch is longer than these, so their tables change as it runs.
FROM_64 = {"original_max_position_embeddings": 64}
SCALED_ROPE = {
    "longrope": ("qwen2", long_rope(64, factor=2.0, **FROM_64)),
    "longrope, 96 wide": ("phi3", long_rope(48) | FROM_64),
    "longrope, partial": ("phi3", long_rope(36) | FROM_64 | {"partial_rotary_factor": 0.75}),
    "longrope, own head size": ("qwen3", long_rope(16, factor=2.0, **FROM_64) | {"head_dim": 32}),
    "dynamic": ("llama", {"max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 2.0}}),
}


@pytest.mark.parametrize("name", [slow_unless(name == "longrope", name) for name in SCALED_ROPE])
def test_rope_that_follows_the_length_or_the_head_size(name, tmp_path, capsys):
    model_type, settings = SCALED_ROPE[name]
    status = main(["check", str(config_file(tmp_path, model_type, num_hidden_layers=1, **settings))])
    assert_verified(status, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"architectures": [3]}, "architectures"),
        ("llama", {"architectures": "LlamaModel"}, "architectures"),
        ("llama", {"text_config": 3}, "text"),
        ("llama", {"num_hidden_layers": -1}, "num_hidden_layers=-1 is not positive"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 3}, "heads=3 does not divide"),
        ("qwen3_vl", {"text_config": {"num_key_value_heads": 64}}, "num_key_value_heads=64 does not divide"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "linear_num_key_heads=5 does not divide"),
        ("mamba2", {"n_groups": 3}, "n_groups=3 does not divide"),
        ("deepseek_v3", {"n_group": 7}, "n_group=7 does not divide"),
        ("deepseek_v3", {"topk_group": 9}, "topk_group=9 cannot be chosen from n_group=8"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok=9 cannot be chosen"),
    ],
    ids=str,
)  # fmt: skip
def test_a_config_that_cannot_run_ends_with_status_2(model_type, settings, message, tmp_path, capsys):
    assert main(["check", str(config_file(tmp_path, model_type, **settings))]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [{"attention_dropout": 3}, {"rms_norm_eps": -10.0}], ids=str)
def test_a_copy_that_fails_unpatched_is_not_blamed_on_the_kernels(wrong, tmp_path, capsys):
    assert main(["check", str(config_file(tmp_path, "llama", num_hidden_layers=1, **wrong))]) == 3
    printed = capsys.readouterr()
    assert "fails before it is patched" in printed.out, printed.err


def test_the_copy_is_small_and_keeps_each_kind_of_layer():
    config = transformers.AutoConfig.for_model("qwen3_next", num_hidden_layers=8, mlp_only_layers=[5])
    small = shrunken_copy(empty_model(config))
    kinds = [(hasattr(layer, "linear_attn"), hasattr(layer.mlp, "experts")) for layer in small.model.layers]
    assert kinds == [(True, True), (True, True), (False, True), (True, False)]
    assert sum(parameter.numel() for parameter in small.parameters()) < 2e6
    assert small.config.linear_key_head_dim == config.linear_key_head_dim and config.hidden_size == 2048


def test_what_is_left_is_explained(tmp_path, capsys):
    assert main(["check", str(config_file(tmp_path, "llama", num_hidden_layers=1, hidden_act="mish"))]) == 0
    assert "LlamaMLP x1 left alone: " in capsys.readouterr().out


@pytest.mark.slow
def test_a_wrong_gradient_ends_with_status_1(tmp_path, capsys):
    with one_percent_off(RopeFunction, 1):
        assert main(["check", str(config_file(tmp_path, "llama", num_hidden_layers=1))]) == 1
    assert "rope=False" in capsys.readouterr().out


@pytest.mark.parametrize("step", ["empty_model", "verify"])
def test_a_crash_ends_with_status_3_and_its_traceback(step, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, step, lambda *_: 1 / 0)
    assert main(["check", str(config_file(tmp_path, "llama", num_hidden_layers=1))]) == 3
    printed = capsys.readouterr()
    assert "ZeroDivisionError" in printed.err and "not verified" in printed.out


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({}, "absent", "there is no file or folder"),
        ({}, ".", "has no config.json"),
        ({"adapter_config.json": "{}"}, ".", "give its base model"),
        ({"config.json": "{"}, ".", "cannot read the config"),
        ({"config.json": '{"model_type": "unheard_of"}'}, ".", "unheard_of"),
        ({"config.json": '{"model_type": "resnet"}'}, ".", "no part of ResNetModel"),
        (
            {"config.json": '{"model_type": "llama", "hidden_act": "no"}'},
            ".",
            "cannot build LlamaForCausalLM",
        ),
    ],
)
def test_a_bad_model_ends_with_status_2(files, name, message, tmp_path, capsys):
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    assert main(["check", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_chooses_the_interpreter_by_itself(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-m", "kernelgraft", "check", config_file(tmp_path, "llama").name]
    process = subprocess.run(line, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert_verified(process.returncode, process.stdout + process.stderr)
    assert ("Triton kernels, interpreted" in process.stdout) != ON_GPU
