"""Decide whether a step's layers are replayed as CUDA graphs, and when their memory is given back."""

import contextlib
import enum
import math
import threading
import warnings
from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import nn

from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...graft.guard import Watched
from ...graft.libraries import transformers
from ...graft.libraries.transformers import Implementation
from ...graft.proxy import shadowed
from ...kernels.runtime import device as hardware
from ...kernels.runtime.torch_private import dispatch_mode_count, function_mode_count, saved_tensor_hooks
from ..call import Cache, Call, any_weight
from ..memory.budget import GraphMemory
from ..memory.planned import Planned
from ..memory.sizes import LOGIT_BYTES
from ..packing.unpad import Packing
from ..state import GRAPHS, disable
from . import capture
from .memory_limit import NO_ROOM, MemoryLimit, has_room_beside
from .order import ArrivalOrder
from .replay import Recordings, Replay
from .survey import survey
from .threshold import in_dtype, threshold, with_tiles

MOST_SHAPES = 64
# A shape that is no bucket is captured once all but one of this many last steps have had it.
RECENT_STEPS = 5
# A capture costs about two ordinary passes, so graphs that served fewer than this each were a loss.
PASSES_TO_PAY = 3
# A batch may be filled by so many more tokens, to use the graphs of a larger bucket.
MOST_BORROWED = 128


class Phase(enum.Enum):
    # The first step compiles the kernels, and shows how much memory a step needs.
    WARM_UP = enum.auto()
    ACTIVE = enum.auto()
    # The last graphs were discarded before they had paid, so some steps run without.
    BACK_OFF = enum.auto()
    DISABLED = enum.auto()


class Shape(NamedTuple):
    """Steps of equal shape share their graphs."""

    is_bucket: bool
    tokens: int
    sizes: Hashable
    options: Hashable


class _ThreadState(threading.local):
    replays = True


_thread = _ThreadState()


def without_replay() -> contextlib.AbstractContextManager[None]:
    """Give the layers the batch that a replay would, but run them in Python, where `verify` can watch."""
    return shadowed(_thread, "replays", False)


def has_graphs(decoder: nn.Module) -> bool:
    return hardware.has_graphs(any_weight(decoder).device)


def _check_nobody_watches(call: Call) -> None:
    call.check_is_ordinary()
    if function_mode_count() or dispatch_mode_count() or torch.is_anomaly_enabled():
        raise quiet(Code.TRACED, "a function mode, a dispatch mode or anomaly detection must see each op")
    if saved_tensor_hooks() is not None:
        raise quiet(Code.CHECKPOINTING, "someone offloads the whole decoder's activations")


