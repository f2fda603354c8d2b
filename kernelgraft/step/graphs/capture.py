"""CUDA graphs that share one pool of memory. Only a device that `has_graphs` gets here."""

import contextlib
import functools
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...kernels.runtime.launch import launch_counts, uncounted
from ...kernels.runtime.torch_private import leave_pool, without_any_autocast

SEGMENT_BYTES = 2**28
_SYNC = "called a synchronizing CUDA operation"
# All pools of a device capture on the same streams.
_capturing = threading.RLock()


class Memory(NamedTuple):
    allocated: int
    peak: int
    # What this process holds, and what it could still get.
    capacity: int


def memory_of(device: torch.device) -> Memory:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return Memory(allocated["current"], allocated["peak"], int(min(reserved + free, allowed)))


def give_back() -> None:
    """Return the memory of pools whose graphs are gone."""
    torch.cuda.empty_cache()


def reserve(sizes: Sequence[int], device: torch.device) -> None:
    """Leave the allocator with free blocks of just these sizes, which tensors of those sizes then get."""
    give_back()
    blocks = [unfilled((size,), torch.uint8, device) for size in sizes]
    blocks.clear()


def unfilled(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` with no launch. In deterministic mode that fills the tensor, and so would each replay."""
    storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)


class Graph:
    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.launches: Counter[str] = Counter()

    def replay(self) -> None:
        self.graph.replay()
        launch_counts.update(self.launches)


@functools.cache
def _side_of(device: torch.device, aside: bool) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """The stream that captures, and memory for cuBLAS' workspaces on it.

    Every graph writes to those, so they may neither lie in one model's pool nor ever go back to the driver.
    Graphs that are replayed `aside` may overlap the others, and so have their own.
    """
    with torch.cuda.device(device):
        return torch.cuda.Stream(), torch.cuda.MemPool()


@functools.cache
def _replay_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Pool:
    def __init__(self, device: torch.device, aside: bool = False) -> None:
        self.device, self.generator = device, torch.cuda.default_generators[device.index]
        self._side = _side_of(device, aside)
        self.bytes = 0
        # Where memory is short, the size that a plan has left for it.
        self.planned_bytes = 0
        # A capture cannot take memory that earlier steps left in the allocator's cache.
        give_back()
        self.handle = torch.cuda.graph_pool_handle()
        self._keeper: Graph | None = None
        self._lock, self._stream = threading.RLock(), torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Use the pool's memory after every earlier use, by whichever thread and on whichever stream."""
        with self._lock:
            stream = torch.cuda.current_stream(self.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            yield

    def replay_aside(self, graph: Graph) -> Callable[[], None]:
        """Replay after what the current stream has queued. Returns what makes that stream wait for it."""
        main, stream = torch.cuda.current_stream(self.device), _replay_stream(self.device)
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            graph.replay()
        return functools.partial(main.wait_event, stream.record_event())

    def memory(self) -> Memory:
        return memory_of(self.device)

    @contextlib.contextmanager
    def _aside(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """Beginning a capture resets the random offset that all graphs read, so no replay may overlap it."""
        with torch.cuda.device(self.device):
            main = torch.cuda.current_stream()
            stream.wait_stream(main)
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                main.wait_stream(stream)

    def _capture_nothing(self, graph: torch.cuda.CUDAGraph, handle: object = None) -> None:
        graph.capture_begin(handle, capture_error_mode="relaxed")  # type: ignore[arg-type]
        torch.zeros(1, device=self.device)
        graph.capture_end()

    @contextlib.contextmanager
    def capturing(self, scratch: int) -> Iterator[Graph]:
        """The block's launches go into the graph. They need about `scratch` bytes beyond what is in use."""
        graph, (stream, workspaces) = Graph(), self._side
        if torch.cuda.memory_reserved(self.device) + 2 * scratch + SEGMENT_BYTES > self.memory().capacity:
            # During a capture, the allocator cannot empty its cache to make room.
            give_back()
        before = torch.cuda.memory_reserved(self.device)
        with _capturing, self._aside(stream):
            with torch.cuda.use_mem_pool(workspaces), without_any_autocast(), torch.no_grad():
                x = torch.empty(16, 16, dtype=torch.float16, device=self.device)
                F.linear(x @ x, x, x[0])
            if self._keeper is None:
                # PyTorch closes a pool when its last graph goes.
                self._keeper = Graph()
                self._capture_nothing(self._keeper.graph, self.handle)
            graph.graph.capture_begin(self.handle, capture_error_mode="relaxed")
            try:
                with uncounted() as graph.launches:
                    self._grow_to_spare(scratch)
                    yield graph
            except BaseException:
                # A broken capture fails again at its end, which would hide the cause.
                with contextlib.suppress(RuntimeError):
                    self._end(graph)
                raise
            self._end(graph)
        self.bytes += torch.cuda.memory_reserved(self.device) - before

    def _grow_to_spare(self, scratch: int) -> None:
        """The allocator would give each tensor a segment of its own size, which no larger batch could use."""
        if self.planned_bytes:
            # One segment wastes least.
            if not self.bytes:
                unfilled((self.planned_bytes,), torch.uint8, self.device)
            return
        size = min(SEGMENT_BYTES, 1 << scratch.bit_length())
        segments = [unfilled((size,), torch.uint8, self.device) for _ in range(0, scratch, size)]
        segments.clear()

    def _end(self, graph: Graph) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.graph.capture_end()
        except RuntimeError:
            leave_pool(self.device, self.handle)
            # The generator refuses to draw until some capture has ended well.
            self._capture_nothing(torch.cuda.CUDAGraph())
            raise

    @contextlib.contextmanager
    def watching_for_syncs(self) -> Iterator[list[str]]:
        """Yields a list that holds, after the block, the place of each host sync."""
        syncs: list[str] = []
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _SYNC)
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield syncs
            finally:
                torch.cuda.set_sync_debug_mode(before)
        for warning in caught:
            if str(warning.message).startswith(_SYNC):
                syncs.append(f"{warning.filename}:{warning.lineno}")
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
