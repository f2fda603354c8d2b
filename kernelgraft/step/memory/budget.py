"""Gather the facts for a step's memory plan, and learn from the steps that have run."""

import math
import warnings
from typing import Any, NamedTuple

import numpy
from torch import distributed, nn

from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.guard import Watched
from ...graft.libraries import deepspeed, transformers
from ...kernels.runtime.device import may_synchronize
from ...kernels.runtime.torch_private import (
    in_autograd_function,
    in_backward_pass,
    saved_tensor_hooks,
    transform_in_use,
)
from ..call import Cache, Call
from ..graphs import capture
from ..modules import layers_of
from ..packing.contents import Contents
from ..packing.tokens import Tokens
from ..packing.unpad import Unpad
from ..sharding import Sharding
from ..state import AUTO, BUDGET, OFFLOAD, UNPAD
from . import host, streams
from .plan import (
    GIB,
    KEEP,
    MARGIN,
    RECOMPUTE,
    FreeMemory,
    MemoryPlan,
    Options,
    Policies,
    StepBytes,
    as_it_is,
    on_host,
    plan_memory,
    recomputed_beyond,
    stored_inputs,
)
from .planned import Planned
from .sizes import Sizes, Workload
from .survey import SAME_CALLS, Survey, survey
from .tiles import are_tiles_allowed

# The rest of the device is left for kernels' code and graphs, which no allocator counts.
USABLE_SHARE = 0.98
# Of the device, `activation_budget="auto"` leaves this much unspent.
UNSPENT_SHARE = 0.12
# A step that fits this many times over needs no closer look.
AMPLE_FACTOR = 1.5
# After running out of memory, a plan must be smaller by this factor.
RETRY_FACTOR = 1.25


def default_policies(layers: list[nn.Module]) -> Policies:
    return tuple(RECOMPUTE if transformers.is_checkpointed(layer) else KEEP for layer in layers)


class GraphMemory(NamedTuple):
    """What the plan must know of the graphs for training."""

    replays: bool = False
    bytes: int = 0
    captured: MemoryPlan | None = None
    # What the job holds between its steps once the optimizer has its state, with the gradients.
    standing: int = 0


def _row_length(tokens: Tokens | None, width: int) -> float:
    if tokens is None:
        return width
    lengths = tokens.real.sum(1)
    if tokens.starts is not None:
        lengths = numpy.diff(numpy.flatnonzero(tokens.starts), append=tokens.starts.size)
    return float((lengths**2).sum() / max(lengths.sum(), 1))


