"""Decide whether a step's layers are replayed as CUDA graphs, and when their memory is given back."""

import contextlib
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from ...graft.fallbacks import Code, quiet
from ...graft.guard import Watched
from ...graft.libraries import transformers
from ...graft.records import record_of
from ...kernels.runtime import device as hardware
from ...kernels.runtime.torch_private import (
    dispatch_mode_count,
    function_mode_count,
    in_backward_pass,
    saved_tensor_hooks,
)
from ..call import Cache, Call, any_weight, check_not_stopped, stop
from ..packing.layers import FlatBatch
from . import capture
from . import survey as replayable
from .layer import take_apart
from .memory_limit import Room
from .replay import Abandoned, Failed, NoRoom, Recordings, Replay
from .threshold import in_dtype, threshold

KERNEL = "layers replayed"

MOST_SHAPES = 64
# A shape that is no bucket is captured once all but one of this many last steps have had it.
RECENT_STEPS = 5
# A capture costs about two ordinary passes, so graphs that served fewer than this each were a loss.
PASSES_TO_PAY = 3


class _ThreadState(threading.local):
    replays = True


_thread = _ThreadState()


@contextlib.contextmanager
def without_replay() -> Iterator[None]:
    """For `verify`: the layers get the batch that a replay would, but run in Python, where it can watch."""
    before, _thread.replays = _thread.replays, False
    try:
        yield
    finally:
        _thread.replays = before


def _check_nobody_watches(call: Call) -> None:
    call.check_is_ordinary()
    for name in transformers.RECORDED:
        if name != transformers.ROUTER_LOGITS and call.setting(name):
            raise quiet(Code.RECORDED_OUTPUTS, f"{name} is on")
    if function_mode_count() or dispatch_mode_count() or torch.is_anomaly_enabled():
        raise quiet(Code.TRACED, "a function mode, a dispatch mode or anomaly detection must see each op")
    if saved_tensor_hooks() is not None or in_backward_pass():
        raise quiet(Code.CHECKPOINTING, "someone offloads or recomputes the whole decoder's activations")


class Graphs:
    def __init__(self) -> None:
        self.layers = Watched(replayable.survey)
        self.recordings: Recordings | None = None
        self.room: Room | None = None
        self.threshold = 0
        self.too_many_to_fit: float = torch.inf
        self.recent: deque[Hashable] = deque(maxlen=RECENT_STEPS)
        # Steps to run in the ordinary way. The first compiles the kernels, and shows a step's memory.
        self.rest, self.next_rest = 1, 0

    def replays_up_to(self, call: Call) -> int:
        """The most tokens with which this training step may be replayed. Raises `Unsupported`."""
        check_not_stopped(call.decoder, KERNEL)
        _check_nobody_watches(call)
        if self.room is None:
            self.room = Room(call.decoder, capture.memory_of(call.weight.device).allocated)
        if not self.rest and self.layers.expired():
            self.release()
            self.threshold, self.too_many_to_fit = 0, torch.inf
        if self.rest:
            self.rest -= 1
            return 0
        self.layers.last(call.decoder)
        self.threshold = self.threshold or threshold(call.decoder)
        return in_dtype(self.threshold, call.matmul_dtype)

    def begin(self, call: Call, flat: FlatBatch | None, up_to: int) -> Replay:
        """Raises `Unsupported`."""
        if not _thread.replays:
            raise quiet(Code.TRACED, "verify is watching its layers")
        rows, width = call.shape
        tokens = rows * width if flat is None else flat.size
        if tokens > up_to:
            raise quiet(
                Code.LARGE_BATCH, "the batch has more tokens than the threshold, so the GPU is the limit"
            )
        if tokens >= self.too_many_to_fit:
            raise quiet(Code.MEMORY, "the GPU has no memory to spare for graphs of this many tokens")
        if flat is not None and flat.documents is not None:
            inputs, lasting = take_apart(flat.documents)[0].signature, flat.documents.bounds is not None
        else:
            inputs, lasting = call.shape, False
        records = bool(call.setting(transformers.ROUTER_LOGITS))
        shape = tokens, inputs, call.matmul_dtype, call.inputs.requires_grad, records, _names_given(call)
        self.recent.append(shape)
        known = {} if self.recordings is None else self.recordings.by_shape
        if shape not in known:
            if not lasting and self.recent.count(shape) < max(2, len(self.recent) - 1):
                # Beside ordinary steps, the pool would hold a second copy of the activations.
                if self.recordings is not None and known.keys().isdisjoint(self.recent):
                    self.release()
                raise quiet(Code.VARYING_SHAPES, "its batches differ in shape; pad them to one length")
            if len(known) >= MOST_SHAPES:
                raise quiet(Code.VARYING_SHAPES, f"it has graphs for {MOST_SHAPES} shapes of batch already")
        assert self.room is not None
        if self.recordings is None:
            self.recordings = Recordings(
                self.layers.last(call.decoder), capture.Pool(call.weight.device), self.room
            )
        return Replay(self.recordings, shape)

    def note_step(self, tokens: int) -> None:
        if self.room is not None:
            self.room.most_tokens = max(self.room.most_tokens, tokens)

    def make_room_for(self, call: Call, tokens: int) -> None:
        """Before a call that is not replayed. What evaluation and generation need cannot be foreseen."""
        shared = self.recordings
        if shared is None:
            return
        foreseeable = call.decoder.training and call.cache is not Cache.WANTED
        if not foreseeable or not shared.room.allows_call_beside(shared.pool, tokens):
            del shared
            self.release()

    def abandon(self, decoder: nn.Module, cause: Abandoned, tokens: int) -> None:
        if isinstance(cause, Failed):
            stop(decoder, KERNEL, "replaying layers as CUDA graphs", cause.fallback)
        elif isinstance(cause, NoRoom):
            self.too_many_to_fit = tokens
        self.release()

    def release(self) -> None:
        """A job that keeps discarding its graphs rests twice as long each time."""
        shared, self.recordings = self.recordings, None
        paid = shared is not None and shared.passes >= PASSES_TO_PAY * max(1, len(shared.by_shape))
        self.rest, self.next_rest = (0, 0) if paid else (self.next_rest, 2 * self.next_rest + 1)
        if shared is not None:
            del shared
            capture.give_back()


def _names_given(call: Call) -> frozenset[str]:
    return frozenset(name for name, value in call.given.items() if value is not None)


def has_graphs(decoder: nn.Module) -> bool:
    return hardware.has_graphs(any_weight(decoder).device)


def describe(decoder: Any) -> str:
    tally = record_of(decoder).tally
    text = f"in steps of up to {threshold(decoder):,} tokens"
    return f"{text}; {tally['replayed']:,} so far" if tally["replayed"] else text
