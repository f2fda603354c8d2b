"""The first step of a new process with empty compiler caches."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from ..case import OURS
from ..cases import CASES

RUNS = [("model llama-1b", OURS), ("model llama-1b", "compile"), ("model qwen3-next", OURS)]


def _first_step(name: str, contender: str) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        with CASES[name].prepared(contender) as step:
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            return time.perf_counter() - start


def first_steps() -> dict[str, dict[str, float]]:
    """Seconds, by case and contender. The time is the host's, so the runs share the GPU."""
    found: dict[str, dict[str, float]] = {}
    with ProcessPoolExecutor(len(RUNS), multiprocessing.get_context("spawn")) as pool:
        for (name, contender), seconds in zip(
            RUNS, pool.map(_first_step, *zip(*RUNS, strict=True)), strict=True
        ):
            found.setdefault(name, {})[contender] = seconds
    return found
