"""L2 norm."""

import torch
from torch import Tensor, nn

from .api import normalise
from .reference import Inputs, Kind


def l2_norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """x / √(sum(x²) + eps) over the last dimension."""
    return normalise("l2_norm", Inputs(x), Kind(eps, averages=False), output_dtype)


class L2Norm(nn.Module):
    """`l2_norm` as a module."""

    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.output_dtype = output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2_norm(x, self.eps, self.output_dtype)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
