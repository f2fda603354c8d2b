"""Fills the compilers' caches from several processes, so that the timed run compiles almost nothing."""

import gc
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from triton import JITFunction


def release() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def settle_cache_keys() -> None:
    """A kernel's key depends on which helpers Triton has hashed before, so every process hashes all alike."""
    importlib.import_module("kernelgraft")
    for name in sorted(name for name in sys.modules if name.startswith("kernelgraft.")):
        for value in vars(sys.modules[name]).values():
            if isinstance(value, JITFunction):
                _ = value.cache_key


def share_the_gpu() -> None:
    """Timings on a shared GPU mislead, so no peer may keep what its autotuner finds."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    from torch._inductor import config

    config.autotune_local_cache = False
    config.compile_threads = 1


def _start_worker() -> None:
    settle_cache_keys()
    share_the_gpu()


def _attempt(function: Callable[..., object], job: tuple[Any, ...]) -> None:
    try:
        function(*job)
    except Exception as error:
        print(f"not rehearsed: {job}: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
    release()


def rehearse(function: Callable[..., object], jobs: Sequence[tuple[Any, ...]], processes: int) -> None:
    """Call `function(*job)` for each job. A failure is printed, and the timed run meets it again."""
    settle_cache_keys()
    if processes < 2 or not jobs:
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(processes, len(jobs)), context, _start_worker) as pool:
        list(pool.map(_attempt, [function] * len(jobs), jobs))
