"""Choose what each layer keeps, from the bytes that a step needs and those that are free. Pure functions."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .host import in_blocks

GIB = 2**30
# On every estimate, for its error and the allocator's fragments.
MARGIN = 1.1
# And this share of the inputs that stay on the device, between which the fragments lie.
FRAGMENT_SHARE = 0.25
# A step that must be made leaner is given this much more where it can be, since that costs little.
HEADROOM = 1.15
# A pool of graphs grows by whole segments, and fragments more. One for tiles is a single segment.
POOL_MARGIN = 1.25
# In tokens, from the cheapest. Each tile reads the weights again, and dequantises them.
TILES = (4096, 2048, 1536, 1024, 512)
LEANEST_TILE = 2048


class Policy(NamedTuple):
    """What a layer does with its activations."""

    recomputes: bool = False
    # Where it does: whether what it stores goes to the host, and whether attention's output is among that.
    offloads: bool = False
    keeps_attention: bool = False


KEEP, RECOMPUTE = Policy(), Policy(recomputes=True)
Policies = tuple[Policy, ...]


class Tiled(NamedTuple):
    """The most that a layer's backward pass holds in tiles."""

    in_mixer: int
    # In a tile: for the whole batch, and for each of the tile's tokens.
    whole: int
    per_token: int


class LayerBytes(NamedTuple):
    input: int
    # All that it saves when it is not recomputed, with its input, and attention's output alone.
    kept: int
    attention: int
    gradients: int
    # The most that its backward pass holds beside its input and its gradients.
    working: int
    tiled: Tiled | None = None

    def stored(self, policy: Policy) -> int:
        return self.input + self.attention * policy.keeps_attention if policy.recomputes else self.kept

    def needs(self, policy: Policy, tile: int) -> int:
        if tile and policy.recomputes and self.tiled is not None:
            return max(self.tiled.in_mixer, self.tiled.whole + tile * self.tiled.per_token)
        return self.working


class StepBytes(NamedTuple):
    layers: Sequence[LayerBytes]
    tokens: int
    # Those of all parameters.
    gradients: int = 0
    # Beside the layers': what lives through the whole step, at the loss, and at the backward pass's end.
    throughout: int = 0
    loss: int = 0
    last: int = 0
    # Of those at the loss, the logits'.
    logits: int = 0
    # Whether the gradients have their memory already.
    accumulates: bool = False
    # Whether a byte of attention's output spares more time than a byte of a whole layer does.
    has_long_rows: bool = False
    # A number for each layer, which is equal for those that do the same work.
    kinds: Sequence[int] = ()
    is_sharded: bool = False


class FreeMemory(NamedTuple):
    """In bytes, beside what is allocated."""

    # For a step that may take the memory of the graphs' pool.
    free: float = math.inf
    # For that pool and a step together, which must leave what the job needs at other times.
    beside: float = math.inf
    pool: int = 0
    host: int = 0
    # How much of `free` or `beside` may be spent on recomputing less, and on how many more bytes.
    spendable: float = math.inf
    budget: float = 0

    def limit(self, has_pool: bool) -> float:
        """For the peak of a plan that leaves room for the pool, or of one that does not."""
        return self.beside if has_pool else self.free


class MemoryPlan(NamedTuple):
    policies: Policies
    # The tokens in a tile, or zero.
    tile: int = 0
    # The estimates of its peak: outside the graphs' pool, and the pool.
    outside: int = 0
    pool: int = 0
    fits: bool = True
    # Whether it leaves room for the pool.
    has_pool: bool = False

    @property
    def peak(self) -> int:
        return self.outside + self.pool


class Options(NamedTuple):
    """What a plan may use, and what it must."""

    leanest: bool = False
    # Whether each recomputed layer is offloaded, even if it would fit.
    offloads_all: bool = False
    replays: bool = False
    # The plan that this step's graphs were captured under. Only its offloading can still change.
    captured: MemoryPlan | None = None
    margin: float = MARGIN
    tiles: bool = False
    # A replay could not give each tile its random state back.
    drops_out: bool = False
    # Whether the layers must be called just as without a plan.
    only_offloads: bool = False


