"""A small GPU and its copy stream, on any machine. Copies are as late as a real stream would allow."""

import contextlib
import dataclasses
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelgraft.graft.recognition import parts_of
from kernelgraft.kernels.runtime.torch_private import borrowed, without_dispatch_modes
from kernelgraft.step.graphs import capture
from kernelgraft.step.memory import budget, host, offload, plan, sizes, streams
from kernelgraft.step.memory.footprint import Allocations
from kernelgraft.step.state import TRAINING, state_of
from support import ON_GPU
from support.graphs import ROOMY, decoder_of

TILES = (24, 16, 8)
# All bits set: a NaN in every dtype.
POISON = 255


class ImitatedStream:
    """A copy runs only when someone waits for it or for a later one. Until then its target holds NaN.

    Like a stream, it holds no tensor. What has been freed by then is a fault.
    """

    def __init__(self, device, faults):
        self.queue, self.faults = [], faults

    def pinned(self, size):
        with without_dispatch_modes():
            return torch.full((size,), POISON, dtype=torch.uint8)

    def start(self, targets, sources):
        with without_dispatch_modes():
            copies = [
                [(StorageWeakRef(x.untyped_storage()), borrowed(x)) for x in pair]
                for pair in zip(targets, sources, strict=True)
            ]
            busy = {x.data_ptr() for earlier in self.queue for pair in earlier for _, x in pair}
            for target in targets:
                if target.data_ptr() not in busy:
                    target.data.fill_(POISON)
        self.queue.append(copies)
        return lambda: self._run_until(copies)

    def _run_until(self, copies):
        while any(each is copies for each in self.queue):
            for (of_target, target), (of_source, source) in self.queue.pop(0):
                if of_target.expired() or of_source.expired():
                    self.faults.append("a copy's memory was freed before the copy was done")
                else:
                    with without_dispatch_modes():
                        target.copy_(source)

    def unpin(self, blocks):
        if self.queue:
            self.faults.append("nobody waited for a copy")
        blocks.clear()


class SlowStream(streams.CopyStream):
    def start(self, targets, sources):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(10**7)
        return super().start(targets, sources)


@dataclasses.dataclass
class Card:
    """What the plan is told of the device and of the host, and the plans that it has run."""

    memory: capture.Memory = ROOMY
    host: int = 2**36
    planned: list = dataclasses.field(default_factory=list)
    faults: list = dataclasses.field(default_factory=list)

    @property
    def plan(self):
        return self.planned[-1].plan

    def leave(self, free):
        self.memory = capture.Memory(0, 0, int(free / budget.USABLE_SHARE) + 1)

    def leave_room_for(self, policies, tile=0):
        """Just enough for the last step's batch under this plan."""
        self.leave(plan.MARGIN * plan.estimate(self.planned[-1].step, policies, tile)[0])


@pytest.fixture
def card(monkeypatch):
    """Request it after `with_graphs`."""
    with small_card(monkeypatch) as found:
        yield found


@contextlib.contextmanager
def small_card(monkeypatch):
    """Tiles, blocks and long rows are as small as the tests' models."""
    found = Card()
    monkeypatch.setattr(streams, "has_own_memory", lambda _: True)
    monkeypatch.setattr(
        streams, "CopyStream", SlowStream if ON_GPU else lambda device: ImitatedStream(device, found.faults)
    )
    monkeypatch.setattr(capture, "memory_of", lambda _: found.memory)
    monkeypatch.setattr(capture.Pool, "memory", lambda _: found.memory)
    monkeypatch.setattr(host, "free_on_host", lambda: found.host)
    monkeypatch.setattr(host, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr(offload, "LEAST_BYTES", 64)
    # So that a test can leave room for exactly one plan.
    monkeypatch.setattr(plan, "HEADROOM", 1)
    monkeypatch.setattr(plan, "FRAGMENT_SHARE", 0)
    monkeypatch.setattr(plan, "TILES", TILES)
    monkeypatch.setattr(plan, "LEANEST_TILE", TILES[1])
    monkeypatch.setattr(sizes, "LONG_ROW", 48)
    after_step = budget.Budget.after_step

    def record(self, call, planned, memory):
        found.planned.append(planned._replace(survey=None))
        after_step(self, call, planned, memory)

    monkeypatch.setattr(budget.Budget, "after_step", record)
    yield found
    assert not found.faults


def budget_of(model):
    return next(part.budget for part in parts_of(decoder_of(model)) if hasattr(part, "budget"))


def history_of(model):
    return state_of(decoder_of(model)).history(TRAINING)


class Peak(Allocations):
    """The most memory that the block's tensors held at once."""

    peak = 0

    def __enter__(self):
        # What only the collector frees would stay on a GPU for many steps.
        gc.disable()
        return super().__enter__()

    def __exit__(self, *exception):
        gc.enable()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result
