"""A probe really compares our formula with upstream's, and ZeRO-3 does not make it fail."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, launches
from support.guards import warns_when_patching
from support.models import DEEPSEEK_V4, LEADS, LLAMA, NEMOTRON, QWEN3_NEXT
from support.steps import step
from torch.utils._pytree import tree_map_only

from kernelgraft import apply_kernels, report
from kernelgraft.swaps.norm import LayerNormSwap

# The model, the file under `swaps/` and the op that it calls, and the kernel's name in the report.
OPS = [
    (LLAMA, "norm.rms_norm", "rms_norm"),
    (LLAMA, "mlp.activate", "swiglu"),
    (LLAMA, "attention.rope_convention.rope", "rope"),
    (LLAMA, "loss.fused.linear_cross_entropy", "linear_cross_entropy"),
    (NEMOTRON, "norm.layer_norm", "layer_norm"),
    (NEMOTRON, "activation.relu_squared", "relu_squared"),
    (QWEN3_NEXT, "norm.gated_rms_norm", "gated_rms_norm"),
    (QWEN3_NEXT, "attention.output_gate.sigmoid_gate", "sigmoid_gate"),
    (QWEN3_NEXT, "mixers.conv.causal_conv1d", "gated_delta_rule"),
    (QWEN3_NEXT, "mixers.delta_rule.gated_delta_rule", "gated_delta_rule"),
    (QWEN3_NEXT, "experts.gated_experts", "expert"),
    (DEEPSEEK_V4, "attention.rope_convention.rope", "rope"),
    (DEEPSEEK_V4, "attention.sinks.sink_attention", "sink_attention"),
    (DEEPSEEK_V4, "mhc.site.enter", "mhc"),
    (DEEPSEEK_V4, "mhc.layer.close_site", "mhc_post_residual"),
]
# A Qwen3-Next may lack their layers, so its table does not require them.
NOT_REQUIRED = ("gated_rms_norm", "sigmoid_gate")


@pytest.mark.parametrize(("row", "path", "kernel"), OPS, ids=[f"{row}-{path}" for row, path, _ in OPS])
def test_a_formula_that_is_one_percent_off_is_refused(row, path, kernel, monkeypatch):
    home, _, name = f"kernelgraft.swaps.{path}".rpartition(".")
    op = getattr(importlib.import_module(home), name)

    def off(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda y: 1.01 * y, op(*args, **kwargs))

    monkeypatch.setattr(f"{home}.{name}", off)
    model = row.build()
    with contextlib.nullcontext() if kernel in NOT_REQUIRED else warns_when_patching():
        apply_kernels(model)
    assert any(kernel in entry.kernel and entry.code == "formula" for entry in report(model).left)


@pytest.mark.parametrize("row", LEADS, ids=repr)
def test_zero3_costs_only_the_grouping_of_linear_layers(row):
    stock = F.linear

    def zero3_linear_wrap(x, weight, bias=None):
        return stock(x, weight, bias)

    model = row.build(**row.shallow)
    with mock.patch.object(F, "linear", zero3_linear_wrap):
        apply_kernels(model, strict=True)
        with launches() as launched:
            step(model)
    assert set(launched) >= {*row.forward, *row.backward}
    assert not report(model).left


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("turns_autocast_off", [True, False], ids=["Nemotron's", "PyTorch's"])
def test_a_layer_norm_has_upstreams_dtype_under_a_gpus_autocast(turns_autocast_off, dtype):
    norm = (NEMOTRON.build().model.norm if turns_autocast_off else torch.nn.LayerNorm(64)).to(DEVICE, dtype)
    widens = {swap.widens for swap in LayerNormSwap().variants(norm)}
    assert widens == {not turns_autocast_off}
    if turns_autocast_off and ON_GPU:
        model = NEMOTRON.build().to(dtype)
        x = torch.randn(3, model.config.hidden_size, device=DEVICE, dtype=dtype)
        with torch.autocast(DEVICE, torch.bfloat16):
            expected = model.model.norm(x).dtype
            apply_kernels(model, strict=True)
            assert model.model.norm(x).dtype == expected == torch.bfloat16
