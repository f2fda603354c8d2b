"""The host's memory: how much is free, and a pool of pinned blocks."""

import os
import re
import weakref
from pathlib import Path

import torch
from torch import Tensor

from . import streams

# All of one size, so that batches of any length share them. PyTorch pins powers of two.
BLOCK_BYTES = 2**24
# Pinned memory cannot be swapped out, so the rest is left to data loaders and checkpoints.
PINNED_SHARE = 0.75
MEMINFO, CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
# A container's limit, its use and its statistics, in the second and the first version of cgroups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def _number_in(path: Path, label: str = "") -> int | None:
    found = re.search(rf"^{label}\s*(\d+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return None if found is None else int(found[1])


def free_on_host() -> int:
    """This rank's share of what the host and its container have free. Zero if the system does not say."""
    free = 1024 * (_number_in(MEMINFO, "MemAvailable:") or 0)
    for limit, used, statistics in _CGROUP_FILES:
        if (most := _number_in(CGROUP / limit)) is not None:
            reclaimable = _number_in(CGROUP / statistics, "inactive_file") or 0
            free = min(free, most - (_number_in(CGROUP / used) or 0) + reclaimable)
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def in_blocks(size: int) -> int:
    """The pinned bytes that a tensor of `size` bytes takes."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class PinnedPool:
    """It grows to the largest step's need, and goes back to the host with its last user."""

    def __init__(self, device: torch.device) -> None:
        self.stream = streams.CopyStream(device)
        self.unused: list[Tensor] = []
        self.bytes = 0
        weakref.finalize(self, self.stream.unpin, self.unused).atexit = False

    def room(self) -> int:
        """The bytes that a pass may still take. What is pinned counts against the share."""
        return max(0, int(PINNED_SHARE * (free_on_host() + self.bytes)) - self.bytes) + BLOCK_BYTES * len(
            self.unused
        )

    def take(self, size: int) -> list[Tensor]:
        count = in_blocks(size) // BLOCK_BYTES
        while len(self.unused) < count:
            try:
                self.unused.append(self.stream.pinned(BLOCK_BYTES))
            except RuntimeError as error:
                raise MemoryError(
                    f"kernelgraft could pin only {self.bytes / 2**30:.2f} GiB of the host's memory. "
                    "Use a smaller batch, or patch the model with offload=False."
                ) from error
            self.bytes += BLOCK_BYTES
        return [self.unused.pop() for _ in range(count)]
