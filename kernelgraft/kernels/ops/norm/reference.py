"""What tells the norms apart, and their formula in plain PyTorch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import upcast


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    gate: Tensor | None = None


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
    x: Tensor, residual: Any, weight: Any, bias: Any, gate: Any, kind: Kind, dtype: torch.dtype, *_: Any
) -> Any:
    """The normalised tensor, or that and the sum where there is a residual. Only `x` is never None."""
    summed = x if residual is None else x + residual
    x = upcast(summed)
    if gate is not None:
        gate = F.silu(upcast(gate)) if kind.silu else upcast(gate).sigmoid()
        if kind.gate_first:
            x, gate = x * gate, None
    x = x.unflatten(-1, (kind.groups, x.shape[-1] // kind.groups))
    if kind.subtracts_mean:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt((x * x).sum(-1, keepdim=True) / (x.shape[-1] if kind.averages else 1) + kind.eps)
    y = y.flatten(-2)
    if weight is not None:
        y = y * (upcast(weight) + kind.zero_centered)
    if gate is not None:
        y = y * gate
    # Contiguous as the kernel's and `F.layer_norm`'s, since models take views of it.
    y = (y if bias is None else y + bias).to(dtype).contiguous()
    return y if residual is None else (y, summed)
