"""LayerNorm, with an optional 1 + weight."""

import torch
from torch import Tensor, nn

from .api import normalise
from .reference import Inputs, Kind
from .rms import NormModule


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """LayerNorm over the last dimension. With `zero_centered` the gain is 1 + `weight`, as in Nemotron."""
    kind = Kind(eps, zero_centered, subtracts_mean=True)
    return normalise("layer_norm", Inputs(x, None, weight, bias), kind, output_dtype)


class LayerNorm(NormModule):
    """`layer_norm` as a module."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        zero_centered: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            width, eps, elementwise_affine, zero_centered=zero_centered, device=device, dtype=dtype
        )
        self.bias: nn.Parameter | None
        zeros = nn.Parameter(torch.zeros(width, device=device, dtype=dtype))
        self.register_parameter("bias", zeros if elementwise_affine and bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps, zero_centered=self.zero_centered)
