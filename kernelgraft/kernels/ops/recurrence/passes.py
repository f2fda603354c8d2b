"""The stages in order, for the forward pass and for the backward pass."""

import torch
from torch import Tensor

from ...runtime.launch import opaque
from . import channels
from .gradients import gradients
from .layout import InputGradients, Inputs, Prepared, Scanned, spec_of
from .prepare import prepare
from .scan import Scan
from .segments import join


def _of_one_segment(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.float().contiguous()[None]


@opaque("prepared", "edges", "o", "final")
def recurrence_forward(
    inputs: Inputs, g: Tensor, beta: Tensor, prepared: Prepared, edges: Tensor | None,
    o: Tensor, final: Tensor, scale: float, normalize: bool,
) -> None:  # fmt: skip
    spec, slots = spec_of(inputs, prepared), len(prepared.factors)
    gates = channels.with_masks(g, spec)
    prepare(inputs, gates, beta, prepared, scale, normalize, spec)
    decayed = channels.decayed(inputs, gates, slots, spec) if spec.by_channel else None
    scan = Scan(inputs, decayed, prepared, spec)
    if edges is None:
        scan.run(_of_one_segment(inputs.initial), final[None], o)
    else:
        scan.run(join(scan, edges, edges, inputs.initial, final), None, o)


@opaque("out")
def recurrence_backward(
    inputs: Inputs, g: Tensor | None, prepared: Prepared, edges: Tensor | None,
    do: Tensor, dfinal: Tensor | None, out: InputGradients, normalize: bool,
) -> None:  # fmt: skip
    """Fill `out`. `g` is given where each channel has its own."""
    spec, slots = spec_of(inputs, prepared), len(prepared.factors)
    gates = None if g is None else channels.with_masks(g, spec)
    decayed = None if gates is None else channels.decayed(inputs, gates, slots, spec)
    states = inputs.k.new_empty((slots, spec.padded_value, spec.padded_key))
    updates = inputs.k.new_empty((slots, spec.padded_value, spec.chunk))
    scanned = Scanned(states, updates, torch.empty_like(states), torch.empty_like(updates))

    scan = Scan(inputs, decayed, prepared, spec)
    scan.run(_of_one_segment(inputs.initial) if edges is None else edges[:-1], None, states, updates)
    scan = scan._replace(do=do)
    if edges is None:
        first, last = _of_one_segment(dfinal), _of_one_segment(out.dinitial)
    else:
        dedges = edges.new_empty((*edges.shape[:-1], spec.value_dim))
        first, last = join(scan, dedges, edges, dfinal, out.dinitial), None
    scan.run(first, last, out.dv, scanned.dstates, scanned.drests)
    del scan, decayed
    gradients(inputs, gates, prepared, do, scanned, out, normalize, spec)
