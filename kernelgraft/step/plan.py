"""What runs for one call of a decoder. Planning changes nothing: not the model, its graphs or its history."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..graft.fallbacks import Code, Unsupported, quiet
from ..kernels.runtime import device as hardware
from .call import Call
from .graphs.capture import Memory
from .graphs.memory_limit import NO_ROOM
from .graphs.state import Graphs, Shape
from .memory.budget import Budget, GraphMemory
from .memory.planned import Planned
from .packing.tokens import Tokens
from .packing.unpad import Packing, Unpad
from .state import GRAPHS, SHARE, UNPAD

T = TypeVar("T")


@dataclass
class Switches:
    """Those that are on for a call, each with what it has found out about the layers."""

    unpad: Unpad | None
    graphs: Graphs | None
    budget: Budget | None
    # The device's, for a training step on a GPU.
    memory: Memory | None = None


@dataclass
class Plan:
    # How many tokens the layers get.
    tokens: int
    packing: Packing | None = None
    memory: Planned | None = None
    # What tells this call's graphs from others, if it could have any, and whether it does.
    shape: Shape | None = None
    replays: bool = False
    # By switch: why it does not act.
    fallbacks: dict[str, Unsupported] = field(default_factory=dict)

    @property
    def manages_memory(self) -> bool:
        return self.memory is not None and self.memory.survey is not None

    @property
    def changes_nothing(self) -> bool:
        return self.packing is None and not self.manages_memory and not self.replays


def _plan_memory(plan: Plan, call: Call, tokens: Tokens | None, switches: Switches, budget: Budget) -> None:
    graphs, packs = switches.graphs, plan.packing is not None and plan.packing.packs
    of_graphs = GraphMemory() if graphs is None else graphs.memory_facts(plan.shape if plan.replays else None)
    plan.memory = planned = budget.plan(call, tokens, plan.tokens, packs, switches.memory, of_graphs)
    if planned is not None:
        plan.fallbacks |= planned.fallbacks
        # For a step that runs as it would without a plan, the graphs have a rule of their own.
        if (
            plan.replays
            and not planned.plan.has_pool
            and not (planned.is_default and of_graphs.captured is None)
        ):
            plan.replays, plan.fallbacks[GRAPHS] = False, quiet(Code.MEMORY, NO_ROOM)


def plan_step(call: Call, tokens: Tokens | None, switches: Switches) -> Plan:
    plan = Plan(call.shape[0] * call.shape[1])

    def unless_unsupported(switch: str, decide: Callable[..., T], *args: Any) -> T | None:
        try:
            call.state.check_enabled(switch)
            return decide(call, *args)
        except Unsupported as fallback:
            plan.fallbacks[switch] = fallback.copy()
            return None

    graphs, most_replayed = switches.graphs, 0
    if graphs is not None and hardware.has_graphs(call.weight.device):
        most_replayed = unless_unsupported(GRAPHS, graphs.most_tokens) or 0
    elif graphs is not None and hardware.has_graphs(call.device):
        plan.fallbacks[GRAPHS] = quiet(Code.OFFLOADED, "its weights are offloaded from the GPU")
    if switches.unpad is not None:
        size_for = None if graphs is None else graphs.size_for
        plan.packing = unless_unsupported(UNPAD, switches.unpad.plan, tokens, most_replayed, size_for)
    batch = None if plan.packing is None else plan.packing.batch
    if batch is not None:
        plan.tokens = batch.size
    if plan.packing is not None and plan.packing.unshared is not None:
        plan.fallbacks[SHARE] = plan.packing.unshared
    if graphs is not None and most_replayed:
        plan.shape = unless_unsupported(GRAPHS, graphs.shape_of, plan.packing, plan.tokens, most_replayed)
        plan.replays = plan.shape is not None and bool(unless_unsupported(GRAPHS, graphs.pays, plan.shape))
    if switches.budget is not None and call.trains:
        _plan_memory(plan, call, tokens, switches, switches.budget)
    return plan