class Budget:
    """A decoder's memory for activations. `plan` changes nothing but its caches."""

    def __init__(
        self, gib: float | str, offload: bool | str, contents: Watched[Contents], unpad: Unpad | None
    ) -> None:
        self.gib, self.offload, self.contents, self.unpad = gib, offload, contents, unpad
        # Its guard takes time, so only a step that may need a plan asks it.
        self.layers = Watched(survey)
        self._sizes: tuple[Any, Sizes] | None = None
        self.pinned: host.PinnedPool | None = None
        # The device's peak before the first step, or else the highest that a plan has foreseen.
        self.foreseen, self.most_positions = 0, 1
        # After a step of so many tokens ran out of memory: the margin for steps of about that size or more.
        self.shortfall = math.inf, MARGIN
        self.worst_correction = 1.0
        self.last_sizes: tuple[int, ...] = ()
        self.has_warned = False

    def memory_for(self, call: Call) -> capture.Memory | None:
        if not call.trains or not call.has_plain_input or not may_synchronize(call.inputs):
            return None
        return capture.memory_of(call.device) if streams.has_own_memory(call.device) else None

    def _sizes_of(self, call: Call) -> Sizes:
        key = self.contents.last(call.decoder), call.weight_dtype
        if self._sizes is None or self._sizes[0] != key:
            self._sizes = key, Sizes(call.decoder)
        return self._sizes[1]

    def _room(
        self, memory: capture.Memory | None, of_graphs: GraphMemory, step: StepBytes, positions: int
    ) -> FreeMemory:
        budget = 0.0 if self.gib == AUTO else float(self.gib) * GIB
        if memory is None:
            return FreeMemory(budget=budget)
        usable = USABLE_SHARE * memory.capacity
        beside = usable - max(memory.allocated, of_graphs.standing - step.gradients)
        if self.foreseen:
            # What no estimate holds, such as whole logits, shows in the peak, and grows with the batch.
            unforeseen = max(0, memory.peak - max(self.foreseen, of_graphs.standing + step.gradients))
            beside -= unforeseen * max(1, positions / self.most_positions)
            budget = math.inf if self.gib == AUTO else budget
        spendable = beside - UNSPENT_SHARE * memory.capacity
        return FreeMemory(usable - memory.allocated, beside, of_graphs.bytes, 0, spendable, budget)

    def _check_can_tile(self, call: Call, found: Survey) -> None:
        """A packed batch needs the same of a layer: that only its mixer looks at other tokens."""
        if found.untiled:
            raise found.untiled[0].copy()
        if found.sharding is Sharding.ZERO3:
            raise quiet(Code.SHARDED, SAME_CALLS)
        if not are_tiles_allowed():
            raise quiet(Code.TRACED, "verify is watching its routers")
        if self.unpad is None:
            raise quiet(Code.SWITCHED_OFF, "unpad is off")
        if call.setting("output_attentions"):
            raise quiet(Code.RECORDED_OUTPUTS, "its attention weights are asked for")
        if any(map(deepspeed.reduces_in_order_of_arrival, self.contents.last(call.decoder).trainable()[:1])):
            raise quiet(Code.GRADIENT_ORDER, "ZeRO sums the ranks' gradients in their order of arrival")
        call.state.check_enabled(UNPAD)
        self.unpad.layers.current(call.decoder)

    def _host_room(self, call: Call) -> int:
        if self.offload is False:
            raise quiet(Code.SWITCHED_OFF, "offload is off")
        if not streams.has_own_memory(call.device):
            raise quiet(Code.HARDWARE, "the model is not on a GPU")
        return int(host.PINNED_SHARE * host.free_on_host()) if self.pinned is None else self.pinned.room()

    def plan(
        self,
        call: Call,
        tokens: Tokens | None,
        count: int,
        packs: bool,
        memory: capture.Memory | None,
        of_graphs: GraphMemory,
    ) -> Planned | None:
        """For a step whose layers get `count` tokens. None if nothing is asked for, and no limit is known."""
        if memory is None and not self.gib and self.offload is not True:
            return None
        layers, is_eager = layers_of(call.decoder), call.implementation is transformers.Implementation.EAGER
        work = Workload(count, *call.shape, packs, call.matmul_dtype.itemsize, is_eager)
        default, step = default_policies(layers), self._sizes_of(call).of(work, {})
        room = self._room(memory, of_graphs, step, work.rows * work.width)
        if RECOMPUTE not in default:
            room = room._replace(budget=0)
        as_upstream = (
            self.offload is not False and default[0].recomputes and transformers.offloads(vars(layers[0]))
        )
        margin = self.shortfall[1] if 2 * count > self.shortfall[0] else MARGIN
        options = Options(self.offload is True, as_upstream, of_graphs.replays, of_graphs.captured, margin)
        plan, wants_lean = as_it_is(step, default, room, options), options.leanest or as_upstream
        at_worst = AMPLE_FACTOR * self.worst_correction * plan.peak
        is_roomy = not wants_lean and at_worst <= room.limit(plan.has_pool)
        if is_roomy and not room.budget and (of_graphs.captured or plan)[:2] == (default, 0):
            return Planned(plan, default, work, step, room, {})
        try:
            work = work._replace(row=_row_length(tokens, work.width))
            return self._look_closer(call, Planned(plan, default, work, step, room, {}), options, is_roomy)
        except Unsupported as cause:
            alone = as_it_is(step, default, room._replace(pool=0), options._replace(replays=False))
            lost = {BUDGET: room.budget, OFFLOAD: wants_lean or not alone.fits}
            fallbacks = {switch: cause.copy() for switch in lost if lost[switch]}
            return Planned(
                plan if is_roomy or of_graphs.captured else alone, default, work, step, room, fallbacks
            )

    def _survey(self, call: Call) -> Survey:
        """Raises `Unsupported` if no plan can act on this call."""
        call.state.check_enabled(BUDGET)
        if self.layers.expired():
            self._sizes = None
        found = self.layers.last(call.decoder)
        if call.cache is Cache.WANTED:
            raise quiet(Code.CACHE, "the call has a cache, which a recomputation would fill twice")
        if in_backward_pass() or in_autograd_function() or saved_tensor_hooks() is not None:
            raise quiet(Code.CHECKPOINTING, "someone recomputes or offloads the whole decoder")
        if transform_in_use() or not may_synchronize(call.inputs):
            raise quiet(Code.TRACED, "someone traces the step, or captures a CUDA graph of it")
        return found

    def _why_free_memory_cannot_decide(self, call: Call, found: Survey) -> Unsupported | None:
        if self.contents.last(call.decoder).devices() - {call.device}:
            return quiet(Code.OFFLOADED, "its layers are offloaded, or spread over devices")
        # Under sequence parallelism, for one, all ranks must recompute the same layers.
        has_ranks = distributed.is_available() and distributed.is_initialized()
        return found.unknown.copy() if has_ranks and found.unknown is not None else None

    def _look_closer(self, call: Call, first: Planned, options: Options, is_roomy: bool) -> Planned:
        found, room, lacks = self._survey(call), first.room, list[Unsupported]()
        if self.gib != AUTO:
            room = room._replace(spendable=math.inf)
        if (cause := self._why_free_memory_cannot_decide(call, found)) is not None:
            if self.gib in (0, AUTO):
                raise cause
            room, options, is_roomy = FreeMemory(budget=room.budget), Options(), True
        fallbacks = {}
        if found.sharding is Sharding.ZERO3:
            fallbacks = {BUDGET: quiet(Code.SHARDED, SAME_CALLS)} if room.budget else {}
            room, options = room._replace(budget=0), options._replace(only_offloads=True)
        work = first.work._replace(
            accumulates=any(x.is_leaf and x.grad is not None for x in found.last_trainable.read())
        )
        corrections = found.corrections.get(first.size, {})
        self.worst_correction = max([self.worst_correction, *corrections.values()])
        step = self._sizes_of(call).of(work, corrections)
        plan = plan_memory(step, first.default, room, options) if is_roomy else None
        if plan is None or not plan.fits:
            try:
                self._check_can_tile(call, found)
                options = options._replace(tiles=True, drops_out=self.contents.last(call.decoder).drops_out())
            except Unsupported as cause:
                lacks.append(quiet(cause.code, f"it runs no tiles, since {cause}"))
            try:
                room = room._replace(host=self._host_room(call))
                if room.host < (len(step.layers) - 1) * host.in_blocks(step.layers[0].input):
                    raise quiet(Code.HOST_MEMORY, "the host has too little memory free")
            except Unsupported as cause:
                lacks.append(quiet(cause.code, f"inputs stay on the device, since {cause}"))
            plan = plan_memory(step, first.default, room, options)
        if lacks and (options.leanest or options.offloads_all or not plan.fits):
            fallbacks[OFFLOAD] = quiet(lacks[-1].code, "; ".join(map(str, lacks)))
        planned = Planned(plan, first.default, work, step, room, fallbacks, found)
        # Unknown code is not run once more only to measure it.
        is_measured = (
            corrections.keys() >= set(step.kinds)
            or (found.unknown is not None and not room.budget)
            or options.only_offloads
        )
        is_settled = planned.is_default and plan.fits and is_measured
        return planned._replace(survey=None) if is_settled else planned

    def pool_for(self, call: Call, planned: Planned) -> host.PinnedPool | None:
        if self.pinned is None and any(policy.offloads for policy in planned.plan.policies):
            self.pinned = host.PinnedPool(call.device)
        return self.pinned

    def before_pass(self, call: Call, planned: Planned, replays: bool) -> None:
        sizes = planned.work.tokens, *call.shape
        if sizes != self.last_sizes and planned.may_fragment(replays):
            capture.reserve(stored_inputs(planned.step, planned.plan.policies), call.device)
        self.last_sizes = sizes

    def tries_leaner(self, call: Call, planned: Planned) -> bool:
        """After a forward pass ran out of memory. False if a plan cannot act on this call."""
        try:
            found = self._survey(call)
        except Unsupported:
            return False
        if found.sharding is not Sharding.NONE or planned.room.free == math.inf:
            return False
        if self._why_free_memory_cannot_decide(call, found) is not None:
            return False
        margin = max(self.shortfall[1], RETRY_FACTOR * planned.room.free / planned.needed())
        self.shortfall = min(self.shortfall[0], planned.work.tokens), margin
        return True

    def after_step(self, call: Call, planned: Planned, memory: capture.Memory | None) -> None:
        plan, step, history = planned.plan, planned.step, call.state.histories[call.mode]
        # An error in the backward pass never reaches us, so its explanation comes first.
        if planned.is_in_doubt and not self.has_warned:
            self.has_warned, why = True, planned.shortage(f"up to {plan.peak / GIB:.2f}")
            warnings.warn(f"kernelgraft: the backward pass may run out of memory. {why}", stacklevel=1)
        if memory is not None:
            self.foreseen = max(self.foreseen or memory.peak, memory.allocated + plan.peak)
            history.most_estimated = max(
                history.most_estimated, memory.allocated + int(plan.outside / MARGIN) + plan.pool
            )
            self.most_positions = max(self.most_positions, math.prod(call.shape))
        if planned.is_default:
            recomputed = sum(
                x.kept - x.input for x, p in zip(step.layers, plan.policies, strict=True) if p.recomputes
            )
            can_keep = BUDGET not in call.state.disabled and self.contents.last(call.decoder).can_rerun(
                call.mode
            )
            if recomputed and memory is not None and not self.gib and can_keep:
                history.could_keep += min(1, max(0, planned.room.spendable - plan.peak) / recomputed)
            return
        more = recomputed_beyond(plan, planned.default)
        offloaded = on_host(step, plan.policies)
        history.kept += max(0, -more) / len(plan.policies)
        history.fitted += planned.is_leaner
        history.tiled += bool(plan.tile)
        history.most_recomputed = max(history.most_recomputed, more)
        history.most_offloaded = max(history.most_offloaded, offloaded)
