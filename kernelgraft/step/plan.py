"""What runs for one call of a decoder. Planning changes nothing: not the model, its graphs or its history."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..graft.fallbacks import Unsupported
from .call import Call
from .graphs.state import Graphs, Shape, has_graphs
from .memory.budget import Budget
from .packing.tokens import Tokens
from .packing.unpad import Packing, Unpad
from .state import BUDGET, GRAPHS, SHARE, UNPAD

T = TypeVar("T")


@dataclass
class Switches:
    """Those that are on for a call, each with what it has found out about the layers."""

    unpad: Unpad | None
    graphs: Graphs | None
    budget: Budget | None


@dataclass
class Plan:
    # How many tokens the layers get.
    tokens: int
    packing: Packing | None = None
    # Whether layers keep their activations for as long as the budget lasts.
    spends_budget: bool = False
    # What tells this call's graphs from others, if it could have any, and whether it does.
    shape: Shape | None = None
    replays: bool = False
    # By switch: why it does not act.
    fallbacks: dict[str, Unsupported] = field(default_factory=dict)

    @property
    def changes_nothing(self) -> bool:
        return self.packing is None and not self.spends_budget and not self.replays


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
    if graphs is not None and has_graphs(call.decoder):
        most_replayed = unless_unsupported(GRAPHS, graphs.most_tokens) or 0
    if switches.unpad is not None:
        size_for = None if graphs is None else graphs.size_for
        plan.packing = unless_unsupported(UNPAD, switches.unpad.plan, tokens, most_replayed, size_for)
    batch = None if plan.packing is None else plan.packing.batch
    if batch is not None:
        plan.tokens = batch.size
    if plan.packing is not None and plan.packing.unshared is not None:
        plan.fallbacks[SHARE] = plan.packing.unshared
    if switches.budget is not None and call.trains:
        plan.spends_budget = bool(unless_unsupported(BUDGET, switches.budget.applies))
    if graphs is not None and most_replayed:
        plan.shape = unless_unsupported(GRAPHS, graphs.shape_of, plan.packing, plan.tokens, most_replayed)
        plan.replays = plan.shape is not None and bool(unless_unsupported(GRAPHS, graphs.pays, plan.shape))
    return plan
