"""The graphs of a decoder in one state, by the shape of the batch, and one forward pass through them."""

import contextlib
import dataclasses
from collections import UserDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported, quiet, warning
from ...graft.libraries import transformers
from ...kernels.runtime.torch_private import tree_map_only
from ...swaps.packed_batch import CannotPack
from ..memory.footprint import Footprints
from ..memory.plan import MemoryPlan
from ..memory.planned import Planned
from ..memory.tiles import Context, Tiles
from ..sharding import Sharding
from .capture import Pool
from .layer import LayerGraphs, PoolOwner, Replayed, Tree, signature_of, take_apart
from .memory_limit import NO_ROOM, MemoryLimit
from .survey import Replayable
from .warm_up import check_replay, warm_up


class Abandoned(Exception):
    """The pass cannot go on with graphs, and must start again without."""

    def __init__(self, fallback: Unsupported) -> None:
        super().__init__(fallback.reason)
        self.fallback = fallback


class Recordings:
    def __init__(self, layers: list[Replayable], pool: Pool, memory: MemoryLimit) -> None:
        self.layers, self.pool, self.memory = layers, pool, memory
        self.by_shape: dict[Any, list[LayerGraphs]] = {}
        self.plans: dict[Any, MemoryPlan] = {}
        self.owner, self.footprints = PoolOwner(), Footprints()
        # The kinds of layer, recomputed or not and by what they record, whose replay matched an ordinary run.
        self.trusted: set[Hashable] = set()
        self.passes = 0
        # By the kind of layer: what its graphs read in place of gathered weights.
        self.staging: dict[Hashable, list[Tensor]] = {}

    @contextlib.contextmanager
    def staged(self, found: Replayable) -> Iterator[None]:
        """Give a sharded layer copies of its gathered weights, at addresses that stay."""
        gathered = found.gathered.read()
        if any(type(x) is not nn.Parameter for x in gathered):
            raise quiet(Code.WEIGHT_FORMAT, "a gathered weight is split or quantised")
        if found.kind not in self.staging:
            self.staging[found.kind] = [nn.Parameter(torch.empty_like(x), x.requires_grad) for x in gathered]
        buffers = self.staging[found.kind]
        for buffer, weight in zip(buffers, gathered, strict=True):
            buffer.data.copy_(weight.data)
        with found.gathered.holding(buffers):
            yield


