"""What tells the norms apart, and their formula in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import widened


class Kind(NamedTuple):
    eps: float
    zero_centered: bool = False
    subtracts_mean: bool = False
    # False for the L2 norm, which sums the squares.
    averages: bool = True
    # Equal shares of a row, each with sums of its own.
    groups: int = 1
    # Whether the gate's activation is SiLU or the sigmoid, and whether it meets the input or the output.
    silu: bool = True
    gate_first: bool = False


def reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, kind: Kind
) -> Tensor:
    x = widened(x)
    if gate is not None:
        gate = F.silu(widened(gate)) if kind.silu else widened(gate).sigmoid()
        if kind.gate_first:
            x, gate = x * gate, None
    x = x.unflatten(-1, (kind.groups, x.shape[-1] // kind.groups))
    if kind.subtracts_mean:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt((x * x).sum(-1, keepdim=True) / (x.shape[-1] if kind.averages else 1) + kind.eps)
    y = y.flatten(-2)
    if weight is not None:
        y = y * (widened(weight) + kind.zero_centered)
    if gate is not None:
        y = y * gate
    return y if bias is None else y + bias
