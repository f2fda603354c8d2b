"""A few long sequences would leave most cores idle, so they are cut into segments that are scanned at once.

A segment's last state is linear in its first: its transition times that, plus what it gathers from nothing.
A first scan finds both for every segment. It needs only the segment's last document, so a packed row costs
little. Then a short loop joins them, and leaves the state at each of the `edges` between segments.

`edges` is float32, [segments + 1, batch, heads, key, columns]. Beside the state at a segment's end stands its
transition: a matrix if the recurrence solves, and otherwise one column.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime.device import describe
from ...runtime.plan import MIN_DOT, ceil_div
from .layout import Spec
from .scan import Scan


@dataclass(frozen=True)
class Splitting:
    # The columns of states that keep a core busy.
    values_per_core: int = 128
    fewest_chunks: int = 8
    # Each costs a launch.
    most_segments: int = 16


SPLITTING = Splitting()


@torch.compiler.assume_constant_result
def _scans_that_fill(where: torch.device, columns: int) -> int:
    device = describe(where)
    return (device.matrix_cores or device.cores) * SPLITTING.values_per_core // columns


def empty_edges(k: Tensor, spec: Spec) -> Tensor | None:
    """Allocate the `edges`, or return None where each sequence is one segment."""
    batch, tokens = k.shape[:2]
    enough = _scans_that_fill(k.device, spec.heads * spec.padded_value) // max(batch, 1)
    segments = min(enough, ceil_div(tokens, spec.chunk) // SPLITTING.fewest_chunks, SPLITTING.most_segments)
    if segments < 2:
        return None
    columns = spec.value_dim + (spec.padded_key if spec.solves else MIN_DOT)
    return k.new_empty((segments + 1, batch, spec.heads, spec.key_dim, columns), dtype=torch.float32)


def join(
    scan: Scan, edges: Tensor, forward_edges: Tensor, first: Tensor | None, last: Tensor | None
) -> Tensor:
    """Fills `edges` and `last`, and returns each segment's first state, or going backward its gradient."""
    key, value, solves = scan.spec.key_dim, scan.spec.value_dim, scan.spec.solves
    backward = scan.do is not None
    scan.summarise(edges[:-1] if backward else edges[1:])
    transitions = forward_edges[1:, ..., value : value + (key if solves else 1)].flatten(1, 2)
    states = edges[..., :value].flatten(1, 2).unbind()
    if backward:
        states, steps = states[::-1], (transitions.mT if solves else transitions).unbind()[::-1]
    else:
        steps = transitions.unbind()
    if first is None:
        states[0].zero_()
    else:
        states[0].copy_(first.flatten(0, 1))
    # From nothing, the first segment's summary is complete. Nobody may want the last one's.
    for index in range(first is None, len(steps) - (last is None)):
        (Tensor.baddbmm_ if solves else Tensor.addcmul_)(states[index + 1], steps[index], states[index])
    if last is not None:
        last.flatten(0, 1).copy_(states[-1])
    return edges[1:] if backward else edges[:-1]
