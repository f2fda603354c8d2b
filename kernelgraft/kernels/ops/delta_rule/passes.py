"""The stages in order, for the forward pass and for the backward pass."""

from functools import partial

import torch
from torch import Tensor

from ...runtime.device import allows_tf32
from ...runtime.launch import opaque
from .gradients import Scanned, gradients
from .layout import Sizes, sizes_of
from .prepare import prepare
from .scan import scan


def _sizes(k: Tensor, v: Tensor, factors: Tensor) -> Sizes:
    depth = 1 if k.dtype != torch.float32 else 2 if allows_tf32(k) else 3
    return sizes_of(k, v, factors.shape[2], depth)


@opaque("factors", "matrices", "o", "final")
def delta_rule_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    starts: Tensor | None,
    factors: Tensor,
    matrices: Tensor,
    o: Tensor,
    final: Tensor,
    scale: float,
    normalize: bool,
) -> None:
    sizes = _sizes(k, v, factors)
    prepare(q, k, g, beta, starts, factors, matrices, scale, normalize, sizes)
    scan(q, k, v, factors, matrices, sizes, backward=False, first=initial, last=final, out=o)


@opaque("dq", "dk", "dv", "dg", "dbeta", "dinitial")
def delta_rule_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial: Tensor | None,
    starts: Tensor | None,
    factors: Tensor,
    matrices: Tensor,
    do: Tensor,
    dfinal: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dg: Tensor | None,
    dbeta: Tensor | None,
    dinitial: Tensor | None,
    normalize: bool,
) -> None:
    """dq, dk, dg and dbeta share most of their work, and come all together or not at all."""
    sizes = _sizes(k, v, factors)
    scan_back = partial(
        scan, q, k, do, factors, matrices, sizes, backward=True, first=dfinal, last=dinitial, out=dv
    )
    if dq is None or dk is None or dg is None or dbeta is None:
        return scan_back()
    states, updates = (
        k.new_empty((len(factors), sizes.values, width)) for width in (sizes.keys, sizes.chunk)
    )
    dstates, drests = torch.empty_like(states), torch.empty_like(updates)
    scan(q, k, v, factors, matrices, sizes, backward=False, first=initial, states=states, updates=updates)
    scan_back(states=dstates, updates=drests)
    scanned = Scanned(states, updates, dstates, drests)
    gradients(
        q,
        k,
        v,
        starts,
        factors,
        do,
        scanned,
        dq=dq,
        dk=dk,
        dg=dg,
        dbeta=dbeta,
        normalize=normalize,
        sizes=sizes,
    )
