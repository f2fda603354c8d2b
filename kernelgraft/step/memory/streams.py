"""Pinned memory, and copies that overlap the compute. This is all of offloading that needs CUDA."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.runtime.torch_private import empty_host_cache


def has_own_memory(device: torch.device) -> bool:
    """Whether its memory is apart from the host's, and we can ask how much is free."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() != "pluggable"


class CopyStream:
    """Its copies run in their order, so pinned memory can be used again with no wait."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def pinned(self, size: int) -> Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
        """Copy after what the current stream has queued. Returns what makes that stream wait for the copies.

        Hold the device's tensors until then, since the allocator would hand their memory to that stream's
        next op. `record_stream` would do so too, but frees nothing while the host runs ahead.
        """
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return functools.partial(main.wait_event, self.stream.record_event())

    def unpin(self, blocks: list[Tensor]) -> None:
        """Empty the list, and return its memory from PyTorch's cache to the host."""
        blocks.clear()
        # Freeing a block records an event on this stream, and the cache keeps the block until that is done.
        self.stream.synchronize()
        empty_host_cache()
