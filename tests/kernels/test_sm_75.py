"""A T4, imitated by its limits. `--plan sm_75` runs the other tests of ops under them."""

import dataclasses
import json

import pytest
import torch
from support import DEVICE, T4, launches, short_name
from support.models import (
    DEEPSEEK_V4,
    LLAMA,
    NEMOTRON_H,
    QWEN3_MOE,
    QWEN3_NEXT,
    slow_unless,
    with_lora,
)
from support.ops import MAIN_OPS, Draw
from support.steps import a_batch, assert_same_step

from kernelgraft import apply_kernels, report
from kernelgraft.cli import main
from kernelgraft.kernels.runtime import device

NO_TENSOR_CORES = "no tensor cores on a GPU below sm_80"


@pytest.fixture
def move_to_a_t4(monkeypatch):
    """It keeps this machine's tiles, which are quicker here."""
    lacks = {"fast_dots": T4.fast_dots, "widens_bf16": T4.widens_bf16}
    limits = dataclasses.replace(device.describe(torch.device(DEVICE)), **lacks)
    return lambda: monkeypatch.setattr(device, "assumed", limits)


def starting_with(prefix, launched):
    return [name for name in launched if name.startswith(prefix)]


@pytest.mark.parametrize(
    "op", [slow_unless(op.name in ("linear_group", "mhc_site"), op) for op in MAIN_OPS], ids=repr
)
def test_values_and_gradients_under_its_plan(op, monkeypatch):
    monkeypatch.setattr(device, "assumed", T4)
    with launches() as launched:
        op.assert_accurate(op.inputs(Draw(torch.float16)))
    assert set(op.kernels) <= set(launched)
    assert not starting_with("lora", launched)


@pytest.mark.parametrize(
    ("capability", "dtype", "is_widened_by_pytorch"),
    [(75, torch.bfloat16, False), (75, torch.float16, True), (80, torch.bfloat16, True)],
    ids=short_name,
)
def test_pytorch_is_not_asked_to_widen_bf16(capability, dtype, is_widened_by_pytorch, monkeypatch):
    asked, addmm = [], torch.addmm

    def on_the_cpu(start, a, b, *, out_dtype=None, **options):
        asked.append(out_dtype)
        return addmm(start, a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **options)

    monkeypatch.setattr(device, "assumed", device.nvidia(capability, 40, 64 * 1024))
    monkeypatch.setattr(torch, "addmm", on_the_cpu)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    out, a, b = torch.ones(3, 5), torch.randn(3, 4).to(dtype), torch.randn(4, 5).to(dtype)
    device.matmul_into(out, a, b, accumulate=True)
    assert asked == [torch.float32 if is_widened_by_pytorch else None]
    torch.testing.assert_close(out, 1 + a.float() @ b.float())


def test_lora_stays_fused_and_the_report_names_its_matmuls(move_to_a_t4):
    model = LLAMA.build(**LLAMA.shallow, lora=True)
    apply_kernels(model, strict=True)
    assert NO_TENSOR_CORES not in str(report(model))
    move_to_a_t4()
    with launches() as launched:
        assert_same_step(model, autocast=torch.float16)
    LLAMA.assert_kernels_ran(launched)
    assert not starting_with("lora", launched)
    entries = [entry for entry in report(model).swapped if entry.switch == "lora"]
    assert entries and all(NO_TENSOR_CORES in entry.detail and not entry.fallbacks for entry in entries)


def test_experts_fall_back_once_the_model_is_there_and_strict_goes_on(move_to_a_t4):
    model = QWEN3_MOE.build(**QWEN3_MOE.shallow)
    apply_kernels(model, strict=True)
    with launches() as launched:
        model(**a_batch())
    assert starting_with("experts", launched)
    move_to_a_t4()
    with pytest.warns(UserWarning, match=NO_TENSOR_CORES), launches() as launched:
        assert_same_step(model)
    assert "norm_backward" in launched and not starting_with("experts", launched)
    (entry,) = report(model).left
    assert entry.switch == "experts" and NO_TENSOR_CORES in entry.reason and entry.fallbacks


def test_adapted_experts_are_left_to_peft(move_to_a_t4):
    move_to_a_t4()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = with_lora(QWEN3_MOE.build(**QWEN3_MOE.shallow), target_modules=[], target_parameters=targets)
    with pytest.warns(UserWarning, match=NO_TENSOR_CORES), launches() as launched:
        apply_kernels(model, strict=True)
        assert_same_step(model)
    assert not starting_with("experts", launched)
    left = {entry.kernel for entry in report(model).left if NO_TENSOR_CORES in entry.reason}
    assert left == {"grouped experts", "grouped LoRA"}


@pytest.mark.slow
@pytest.mark.parametrize("row", [DEEPSEEK_V4, QWEN3_NEXT, NEMOTRON_H], ids=repr)
def test_recurrences_sinks_and_hyper_connections_keep_their_kernels(row, move_to_a_t4):
    move_to_a_t4()
    model = row.build(**row.shallow)
    apply_kernels(model, strict=True, experts=False)
    with launches() as launched:
        assert_same_step(model)
    assert all(name in launched for name in (*row.forward, *row.backward) if not name.startswith("experts"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:kernelgraft.*below sm_80")
def test_check_says_what_falls_back_there(move_to_a_t4, tmp_path, capsys):
    move_to_a_t4()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "num_hidden_layers": 1}))
    assert main(["check", str(tmp_path)]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "not verified there" in line]
    assert "Qwen3MoeExperts is left alone" in line and NO_TENSOR_CORES in line
