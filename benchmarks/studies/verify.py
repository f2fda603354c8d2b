"""`verify` on models of real widths, with the chat jobs' batches: what it sees, and what it costs."""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import kernelgraft
from kernelgraft.commands.bench.timing.batches import Batch, right_padded, rows_of

from ..jobs import CHAT, LORA
from ..models import (
    DEEPSEEK_V4,
    GLM5_NEXT,
    LLAMA_1B,
    LLAMA_8B,
    NEMOTRON,
    NEMOTRON_H,
    QWEN3_NEXT,
    random_model,
    with_lora,
)
from ..rehearsal import release, settle_cache_keys

FAULT, STEPS = 1.02, 12
# Unpatched, these models need far more memory for each token.
SHORT = Batch(4, 256, sigma=0.8, median=100, shortest=16, prompt=0.4)


class Subject(NamedTuple):
    model_type: str
    config: dict[str, Any]
    batch: Batch = CHAT
    lora: bool = False
    plants: bool = True


SUBJECTS = {
    "llama-8b, LoRA": Subject("llama", LLAMA_8B, lora=True, plants=False),
    "llama-1b": Subject("llama", LLAMA_1B),
    "nemotron, 4 layers, LoRA": Subject("nemotron", NEMOTRON | {"num_hidden_layers": 4}, lora=True),
    "qwen3-next": Subject("qwen3_next", QWEN3_NEXT | {"num_experts": 32}),
    "nemotron-h": Subject("nemotron_h", NEMOTRON_H, SHORT),
    "deepseek-v4": Subject(
        "deepseek_v4", DEEPSEEK_V4 | {"num_hidden_layers": 2, "mlp_layer_types": ["moe"] * 2}, SHORT
    ),
    "glm5-next": Subject("glm5_next", GLM5_NEXT, SHORT),
}
# The runs of a round share the GPU, and must fit it together.
ROUNDS = [slice(0, 1), slice(1, 4), slice(4, 6), slice(6, 7)]


def _peak_mib() -> float:
    peak = torch.cuda.max_memory_reserved() / 2**20
    release()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _measure(name: str) -> dict[str, Any]:
    from tests.support.faults import caught, every_gradient_scaled

    # The unpatched model must run Transformers' own code, and not the FLA that the benchmark installs.
    sys.modules["fla"] = None  # type: ignore[assignment]
    settle_cache_keys()
    subject = SUBJECTS[name]
    model = random_model(subject.model_type, subject.config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rows = rows_of(subject.batch, STEPS, model.config.get_text_config().vocab_size)
    data = [{key: x.cuda() for key, x in right_padded(own).items()} | {"use_cache": False} for own in rows]
    model = with_lora(model, **LORA) if subject.lora else model
    kernelgraft.apply_kernels(model, strict=True)

    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        verdict = kernelgraft.verify(model, data[0])
        limits = [scale.tolerance for part in verdict.parts for scale in part.scales]
        found = {
            "ok": verdict.ok,
            "text": str(verdict),
            "seconds": time.perf_counter() - start,
            "reserved_mib": _peak_mib(),
            "usual": statistics.median(limits),
            "worst": max(limits),
            "whole": statistics.median(difference.tolerance for difference in verdict.differences),
        }
        if subject.plants:
            with every_gradient_scaled(FAULT):
                faults = caught(kernelgraft.verify(model, data[0]))
            found |= {"planted": len(faults), "missed": [name for name in faults if not faults[name]]}
    _peak_mib()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-5, fused=True)
    for batch in data:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{name}: {verdict}", flush=True)
    return found | {"training_mib": _peak_mib()}


def verify_at_size() -> dict[str, dict[str, Any]]:
    found = {}
    for names in map(list(SUBJECTS).__getitem__, ROUNDS):
        with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
            found |= dict(zip(names, pool.map(_measure, names), strict=True))
    return found
