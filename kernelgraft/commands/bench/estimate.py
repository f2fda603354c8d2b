"""What the memory plan expects of a job, from its config alone. It needs no GPU."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import nn

from ...graft.records import RECORDS
from ...kernels.ops.experts.layout import GROUP_ELEMENTS
from ...patching.apply import patch_model
from ...patching.table import read_switches
from ...step.memory import plan as memory
from ...step.memory.budget import UNSPENT_SHARE, USABLE_SHARE
from ...step.memory.plan import GIB
from ...step.memory.sizes import Sizes, Workload
from ...step.modules import decoder_in
from ...step.state import AUTO, BUDGET, OFFLOAD, TRAINING, UNPAD
from ...swaps.experts import stacks_of
from .plan import OPTIMIZERS, BadPlan, Plan
from .timing import training
from .timing.batches import Batch, lengths_of

# Half a byte, and a byte for the scale of each 64 weights.
NF4_BYTES = 0.5 + 1 / 64
# Rows are searched in steps of so many tokens, and until the bounds are within this share of each other.
LENGTH_STEP, CLOSE = 1024, 1 / 16


def planned_memory(model: nn.Module) -> dict[str, float]:
    """What the plans of its steps so far have expected at most."""
    states = [RECORDS[module].step for module in model.modules() if module in RECORDS]
    histories = [state.history(TRAINING) for state in states if state is not None]
    return {
        "estimated_mib": max((history.most_estimated for history in histories), default=0) / 2**20,
        "pinned_mib": max((history.most_offloaded for history in histories), default=0) / 2**20,
    }


def longest_that(fits: Callable[[int], bool], first: int, limit: int) -> int:
    """The longest row up to `limit` that fits, or zero. The search widens from `first`."""
    low, high, length = 0, math.inf, first
    while True:
        length = min(max(length // LENGTH_STEP, low // LENGTH_STEP + 1) * LENGTH_STEP, limit)
        if length <= low or length >= high or high <= low * (1 + CLOSE):
            return low
        low, high = (length, high) if fits(length) else (low, length)
        length = low * 3 // 2 if high == math.inf else (low + int(high)) // 2


def _quantised(model: Any) -> list[Any]:
    head = model.get_output_embeddings()
    linears = [m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
    return linears + [getattr(m, name) for m in model.modules() for name in stacks_of(m)]


class Estimator:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.switches = plan, read_switches(plan.switches)
        base = training.drawn_model(copy.deepcopy(plan.config), "meta")
        quantised = _quantised(base) if plan.qlora else []
        try:
            model = training.with_lora(base, **plan.lora) if plan.lora else base
        except ValueError as error:
            raise BadPlan(f"PEFT cannot add these adapters: {error}") from error
        patch_model(model, self.switches, strict=False)
        decoder = decoder_in(base)
        self.sizes = None if decoder is None else Sizes(decoder)
        trained, state = [p for p in model.parameters() if p.requires_grad], OPTIMIZERS[plan.optimizer]
        self.optimizer = sum(p.numel() * (state.bytes + state.copies * p.itemsize) for p in trained)
        self.weights = sum(p.nbytes for p in model.parameters()) - sum(
            p.nbytes - NF4_BYTES * p.numel() for p in quantised
        )
        self.dequantised = 2 * max(
            (p.numel() if p.ndim == 2 else GROUP_ELEMENTS for p in quantised), default=0
        )

    def of(self, batch: Batch) -> dict[str, Any] | None:
        """For the batch with the most tokens, without CUDA graphs. None if it has no list of layers."""
        if self.sizes is None:
            return None
        plan, switches = self.plan, self.switches
        lengths = max(lengths_of(batch, plan.steps), key=sum)
        positions, packs = len(lengths) * max(lengths), switches[UNPAD] and min(lengths) < max(lengths)
        row = sum(length**2 for length in lengths) / sum(lengths)
        work = Workload(sum(lengths) if packs else positions, len(lengths), max(lengths), packs, 2, row=row)
        step = self.sizes.of(work, {})
        step = step._replace(throughout=step.throughout + self.dequantised)
        capacity, standing = (plan.memory or math.inf) * GIB, self.weights + self.optimizer
        room = memory.FreeMemory(
            USABLE_SHARE * capacity - standing, host=0 if switches[OFFLOAD] is False else 2**60
        )
        if switches[BUDGET] == AUTO:
            room = room._replace(
                spendable=(USABLE_SHARE - UNSPENT_SHARE) * capacity - standing, budget=math.inf
            )
        else:
            room = room._replace(budget=switches[BUDGET] * GIB)
        default = (memory.RECOMPUTE if plan.checkpointing else memory.KEEP,) * len(step.layers)
        options = memory.Options(leanest=switches[OFFLOAD] is True, tiles=switches[UNPAD])
        found = memory.plan_memory(step, default, room, options)
        return {
            "fits": found.fits if plan.memory else None,
            "peak_memory_gib": (standing + found.peak / memory.MARGIN) / GIB,
            "weights_gib": self.weights / GIB,
            "optimizer_gib": self.optimizer / GIB,
            "host_memory_gib": memory.on_host(step, found.policies) / GIB,
            "layers": len(default),
            "recomputed_layers": sum(policy.recomputes for policy in found.policies),
            "offloaded_layers": sum(policy.offloads for policy in found.policies),
            "tile": found.tile,
        }

    def longest(self) -> int:
        def fits(length: int) -> bool:
            return bool((self.of(Batch(self.plan.batch.rows, length)) or {}).get("fits"))

        return longest_that(fits, LENGTH_STEP, self.plan.most_length)
