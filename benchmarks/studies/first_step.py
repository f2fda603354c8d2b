"""The first step of a new process with empty compiler caches."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from ..case import OURS
from .one_pass import one_pass

# The runs of a round share the GPU, and must fit it together.
ROUNDS = [
    [("llama-1b", OURS), ("llama-1b", "compile"), ("qwen3-next", OURS)],
    [("nemotron-h", OURS), ("glm5-next", OURS), ("deepseek-v4", OURS)],
]


def _first_step(name: str, contender: str) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        with one_pass(name, contender) as step:
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            return time.perf_counter() - start


def first_steps() -> dict[str, dict[str, float]]:
    """Seconds, by model and contender. The time is the host's, so the runs share the GPU."""
    found: dict[str, dict[str, float]] = {}
    for runs in ROUNDS:
        with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn")) as pool:
            times = pool.map(_first_step, *zip(*runs, strict=True))
            for (name, contender), seconds in zip(runs, times, strict=True):
                found.setdefault(name, {})[contender] = seconds
    return found
