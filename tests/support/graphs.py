"""CUDA graphs on any machine. Without a GPU they are imitated, so all that decides a replay still runs."""

import contextlib
import threading
import types

import pytest
import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves

import kernelgraft
from kernelgraft.graft.classes import swaps_of
from kernelgraft.kernels.ops.attention import paged
from kernelgraft.kernels.runtime import device
from kernelgraft.kernels.runtime.torch_private import without_any_autocast
from kernelgraft.step.decoder import DecoderSwap
from kernelgraft.step.graphs import capture
from kernelgraft.step.graphs import state as graphs
from kernelgraft.step.modules import path_to_layers
from kernelgraft.step.state import state_of as step_state
from support import ON_GPU

ROOMY = capture.Memory(allocated=0, peak=0, capacity=2**40)


class RecordedOps(TorchDispatchMode):
    """Like a graph, it repeats the same ops on the same memory, and runs no Python of the model's."""

    def __init__(self, undoes=False):
        super().__init__()
        self.ops, self.undoes, self.overwritten = [], undoes, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and self.undoes and isinstance(args[0], torch.Tensor):
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__ or func.__name__.startswith("set_."):
            # Unlike a capture, this runs the ops, and indices that nobody wrote yet would be out of range.
            if not result.is_floating_point():
                result.zero_()
        elif not func.is_view:
            self.ops.append(
                (func, *torch.utils._pytree.tree_map_only(torch.Tensor, _alias, (args, kwargs or {}, result)))
            )
        return result

    def made(self):
        return [
            x for func, _, _, result in self.ops if not func._schema.is_mutable for x in tree_leaves(result)
        ]

    @torch.no_grad()
    def replay(self):
        with without_any_autocast():
            for func, args, kwargs, result in self.ops:
                for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


def _alias(x):
    return x.data


class ImitatedPool:
    memory_now = ROOMY

    def __init__(self, device, aside=False):
        self.generator, self.bytes, self.held = torch.default_generator, 0, []
        self.lock, self.aside = threading.RLock(), aside

    def exclusive(self):
        return self.lock

    def memory(self):
        return self.memory_now

    def replay_aside(self, graph):
        graph.replay()
        return lambda: None

    @contextlib.contextmanager
    def capturing(self, scratch):
        with torch.random.fork_rng([]), _Holding(self.held), RecordedOps(undoes=self.aside) as graph:
            yield graph
        # A capture runs nothing.
        while graph.overwritten:
            torch.Tensor.copy_(*graph.overwritten.pop())
        for x in graph.made():
            if isinstance(x, torch.Tensor) and x.is_floating_point() and x.is_contiguous():
                x.fill_(torch.nan)

    @contextlib.contextmanager
    def watching_for_syncs(self):
        with RecordedOps() as graph:
            waits = []
            yield waits
        waits += [func for func, args, *_ in graph.ops if _syncs(func.__name__, args)]


def _syncs(name, args):
    """On a GPU, the host must learn a value, or how many elements a mask selects."""
    by_mask = name == "index.Tensor" and any(getattr(x, "dtype", None) == torch.bool for x in args[1])
    return by_mask or name.startswith(("_local_scalar", "nonzero."))


class _Holding(TorchDispatchMode):
    """A pool's memory outlives its tensors."""

    def __init__(self, held):
        super().__init__()
        self.held = held

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.held += [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


def _as_one_op(reference):
    """Paged attention finds its cache when it is replayed, and its reference reads values on the host."""

    def run(*args):
        with _disable_current_modes():
            result = reference(*args)
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, RecordedOps):
                mode.ops.append((run, args, {}, result))
        return result

    run._schema = types.SimpleNamespace(is_mutable=False)
    return run


@pytest.fixture
def with_graphs(monkeypatch):
    with graphs_here(monkeypatch) as dtype:
        yield dtype


@contextlib.contextmanager
def graphs_here(monkeypatch):
    """Yields the autocast dtype in which flattened batches can be replayed here."""
    # So a twin that never replays fills its batches alike.
    monkeypatch.setattr(graphs, "MOST_BORROWED", 0)
    if ON_GPU:
        yield torch.bfloat16
        return
    monkeypatch.setattr(device, "has_graphs", lambda _: True)
    monkeypatch.setattr(device, "matmul_speed", lambda _: 1.0)
    monkeypatch.setattr(capture, "Pool", ImitatedPool)
    monkeypatch.setattr(paged, "reference", _as_one_op(paged.reference))
    monkeypatch.setattr(capture, "memory_of", lambda _: ROOMY)
    monkeypatch.setattr(device, "lacks_fast_dots", lambda _, dtype: dtype == torch.float64)
    # The interpreter's launches are no ops that could be recorded.
    with device.reference_only():
        yield None


def is_decoder(module):
    return any(isinstance(swap, DecoderSwap) for swap in swaps_of(module))


def decoder_of(model):
    return next(filter(is_decoder, model.modules()), None) or next(filter(path_to_layers, model.modules()))


def replayed(model):
    return step_state(decoder_of(model)).total("replayed")


def dropped(model):
    return step_state(decoder_of(model)).total("dropped")


def decoded(model):
    """The decoding steps so far, and the replayed ones among them."""
    state = step_state(decoder_of(model))
    return state.decoded, state.decoded_by_graphs


def report_on(model, switch):
    return "\n".join(str(entry) for entry in kernelgraft.report(model).step if entry.switch == switch)


def codes_of(model, switch):
    """Why the switch does not act now, and why it did not in earlier steps."""
    report = kernelgraft.report(model)
    entries = [entry for entry in (*report.step, *report.swapped, *report.left) if entry.switch == switch]
    return {code for entry in entries for code in (entry.code, *entry.fallback_codes) if code}


def state_of(model):
    """The `Graphs` of the model's decoder."""
    parts = vars(decoder_of(model))["_kernelgraft_recognition"].found.parts
    found = next(part.graphs.training for _, part in parts if hasattr(part, "graphs"))
    assert isinstance(found, graphs.Graphs)
    return found
