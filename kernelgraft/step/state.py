"""What a decoder's calls have shown so far. The plan reads it, and the report prints it."""

import copy
import dataclasses
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..graft.fallbacks import Severity, Unsupported
from ..graft.records import record_of

UNPAD, SHARE, GRAPHS, BUDGET = "unpad", "share_prefixes", "cuda_graphs", "activation_budget"
OFFLOAD, GENERATE = "offload", "generate"
# A value of `BUDGET`, and the default of `OFFLOAD`: as the free memory allows, or demands.
AUTO = "auto"
# By switch, what the report calls its work.
KERNELS = {
    UNPAD: "real tokens only",
    SHARE: "shared prefixes run once",
    GRAPHS: "layers replayed",
    BUDGET: "activations kept",
    OFFLOAD: "fitted to memory",
    GENERATE: "decoding replayed",
}


class Mode(NamedTuple):
    """A program tends to treat the outputs of all calls in one mode alike."""

    training: bool
    has_gradients: bool


TRAINING = Mode(True, True)


@dataclass
class History:
    """The calls in one mode, and what the program did with their outputs."""

    calls: int = 0
    replayed: int = 0
    positions: int = 0
    padding: int = 0
    dropped: int = 0
    # The real tokens for which another row's stood.
    shared: int = 0
    # The calls that a memory plan made leaner, those of them in tiles, and the most that one cost: the
    # further layers that it recomputed, and the bytes that it pinned.
    fitted: int = 0
    tiled: int = 0
    most_recomputed: int = 0
    most_offloaded: int = 0
    # The highest estimate of the device's peak.
    most_estimated: int = 0
    # Summed over the calls: the share of the layers that the budget kept, or that free memory could have.
    kept: float = 0.0
    could_keep: float = 0.0
    # The calls whose padding was dropped or watched, and those of them in which it read a padded position.
    tracked: int = 0
    reads: int = 0
    # It did so after the optimizer's step, or it read a cache that it had not asked for.
    read_late: bool = False
    read_cache: bool = False
    # It sent a gradient through a padded position, or kept the outputs of many calls.
    needs_padding: bool = False
    # It hooked hidden states or router logits, or asked for their gradient.
    hooked_outputs: bool = False
    # It let go of some call's outputs without reading the padding, or the cache.
    ignored_padding: bool = False
    ignored_cache: bool = False

    @property
    def reads_often(self) -> bool:
        """A `print` now and then is not worth the padding."""
        return self.reads > max(1, self.tracked / 2)


@dataclass
class StepState:
    # The attention implementations with which the decoder has been probed, and `GENERATE` once that has.
    probed: frozenset[object] = frozenset()
    # An encoder makes none, whatever its config says.
    makes_cache: bool = True
    # Its attention takes no notice of positions that start again.
    joins_documents: bool = False
    # By switch: why it never acts on this model again.
    disabled: dict[str, Unsupported] = field(default_factory=dict)
    histories: dict[Mode, History] = field(default_factory=lambda: defaultdict(History))
    # In generation: the prompts' tokens that the layers got, the steps after them, and the replayed ones.
    prefilled: int = 0
    decoded: int = 0
    decoded_by_graphs: int = 0

    def __copy__(self) -> "StepState":
        return dataclasses.replace(
            self, disabled=dict(self.disabled), histories=copy.deepcopy(self.histories)
        )

    def history(self, mode: Mode) -> History:
        return self.histories.get(mode) or History()

    def total(self, name: str) -> int:
        return sum(getattr(history, name) for history in self.histories.values())

    def check_enabled(self, switch: str) -> None:
        if switch in self.disabled:
            raise self.disabled[switch].with_severity(Severity.QUIET)


def state_of(decoder: nn.Module) -> StepState:
    record = record_of(decoder)
    if record.step is None:
        record.step = StepState()
    return record.step


def disable(decoder: nn.Module, switch: str, fallback: Unsupported) -> None:
    """Turn `switch` off for this model, for good."""
    state_of(decoder).disabled.setdefault(switch, fallback.copy())
    if fallback.severity is not Severity.QUIET:
        name = type(decoder).__name__
        warnings.warn(f"kernelgraft stops using {switch} in {name}, because {fallback.reason}.", stacklevel=1)