def estimate(step: StepBytes, policies: Policies, tile: int = 0, replays: bool = False) -> tuple[int, int]:
    """The step's peak outside the graphs' pool, and in it. The gradients grow as the activations go."""
    later = 0 if step.accumulates else sum(layer.gradients for layer in step.layers)
    peak, stored, prefetched, pool, pooled = later + step.last, 0, 0, 0, 0
    for layer, policy in zip(step.layers, policies, strict=True):
        own, working = layer.stored(policy), layer.needs(policy, tile)
        if not policy.recomputes:
            working -= layer.kept - layer.input
        if replays:
            pooled += 0 if policy.recomputes else own
            pool = max(pool, pooled + working + layer.input + layer.gradients)
            # Its input, and the gradients that are copied in and out.
            own, working = layer.input, 2 * layer.input
        later -= 0 if step.accumulates else layer.gradients
        peak = max(peak, stored + prefetched + own + working + layer.gradients + later)
        stored, prefetched = (stored, own) if policy.offloads else (stored + own, 0)
    return step.throughout + max(peak, stored + step.loss), int((MARGIN if tile else POOL_MARGIN) * pool)


def stored_inputs(step: StepBytes, policies: Policies) -> list[int]:
    """The bytes of each input that a recomputed layer keeps on the device."""
    pairs = zip(step.layers, policies, strict=True)
    return [layer.input for layer, policy in pairs if policy.recomputes and not policy.offloads]


def on_host(step: StepBytes, policies: Policies) -> int:
    pairs = [(layer, policy) for layer, policy in zip(step.layers, policies, strict=True) if policy.offloads]
    # Attention's log-sum-exps may take a block of their own.
    return sum(
        in_blocks(x.input)
        + (in_blocks(x.attention) + in_blocks(1)) * bool(policy.keeps_attention and x.attention)
        for x, policy in pairs
    )


def _changed(policies: Policies, indices: range, change: Callable[[Policy], Policy]) -> Policies:
    return tuple(change(policy) if i in indices else policy for i, policy in enumerate(policies))


def _offloading(policies: Policies, count: int) -> Policies:
    return _changed(policies, range(count), lambda policy: policy._replace(offloads=policy.recomputes))


def _with_attention(policy: Policy) -> Policy:
    return policy._replace(keeps_attention=policy.recomputes)