class Replay:
    """One forward pass. It captures what it lacks.

    A sharded pass cannot start again if a capture fails. So one that captures replays nothing yet.
    """

    def __init__(self, recordings: Recordings, shape: Hashable, planned: Planned | None) -> None:
        self.recordings, self.shape, self.pool = recordings, shape, recordings.pool
        self.captures = shape not in recordings.by_shape
        self.graphs = recordings.by_shape.get(shape, [])
        self.warm: set[Hashable] = set()
        self.token, self.calls = object(), 0
        # A memory plan that has room for the pool overrules the cruder limit, and is checked in the end.
        self.planned = planned if planned is not None and planned.plan.has_pool else None
        self.is_tight = self.has_replayed = False
        if self.planned is not None and self.planned.is_leaner:
            self.pool.planned_bytes = self.planned.plan.pool
        self.sharding = recordings.layers[0].sharding
        # Why a sharded pass went on without graphs.
        self.abandoned: Unsupported | None = None

    def call_layer(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], recompute: bool,
        tiles: Tiles | None, storing: Context,
    ) -> Any:  # fmt: skip
        """The layer's output, or None if it must run without graphs. It saves its inputs in `storing`."""
        if self.abandoned is not None:
            return None
        recompute &= torch.is_grad_enabled()
        kwargs = {name: value for name, value in kwargs.items() if name not in transformers.FOR_THE_LOSS}
        tables = {name: dict(value) for name, value in kwargs.items() if isinstance(value, UserDict)}
        tree, inputs = take_apart((args, kwargs | tables))
        found, position = self.recordings.layers[index], self.calls
        self.calls += 1
        if tiles is not None:
            found = dataclasses.replace(found, tiles=tiles)
        if self.captures:
            self._guarded(self._capture, index, found, tree, inputs, recompute)
            if self.sharding is not Sharding.NONE:
                return None
        graphs = self.graphs[position] if position < len(self.graphs) else None
        wanted = found.layer, tiles, signature_of(tree, recompute)
        if graphs is None or (graphs.found.layer, graphs.found.tiles, graphs.signature) != wanted:
            self._abandon(quiet(Code.VARYING_SHAPES, "a layer was given other arguments than at its capture"))
            return None
        self.has_replayed, place = True, (self.recordings.owner, self.token, position)
        if torch.is_grad_enabled():
            with storing():
                trainable = found.trainable.read() if found.order is None else found.order.views()
                outputs = Replayed.apply(graphs, *place, *inputs, *trainable)
        else:
            graphs.load(found.gathered.read())
            outputs = graphs.forward(inputs)
        output, recorded, stored = graphs.output_tree.around(outputs)
        if recompute and found.is_reentrant:
            recorded, stored = tree_map_only(Tensor, Tensor.detach, (recorded, stored))
        for name, values in recorded.items():
            transformers.recorded()[name].extend(values)
        for name, entries in stored.items():
            kwargs[name].update(entries)
        return output

    def finish(self) -> None:
        """Capture the backward graphs now, where a failure can still start the pass again."""
        if self.captures and self.abandoned is None:
            self._guarded(self._capture_backward)
        self.recordings.passes += 1

    def _abandon(self, fallback: Unsupported) -> None:
        if self.sharding is Sharding.NONE:
            raise Abandoned(fallback)
        self.abandoned = fallback

    def _capture_backward(self) -> None:
        for graphs in reversed(self.graphs):
            graphs.capture_backward()
            if graphs.has_backward and (order := graphs.found.order) is not None:
                order.check_covers(graphs.gradients[len(graphs.inputs) :])
        if (planned := self.planned) is not None:
            if self.is_tight and planned.needed(replays=True) + self.pool.bytes > planned.room.beside:
                raise quiet(Code.MEMORY, NO_ROOM)
            self.recordings.plans[self.shape] = planned.plan
        self.recordings.by_shape[self.shape] = self.graphs

    def _capture(self, index: int, found: Replayable, tree: Tree, inputs: list[Any], recompute: bool) -> None:
        shared, planned = self.recordings, self.planned
        # A frozen layer has a backward pass only if its input needs a gradient.
        kind = found.kind, bool(found.trainable.names) or any(x.requires_grad for x in inputs)
        if found.tiles is not None and planned is not None:
            scratch = planned.step.layers[index].needs(planned.plan.policies[index], found.tiles.size)
        else:
            # The backward pass needs about half as much again as the activations.
            scratch = shared.footprints.of(found.layer, found.kind, *tree.around(inputs)) * 3 // 2
        if not shared.memory.allows_capture(shared.pool, scratch):
            if planned is None:
                raise quiet(Code.MEMORY, NO_ROOM)
            self.is_tight = True
        form = kind, recompute, bool(found.tiles), *transformers.recorded()
        with shared.staged(found):
            if form not in shared.trusted:
                # The trial runs in the pool, over what an earlier pass has left for its backward pass.
                shared.owner.claim(None, 0)
                check_replay(shared.pool, found, tree, inputs, recompute, scratch)
                shared.trusted.add(form)
            elif kind not in self.warm:
                warm_up(found, tree, inputs)
            self.warm.add(kind)
            self.graphs.append(LayerGraphs(shared.pool, found, tree, inputs, recompute, scratch))

    def _guarded(self, capture: Any, *args: Any) -> None:
        """Whatever goes wrong here ends replay. If the layer itself is at fault, it will fail again."""
        has_gradients = torch.is_grad_enabled()
        try:
            # The same graphs then serve `inference_mode` and `no_grad`.
            with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
                capture(*args)
        except CannotPack:
            raise
        except Unsupported as fallback:
            self._abandon(fallback.copy())
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            cause = f"capturing a layer failed ({type(error).__name__}: {first_line})"
            is_full = self.is_tight and isinstance(error, torch.OutOfMemoryError)
            self._abandon(quiet(Code.MEMORY, NO_ROOM) if is_full else warning(Code.CAPTURE_FAILED, cause))
