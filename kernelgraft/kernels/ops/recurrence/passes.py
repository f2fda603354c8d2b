"""The stages in order, for the forward pass and for the backward pass."""

import torch
from torch import Tensor

from ...runtime.launch import opaque
from ...runtime.rows import dense
from . import channels
from .gradients import gradients
from .layout import Prepared, Scanned, sizes_of
from .prepare import prepare
from .scan import Scan
from .segments import join


def _of_one_segment(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.float().contiguous()[None]


@opaque("factors", "attention", "inverse", "overlap", "edges", "o", "final")
def recurrence_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    initial: Tensor | None,
    starts: Tensor | None,
    factors: Tensor,
    attention: Tensor,
    inverse: Tensor | None,
    overlap: Tensor | None,
    edges: Tensor | None,
    o: Tensor,
    final: Tensor,
    scale: float,
    normalize: bool,
) -> None:
    sizes, prepared = sizes_of(k, v, factors.shape[2]), Prepared(factors, attention, inverse, overlap)
    gates = channels.with_masks(g, sizes.chunk)
    prepare(q, k, gates, beta, starts, prepared, scale, normalize, sizes)
    decayed = None if overlap is None else channels.decayed(q, k, gates, starts, sizes)
    scan = Scan(q, k, v, dense(skip), decayed, prepared, sizes, backward=False)
    if edges is None:
        scan.run(_of_one_segment(initial), final[None], o)
    else:
        scan.run(join(scan, edges, edges, initial, final), out=o)


@opaque("dq", "dk", "dv", "dg", "dbeta", "dskips", "dinitial")
def recurrence_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    skip: Tensor | None,
    initial: Tensor | None,
    starts: Tensor | None,
    factors: Tensor,
    attention: Tensor,
    inverse: Tensor | None,
    overlap: Tensor | None,
    edges: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dg: Tensor,
    dbeta: Tensor,
    dskips: Tensor | None,
    dinitial: Tensor | None,
    normalize: bool,
) -> None:
    """`g` is given where each channel has its own. `dinitial` is float32."""
    sizes, prepared = sizes_of(k, v, factors.shape[2]), Prepared(factors, attention, inverse, overlap)
    gates = None if g is None else channels.with_masks(g, sizes.chunk)
    decayed = None if gates is None else channels.decayed(q, k, gates, starts, sizes)
    states, updates = (k.new_empty((len(factors), sizes.values, n)) for n in (sizes.keys, sizes.chunk))
    scanned = Scanned(states, updates, torch.empty_like(states), torch.empty_like(updates))

    scan = Scan(q, k, v, dense(skip), decayed, prepared, sizes, backward=False)
    scan.run(_of_one_segment(initial) if edges is None else edges[:-1], states=states, updates=updates)
    scan = scan._replace(source=do, backward=True)
    if edges is None:
        first, last = _of_one_segment(dfinal), _of_one_segment(dinitial)
    else:
        dedges = edges.new_empty((*edges.shape[:-1], sizes.value))
        first, last = join(scan, dedges, edges, dfinal, dinitial), None
    scan.run(first, last, dv, scanned.dstates, scanned.drests)
    del scan, decayed
    gradients(
        q, k, v, gates, starts, prepared, do, scanned,
        dq=dq, dk=dk, dg=dg, dbeta=dbeta, dskips=dskips, normalize=normalize, sizes=sizes,
    )  # fmt: skip
