"""Compare a step whose layers are replayed as CUDA graphs with one that launches the same kernels itself."""

import math

from torch import nn

from ..graft.classes import swaps_of
from ..step.graphs.state import has_graphs
from ..step.state import GRAPHS, state_of
from .step import Step, Values, paths_in
from .verdict import Difference, Part, distance

# A job's first step is never replayed, and some shapes are only once they have come twice.
TRIES = 3
# In a smaller gradient, nothing tells a wrong scale from noise.
FEWEST_ELEMENTS = 64
# Noise moves a gradient along itself by less than this many times as much as across.
ACROSS = 2


def decoders_with_graphs(model: nn.Module) -> list[nn.Module]:
    patched = [m for m in model.modules() if any(getattr(swap, GRAPHS, False) for swap in swaps_of(m))]
    return list(filter(has_graphs, patched))


def replayed_step(step: Step) -> Values | None:
    """The values of a replayed step, or None if training would not replay this batch either."""
    states = [state_of(decoder) for decoder in decoders_with_graphs(step.model)]
    before = sum(state.total("replayed") for state in states)
    for _ in range(TRIES if states else 0):
        values = step()
        if sum(state.total("replayed") for state in states) > before:
            return values
        del values
    return None


def judge_replay(
    step: Step, replayed: Values, launched: Values, limits: dict[str, float], least: float
) -> Part:
    """Compare the two by the whole model's `limits`. Attention's order of sums moves all but the scale."""
    errors, scales = [], []
    for name, want in launched.items():
        error, scale = distance(replayed[name], want)
        errors.append(Difference(f"the replay: {name}", error, limits[name]))
        if want is not None and want.numel() >= FEWEST_ELEMENTS:
            across = math.sqrt(max(error**2 - scale**2, 0.0))
            scales.append(Difference(f"the replay: the scale of {name}", scale, max(least, ACROSS * across)))
    path = paths_in(step.model)[decoders_with_graphs(step.model)[0]]
    return Part(path, GRAPHS, tuple(errors), tuple(scales))
