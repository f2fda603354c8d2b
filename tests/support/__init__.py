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
PACKED_ATTENTION = ("attention_lists", "attention_by_query", "attention_by_key")


@contextlib.contextmanager
def launches():
    """Yields a counter that holds, after the block, the launches of each kernel in it."""
    before, counted = launch_counts.copy(), Counter()
    yield counted
    counted.update({name.removesuffix("_kernel"): n for name, n in (launch_counts - before).items()})


def besides_attention(launched):
    """Packed attention runs only where the device has fast kernels for it, so no row of a model counts it."""
    return Counter({name: n for name, n in launched.items() if name not in PACKED_ATTENTION})


def short_name(value):
    return str(value).removeprefix("torch.")
