"""Loss curves, patched and unpatched. Their control is the unpatched model from weights that were nudged."""

import copy
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import kernelgraft
from kernelgraft.kernels.runtime.launch import launch_counts

from ..case import OURS
from ..models import with_lora
from ..rehearsal import settle_cache_keys
from ..text import DEVICE, batches, python_source, train

SEEDS, STEPS, ROWS, LENGTH = range(6), 150, 4, 256
# The steps at a curve's end whose mean is compared.
LAST = 50
# The most by which rounding to bf16 moves a weight that is just below a power of two.
NUDGE = 2.0**-9

DENSE = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": DENSE,
    "nemotron": DENSE,
    "nemotron_h": DENSE | EXPERTS | {
        "hybrid_override_pattern": "M*ME", "mamba_num_heads": 16, "n_groups": 2, "chunk_size": 64,
        "n_routed_experts": 8, "moe_shared_expert_intermediate_size": 512,
    },
    "qwen3_next": DENSE | EXPERTS | {
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 8,
    },
    "deepseek_v4": EXPERTS | {
        "vocab_size": 256, "hidden_size": 512, "num_hidden_layers": 4, "mlp_layer_types": ["moe"] * 4,
        "n_routed_experts": 8, "num_attention_heads": 4, "head_dim": 128, "q_lora_rank": 256, "o_groups": 2,
        "o_lora_rank": 256, "index_n_heads": 4, "index_head_dim": 64,
    },
}  # fmt: skip
# The model's type, and whether only adapters are trained.
RUNS = {name: (name, False) for name in CONFIGS} | {"llama, LoRA": ("llama", True)}


def _start_worker() -> None:
    # The unpatched model must run Transformers' own code, and not the FLA that the benchmark installs.
    sys.modules["fla"] = None  # type: ignore[assignment]
    settle_cache_keys()


def _curves(name: str, seed: int) -> dict[str, list[float]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    (model_type, lora), data = RUNS[name], batches(python_source("*.py"), STEPS, ROWS, LENGTH, seed)
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        start = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **CONFIGS[model_type]))
    start = with_lora(start, r=16, target_modules="all-linear") if lora else start
    models = {side: copy.deepcopy(start) for side in (OURS, "unpatched", "nudged")}
    kernelgraft.apply_kernels(models[OURS], strict=True)
    for parameter in models["nudged"].parameters():
        parameter.data *= torch.empty_like(parameter).uniform_(1 - NUDGE, 1 + NUDGE)
    before = launch_counts.total()
    curves = {side: train(model, data, 1e-3) for side, model in models.items()}
    if launch_counts.total() == before:
        raise RuntimeError(f"no kernel ran in {name}")
    return curves


def loss_curves() -> dict[str, list[dict[str, list[float]]]]:
    """By model, for each seed and side. Nothing here is timed, so the runs share the GPU."""
    # The slowest go first.
    runs = sorted(itertools.product(SEEDS, RUNS), key=lambda run: CONFIGS[RUNS[run[1]][0]] is DENSE)
    workers = min(os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        curves = {(name, seed): pool.submit(_curves, name, seed) for seed, name in runs}
    return {name: [curves[name, seed].result() for seed in SEEDS] for name in RUNS}