class Graphs:
    """Those of training, or of one kind of pass without gradients.

    `before_step`, `after_step` and what follows them change its state. The plan's questions do not.
    """

    def __init__(self, trains: bool = True) -> None:
        self.trains, self.phase = trains, Phase.WARM_UP
        # How often each shape has come, without gradients.
        self.counts: Counter[Shape] = Counter()
        # By bucket, the tokens that its batches have wasted in larger ones.
        self.wasted: Counter[int] = Counter()
        # The steps that are left of this back-off, and those of the next.
        self.wait, self.next_wait = 0, 0
        self.layers = Watched(survey)
        self.orders: list[ArrivalOrder] = []
        self.recordings: Recordings | None = None
        self.memory: MemoryLimit | None = None
        self.threshold = 0
        self.too_many_to_fit: float = torch.inf
        self.recent: deque[Shape] = deque(maxlen=RECENT_STEPS - 1)

    def most_tokens(self, call: Call) -> int:
        """With how many tokens at most this call may be replayed. Raises `Unsupported`."""
        _check_nobody_watches(call)
        if self.phase is Phase.BACK_OFF:
            raise quiet(
                Code.BACK_OFF, "its last graphs were discarded before they had paid for their capture"
            )
        if self.phase in (Phase.WARM_UP, Phase.DISABLED):
            return 0
        layers = self.layers.last(call.decoder)
        if (
            self.trains
            and call.setting("output_hidden_states")
            and any(layer.is_reentrant for layer in layers)
        ):
            raise quiet(Code.RECORDED_OUTPUTS, "output_hidden_states is on, under reentrant checkpointing")
        return in_dtype(with_tiles(self.threshold, call.history), call.matmul_dtype)

    def size_for(self, bucket: int) -> int:
        """`bucket`, or a slightly larger one that has graphs, until that has cost as much as a capture.

        A capture takes about as long as the GPU does for the threshold's tokens.
        """
        known = () if self.recordings is None else self.recordings.by_shape
        sizes = [
            shape.tokens for shape in known if shape.is_bucket and 0 <= shape.tokens - bucket <= MOST_BORROWED
        ]
        return min(sizes) if sizes and self.wasted[bucket] < self.threshold else bucket

    def shape_of(self, call: Call, packing: Packing | None, tokens: int, most_tokens: int) -> Shape:
        """Raises `Unsupported` if no step of this shape would be replayed."""
        if not _thread.replays:
            raise quiet(Code.TRACED, "verify is watching its layers")
        if tokens > most_tokens:
            raise quiet(
                Code.LARGE_BATCH, "the batch has more tokens than the threshold, so the GPU is the limit"
            )
        if not all(order.is_known for order in self.orders):
            raise quiet(
                Code.GRADIENT_ORDER, "ZeRO needs the order of its gradients, which no step has shown yet"
            )
        if tokens >= self.too_many_to_fit:
            raise quiet(Code.MEMORY, NO_ROOM)
        names = frozenset(name for name, value in call.given.items() if value is not None)
        settings = repr(list(map(call.setting, (*transformers.RECORDED, "is_causal"))))
        options = call.matmul_dtype, call.inputs.requires_grad, settings, names
        if packing is not None and packing.packs:
            return Shape(packing.is_bucket, tokens, packing.sizes, options)
        if call.implementation in (Implementation.FLASH, Implementation.FLEX):
            name = transformers.attention_of(call.decoder.config)
            raise quiet(Code.IMPLEMENTATION, f"{name} runs on the padded batch, and cannot be captured")
        return Shape(False, tokens, call.shape, options)

    def pays(self, call: Call, shape: Shape) -> bool:
        """True if this shape has graphs, or is worth a capture. Otherwise it raises `Unsupported`."""
        known = {} if self.recordings is None else self.recordings.by_shape
        if shape in known:
            return True
        # An evaluation may be over after a few batches.
        if not self.trains and self.counts[shape] < PASSES_TO_PAY - 1:
            raise quiet(Code.VARYING_SHAPES, "batches of this size have been too few to pay for a capture")
        # Beside ordinary steps, the pool would hold a second copy of the activations.
        if not shape.is_bucket and self.recent.count(shape) < max(1, len(self.recent) - 1):
            raise quiet(Code.VARYING_SHAPES, "its batches differ in shape")
        if len(known) >= MOST_SHAPES:
            raise quiet(Code.VARYING_SHAPES, f"it has graphs for {MOST_SHAPES} shapes of batch already")
        return True

    def memory_facts(self, replayed: Shape | None) -> GraphMemory:
        """For the memory plan of a step, which has this shape if it is replayed."""
        found, standing = self.recordings, 0 if self.memory is None else self.memory.standing
        if found is None:
            return GraphMemory(replayed is not None, standing=standing)
        return GraphMemory(replayed is not None, found.pool.bytes, found.plans.get(replayed), standing)

    def before_step(self, call: Call) -> None:
        """Discard the graphs if the layers have changed."""
        if self.phase is Phase.DISABLED or not has_graphs(call.decoder):
            return
        if self.memory is None:
            trained = call.decoder.parameters() if self.trains else ()
            self.memory = MemoryLimit(trained, capture.memory_of(call.device).allocated)
        if self.phase is Phase.ACTIVE and self.layers.expired():
            self.release()
            self.threshold, self.too_many_to_fit, self.orders = 0, torch.inf, []
        if self.phase is Phase.ACTIVE and not self.threshold:
            # The plan meets the same fallback, and reports it.
            with contextlib.suppress(Unsupported):
                self.orders = [x.order for x in self.layers.last(call.decoder) if x.order is not None]
                self.threshold = threshold(call.decoder)
        for order in self.orders:
            order.watch()

    def begin(self, call: Call, shape: Hashable, planned: Planned | None) -> Replay:
        assert self.memory is not None
        if self.recordings is None:
            pool = capture.Pool(call.device)
            self.recordings = Recordings(self.layers.last(call.decoder), pool, self.memory)
        return Replay(self.recordings, shape, planned)

    def after_step(self, tokens: int, bucket: int, shape: Shape | None, was_waiting: bool) -> None:
        if self.memory is None:
            return
        self.memory.most_tokens = max(self.memory.most_tokens, tokens)
        self.wait -= was_waiting
        if 0 < bucket < tokens:
            self.wasted[bucket] += tokens - bucket
        if self.phase is Phase.WARM_UP or (self.phase is Phase.BACK_OFF and not self.wait):
            self.phase = Phase.ACTIVE
        if shape is not None:
            self.recent.append(shape)
            if not self.trains:
                self.counts[shape] += 1
            if len(self.counts) > 4 * MOST_SHAPES:
                self.counts.clear()
            is_idle = self.recordings is not None and self.recordings.by_shape.keys().isdisjoint(self.recent)
            if is_idle and not shape.is_bucket:
                self.release()

    def make_room_for(self, call: Call, tokens: int, planned: Planned | None = None) -> None:
        """Before a call that these graphs do not serve. What a cache will need cannot be foreseen.

        `planned` is the call's memory plan, if that knows of this pool.
        """
        if self.recordings is None or self.memory is None:
            return
        if planned is not None and call.cache is not Cache.WANTED:
            if planned.plan.has_pool:
                return
            if planned.survey is not None:
                return self.release()
        vocabulary = 0 if call.decoder.training else getattr(call.decoder.config, "vocab_size", 0)
        logits = LOGIT_BYTES * vocabulary * math.prod(call.shape)
        if call.cache is Cache.WANTED or not self.memory.allows_call_beside(
            self.recordings.pool, tokens, logits
        ):
            self.release()

    def make_room(self, size: int) -> None:
        """Before a generation takes so many further bytes."""
        if self.recordings is not None and not has_room_beside(self.recordings.pool, size):
            self.release()

    def abandon(self, decoder: nn.Module, cause: Unsupported, tokens: int) -> None:
        """After a pass that could not go on with graphs."""
        self.release()
        if cause.code is Code.MEMORY:
            self.too_many_to_fit = tokens
        elif cause.code is not Code.VARYING_SHAPES:
            self.phase = Phase.DISABLED
            if self.trains:
                disable(decoder, GRAPHS, cause)
            elif cause.severity is not Severity.QUIET:
                warnings.warn(
                    f"kernelgraft stops replaying without gradients, because {cause}.", stacklevel=1
                )

    def release(self) -> None:
        """Give the pool back. A job that keeps discarding its graphs backs off twice as long each time."""
        recordings, self.recordings = self.recordings, None
        paid = recordings is not None and recordings.passes >= PASSES_TO_PAY * max(
            1, len(recordings.by_shape)
        )
        self.wait, self.next_wait = (0, 0) if paid else (self.next_wait, 2 * self.next_wait + 1)
        if self.wait:
            self.phase = Phase.BACK_OFF
        if recordings is not None:
            del recordings
            capture.give_back()
