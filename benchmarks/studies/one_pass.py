"""One forward and backward pass of a job's model on full rows, with no optimizer."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

import kernelgraft

from ..case import OURS, Step
from ..jobs import JOBS
from ..models import apply_compile, apply_liger, random_model

DENSE_JOBS = (
    JOBS[f"job {name}"] for name in ("dense-1b", "dense-next", "nemotron-h", "glm5-next", "deepseek-v4")
)
BY_MODEL = {job.model.name: job for job in DENSE_JOBS}


@contextlib.contextmanager
def one_pass(model_name: str, contender: str, shape: Sequence[int] | None = None) -> Iterator[Step]:
    """Yields the pass as a function. `shape` replaces the job's rows and length."""
    job = BY_MODEL[model_name]
    model = random_model(job.model.model_type, job.model.config)
    shape = shape or (job.batch.rows, job.batch.longest)
    tokens = torch.randint(model.config.get_text_config().vocab_size, tuple(shape), device=model.device)
    if contender == OURS:
        # A graph's pool would hide from the allocated memory.
        kernelgraft.apply_kernels(model, strict=True, cuda_graphs=False)
    elif contender == "Liger":
        apply_liger(model)
    elif contender == "compile":
        apply_compile(model)

    def step() -> None:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad(set_to_none=True)

    yield step
