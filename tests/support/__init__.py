"""Tables and helpers that the tests share."""

import contextlib
from collections import Counter

import torch

from kernelgraft.kernels.runtime.device import ascend, nvidia
from kernelgraft.kernels.runtime.launch import launch_counts

# An NPU counts as a GPU, except for the tests marked `gpu`, which call CUDA's API.
ON_GPU = torch.accelerator.is_available()
DEVICE = torch.accelerator.current_accelerator().type if ON_GPU else "cpu"
ASCEND_910B = ascend(vector_cores=48, cube_cores=24)
# With so few cores, small inputs already have more tiles than programs.
SMALL_NPU = ascend(vector_cores=4, cube_cores=2)
T4 = nvidia(75, cores=40, shared_bytes=64 * 1024)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@contextlib.contextmanager
def launches():
    """Yields a counter that holds, after the block, the launches of each kernel in it."""
    before, counted = launch_counts.copy(), Counter()
    yield counted
    counted.update({name.removesuffix("_kernel"): n for name, n in (launch_counts - before).items()})


def short_name(value):
    return str(value).removeprefix("torch.")
