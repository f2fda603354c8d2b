"""Tables and helpers that the tests share."""

import contextlib
from collections import Counter

import torch

from kernelgraft.kernels.runtime.launch import launch_counts

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@contextlib.contextmanager
def launches():
    """Yields a counter that holds, after the block, the launches of each kernel in it."""
    before, counted = launch_counts.copy(), Counter()
    yield counted
    counted.update({name.removesuffix("_kernel"): n for name, n in (launch_counts - before).items()})


def short_name(value):
    return str(value).removeprefix("torch.")
