"""Starts the contenders' processes."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kernelgraft.commands.bench.timing.worker import Worker

from .contenders import PLAIN, Contender

ENVIRONMENT = {
    # Asking whether there is a GPU then starts no CUDA, which a forked process could not use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
}
# Imported once, by the server from which the workers are forked. Trainer and PEFT may import bitsandbytes,
# which starts CUDA.
PRELOADED = ["torch", "triton", "transformers.models.llama.modeling_llama"]


def _start_cuda(tell: Callable[..., None]) -> None:
    if torch.cuda.is_available():
        torch.cuda.init()


@contextlib.contextmanager
def workers(scratch: Path, timeout: float) -> Iterator[Callable[[Contender], Worker]]:
    """Gives a function that starts a worker. None outlives the block."""
    os.environ.update(ENVIRONMENT)
    multiprocessing.set_forkserver_preload(PRELOADED)
    started: list[Worker] = []
    start_method = "forkserver"

    def start(contender: Contender) -> Worker:
        worker = Worker(
            contender.load, "spawn" if contender.imports_afresh else start_method, scratch, timeout
        )
        started.append(worker)
        return worker

    try:
        if error := start(PLAIN).run(_start_cuda).get("error"):
            print(f"a forked process cannot use the GPU, so each will import for itself: {error}", flush=True)
            start_method = "spawn"
        yield start
    finally:
        for worker in started:
            worker.stop()
