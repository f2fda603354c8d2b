"""Whether the GPU has room for a pool of graphs, beside everything else that the job needs."""

from collections.abc import Iterable

from torch import nn

from ...graft.libraries import fsdp
from .capture import Pool

# Where no memory plan has made room for graphs, they may fill the device to this share. The rest is left for
# fragmentation and for what we cannot foresee.
GRAPHS_SHARE = 0.85
# AdamW's two moments, in float32 at worst.
OPTIMIZER_BYTES = 8
NO_ROOM = "the GPU has no memory to spare for graphs of this many tokens"


def has_room_beside(pool: Pool, size: int) -> bool:
    memory = pool.memory()
    return memory.allocated + pool.bytes + size <= GRAPHS_SHARE * memory.capacity


class MemoryLimit:
    """Made at the first step, when the optimizer may have no state yet."""

    def __init__(self, parameters: Iterable[nn.Parameter], allocated: int) -> None:
        trainable = [fsdp.own_shard(parameter) for parameter in parameters if parameter.requires_grad]
        # What the job holds between its steps, and their gradients.
        self.standing = allocated + sum(p.nbytes + OPTIMIZER_BYTES * p.numel() for p in trainable)
        # The most tokens that the layers have had in a step.
        self.most_tokens = 1

    def allows_capture(self, pool: Pool, scratch: int) -> bool:
        memory = pool.memory()
        needed = max(memory.peak, self.standing) + pool.bytes + 3 * scratch
        return needed <= GRAPHS_SHARE * memory.capacity

    def allows_call_beside(self, pool: Pool, tokens: int, extra: int) -> bool:
        """Whether an ordinary call fits, if it needs as much more than any step so far as it is larger."""
        memory = pool.memory()
        passing = max(memory.peak, self.standing) - memory.allocated + pool.bytes
        needed = memory.allocated + pool.bytes + extra + passing * max(1, tokens / self.most_tokens)
        return needed <= GRAPHS_SHARE * memory.capacity
