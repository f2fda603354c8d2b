"""A step's memory plan with the facts that it was made from, and what follows from them."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from ...graft.fallbacks import Unsupported
from ..packing.unpad import bucket
from .plan import GIB, FreeMemory, MemoryPlan, Policies, StepBytes, estimate, is_leaner, stored_inputs
from .sizes import Workload
from .survey import Survey

# A step that is estimated at this many times the free memory is not tried. Llama's is up to 7% high.
REFUSAL_FACTOR = 1.1
# From this many tokens on, emptying the allocator's cache is a small part of a step.
LONG_STEP = 8192


class Planned(NamedTuple):
    plan: MemoryPlan
    # What the layers would do without a plan.
    default: Policies
    work: Workload
    step: StepBytes
    room: FreeMemory
    # By switch: why it does less than was asked, or than the step needs.
    fallbacks: Mapping[str, Unsupported]
    # None if the layers run as they would without a plan.
    survey: Survey | None = None

    @property
    def is_default(self) -> bool:
        return self.plan.policies == self.default and not self.plan.tile

    @property
    def is_leaner(self) -> bool:
        return is_leaner(self.plan, self.default)

    @property
    def size(self) -> Hashable:
        """Equal for batches whose layers keep about as much for each token."""
        work = self.work
        return bucket(work.tokens, 1), bucket(work.width, 1, 1), work.packs, work.itemsize

    def needed(self, replays: bool = False) -> int:
        """The step's estimate outside the graphs' pool, with no margin and no room for a capture."""
        return max(1, estimate(self.step, self.plan.policies, self.plan.tile, replays)[0])

    @property
    def is_in_doubt(self) -> bool:
        """Whether even the leanest plan may not fit. Nobody knows how much a sharding engine prefetches."""
        return self.survey is not None and not self.step.is_sharded and not self.plan.fits

    def check_may_fit(self) -> None:
        """Raise before a step that would fail in its backward pass, with half of its gradients added."""
        if self.is_in_doubt and self.needed() > REFUSAL_FACTOR * self.room.free:
            raise self.out_of_memory()

    def may_fragment(self, replays: bool) -> bool:
        """Whether the step could fail for the allocator's fragments.

        Each stored input is cut from a larger free block, and may keep as much again from use. Any tensor may
        be cut from the block that the logits need.
        """
        plan = self.plan
        if not plan.fits and self.survey is None:
            # Someone else may shard or offload what the estimate counts.
            return False
        if self.work.tokens >= LONG_STEP and self.is_leaner:
            return True
        peak = self.needed(replays) + plan.pool if replays else plan.peak
        at_risk = sum(stored_inputs(self.step, plan.policies)) + self.step.logits
        return peak + at_risk > self.room.limit(plan.has_pool)

    def shortage(self, need: str) -> str:
        """What the step needs, what is free, and what to change."""
        lacks = "".join(f" As it is, {cause}." for cause in self.fallbacks.values())
        return (
            f"Under kernelgraft's leanest plan, a step of {self.work.tokens:,} tokens needs {need} GiB "
            f"beside the model and its optimizer, and {max(0, self.room.free) / GIB:.2f} GiB is free.{lacks} "
            "Use fewer or shorter rows with more gradient accumulation, or make room with LoRA, 4-bit "
            "weights or an 8-bit optimizer."
        )

    def out_of_memory(self) -> torch.OutOfMemoryError:
        """It begins as PyTorch's does, by which Accelerate knows to try a smaller batch."""
        free, size = max(0, self.room.free), self.needed()
        need = f"about {size / GIB:.2f}" if size > free else f"more than {free / GIB:.2f}"
        return torch.OutOfMemoryError(
            f"CUDA out of memory. {self.shortage(need)} No weight or gradient has changed."
        )