def _first(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The least number from `low` that `holds`, or else `high`."""
    return low if holds(low) else bisect.bisect_left(range(high), True, min(low + 1, high), key=holds)


class _Search:
    """For plans that leave room for the graphs' pool, or for those that do not."""

    def __init__(self, step: StepBytes, room: FreeMemory, options: Options, has_pool: bool) -> None:
        self.step, self.room, self.options, self.has_pool = step, room, options, has_pool
        self.replays = has_pool and options.replays
        self.captured = options.captured if self.replays else None

    def plan(self, policies: Policies, tile: int = 0) -> MemoryPlan:
        outside, pool = estimate(self.step, policies, tile, self.replays)
        if self.replays and not self.captured:
            # Before its capture, a layer runs once outside the pool.
            trials = (
                x.input + x.needs(policy, tile) for x, policy in zip(self.step.layers, policies, strict=True)
            )
            outside = max(outside, self.step.throughout + max(trials))
            if self.step.is_sharded:
                # There the whole step does.
                outside = max(outside, estimate(self.step, policies, tile)[0])
        if self.has_pool:
            # The pool is there during the optimizer's step too, which may take the gradients' size again.
            outside = max(outside, 2 * self.step.gradients)
            pool = max(self.room.pool, 0 if self.captured else pool)
        fragments = 0 if self.replays else FRAGMENT_SHARE * sum(stored_inputs(self.step, policies))
        outside = int(self.options.margin * outside + fragments)
        fits = outside + pool <= self.room.limit(self.has_pool)
        return MemoryPlan(policies, tile, outside, pool, fits, self.has_pool)

    def _tiles(self) -> list[int]:
        """Each divides the batch evenly. Zero stands for a tile that would hold it all."""
        tokens, largest = self.step.tokens, LEANEST_TILE if self.options.leanest else TILES[0]
        counts = dict.fromkeys(-(-tokens // size) for size in TILES if size <= largest)
        may_tile = self.options.tiles and not (self.replays and self.options.drops_out)
        has_tiles = may_tile and any(layer.tiled for layer in self.step.layers)
        return [-(-tokens // count) if count > 1 else 0 for count in counts] if has_tiles else [0]

    def _offloaded(self, policies: Policies, tile: int) -> MemoryPlan:
        """With as few layers on the host as fit. The last one's input would have to come back at once."""
        step, host = self.step, self.room.host
        most = _first(0, len(policies) - 1, lambda n: on_host(step, _offloading(policies, n + 1)) > host)
        least = most if self.options.leanest or self.options.offloads_all else 0
        count = _first(least, most, lambda n: self.plan(_offloading(policies, n), tile).fits)
        return self.plan(_offloading(policies, count), tile)

    def cheapest(self, default: Policies, may_recompute: bool) -> MemoryPlan:
        """Recompute more layers, then run tiles, then offload, then shrink the tiles. Else the leanest."""
        count, options = len(default), self.options

        def recomputing(n: int) -> MemoryPlan:
            return self.plan((RECOMPUTE,) * n + default[n:])

        if options.only_offloads:
            return self._offloaded(default, 0)
        if self.captured is not None:
            policies = tuple(Policy(policy.recomputes) for policy in self.captured.policies)
            plan = self.plan(policies, self.captured.tile)
            return plan if plan.fits and not options.leanest else self._offloaded(policies, plan.tile)
        plan = self.plan((RECOMPUTE,) * count if options.leanest else default)
        if plan.fits and not (options.leanest or options.offloads_all):
            return self._spending(plan) if self.room.budget else plan
        if not plan.fits and may_recompute:
            plan = recomputing(_first(0, count, lambda n: recomputing(n).fits))
        tiles = [0] if plan.fits and not options.leanest else self._tiles()
        # In tiles the gradients are summed, so with large ones and few tokens, they take more memory.
        plans = []
        for tile in (*tiles, 0):
            plans.append(self._offloaded(plan.policies, tile))
            if plans[-1].fits:
                return self._offloading_attention(plans[-1])
        return min(plans, key=lambda each: each.peak)

    def _offloading_attention(self, plan: MemoryPlan) -> MemoryPlan:
        if not self.step.has_long_rows or self.replays:
            return plan
        policies = tuple(_with_attention(policy) if policy.offloads else policy for policy in plan.policies)
        faster = self.plan(policies, plan.tile)
        return faster if faster.fits and on_host(self.step, policies) <= self.room.host else plan

    def _spending(self, plan: MemoryPlan) -> MemoryPlan:
        """Keep more, from the last layer on, whose activations are the first to be freed."""
        layers, count = self.step.layers, len(plan.policies)
        # A pool that is there costs nothing more to fill.
        spendable = max(self.room.spendable, plan.peak) if self.replays else self.room.spendable
        before = sum(map(LayerBytes.stored, layers, plan.policies))

        def as_many_as_fit(policies: Policies, change: Callable[[Policy], Policy]) -> Policies:
            def is_within(first: int) -> bool:
                changed = _changed(policies, range(first, count), change)
                more, found = sum(map(LayerBytes.stored, layers, changed)) - before, self.plan(changed)
                return found.fits and found.peak <= spendable and more <= self.room.budget

            return _changed(policies, range(_first(0, count, is_within), count), change)

        policies = plan.policies
        if self.step.has_long_rows and not self.replays:
            policies = as_many_as_fit(policies, _with_attention)
        return self.plan(as_many_as_fit(policies, lambda _: KEEP))


def recomputed_beyond(plan: MemoryPlan, default: Policies) -> int:
    """How many more layers it recomputes. Under a budget, that is below zero."""
    return sum(new.recomputes - old.recomputes for new, old in zip(plan.policies, default, strict=True))


def is_leaner(plan: MemoryPlan, default: Policies) -> bool:
    return (
        bool(plan.tile)
        or any(policy.offloads for policy in plan.policies)
        or recomputed_beyond(plan, default) > 0
    )


def as_it_is(step: StepBytes, default: Policies, room: FreeMemory, options: Options) -> MemoryPlan:
    """The plan that changes nothing, beside any graphs."""
    return _Search(step, room, options, options.replays or room.pool > 0).plan(default)


def _cheapest(step: StepBytes, default: Policies, room: FreeMemory, options: Options) -> MemoryPlan:
    """To keep the graphs, a step may offload and run in tiles, but only a step that must recomputes more."""
    alone, beside = _Search(step, room, options, False), _Search(step, room, options, True)
    wants_pool = options.replays or room.pool > 0
    if wants_pool and (plan := beside.cheapest(default, may_recompute=False)).fits:
        return plan
    plan = alone.cheapest(default, may_recompute=True)
    if (
        wants_pool
        and recomputed_beyond(plan, default) > 0
        and (leaner := beside.cheapest(default, may_recompute=True)).fits
    ):
        return leaner
    return plan


def plan_memory(step: StepBytes, default: Policies, room: FreeMemory, options: Options) -> MemoryPlan:
    """The cheapest plan that fits, or else the leanest. `default` is what the layers would do without one."""
    plan = _cheapest(step, default, room, options)
    if not plan.fits or not is_leaner(plan, default):
        return plan
    if plan.has_pool and options.replays:
        # Its tiles lie in the pool, whose size is known, so smaller ones would only cost time.
        safer = _cheapest(step, default, room, options._replace(offloads_all=True))
    else:
        less = room._replace(free=room.free / HEADROOM, beside=room.beside / HEADROOM)
        safer = _cheapest(step, default, less, options)
    return safer if safer.fits and safer.has_pool == plan.has_pool else plan
