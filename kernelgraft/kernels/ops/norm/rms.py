"""RMSNorm: alone, fused with a residual add, and gated."""

from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.fp8 import FORMATS
from .api import normalise
from .reference import Inputs, Kind
from .serving import Scale, serve

# What `torch.nn.functional.rms_norm` uses when it is given none: the epsilon of the dtype it computes in.
DEFAULT_EPS = torch.finfo(torch.float32).eps


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
    input_scale: Scale = None,
    output_scale: Scale = None,
    out: Tensor | None = None,
) -> Tensor:
    """x / √(mean(x²) + eps) over the last dimension, times `weight`, or 1 + `weight` if `zero_centered`.

    These are for serving, and have no gradient: `input_scale` multiplies `x` first; `output_scale` divides
    the result, which is then clamped to its dtype's finite range; `output_dtype` may be an fp8 dtype, which
    is clamped too; and `out` receives the result. A scale is a number or a one-element tensor beside `x`.
    """
    inputs, kind = Inputs(x, None, weight), Kind(DEFAULT_EPS if eps is None else eps, zero_centered)
    if input_scale is None and output_scale is None and out is None and output_dtype not in FORMATS:
        return normalise("rms_norm", inputs, kind, output_dtype)
    return serve("rms_norm", inputs, kind, output_dtype, input_scale, output_scale, out, False)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
    input_scale: Scale = None,
    output_scale: Scale = None,
    out: Tensor | None = None,
    update_residual: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass.

    The first has the dtype of `x` unless `output_dtype` is given, so a float32 residual stream can feed
    16-bit layers.

    It has `rms_norm`'s options for serving, where `input_scale` applies to `x` alone, and one more:
    `update_residual` writes the sum into `residual`. They have no gradient.
    """
    inputs, kind = Inputs(x, residual, weight), Kind(DEFAULT_EPS if eps is None else eps, zero_centered)
    unscaled = input_scale is None and output_scale is None
    if unscaled and out is None and not update_residual and output_dtype not in FORMATS:
        return normalise("add_rms_norm", inputs, kind, output_dtype)
    return serve("add_rms_norm", inputs, kind, output_dtype, input_scale, output_scale, out, update_residual)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
    activation: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
) -> Tensor:
    """`rms_norm(x)` times the `activation` of `gate`, which is "silu" or "sigmoid", in one pass.

    With `gate_first`, the product is normalised instead, as in Mamba-2. `groups` cuts a row into equal shares
    that are each normalised alone. `weight` spans the whole row all the same.
    """
    op, eps = "gated_rms_norm", DEFAULT_EPS if eps is None else eps
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"{op}: activation must be 'silu' or 'sigmoid', but got {activation!r}")
    if type(groups) is not int or groups < 1:
        raise ValueError(f"{op}: groups must be a positive integer, but got {groups!r}")
    first = bool(gate_first) and gate is not None
    kind = Kind(eps, zero_centered, groups=groups, silu=activation == "silu", gate_first=first)
    return normalise(op, Inputs(x, weight=weight, gate=gate), kind, output_dtype)


class NormModule(nn.Module):
    """A norm's width, epsilon and optional weight, which starts as the identity."""

    def __init__(
        self,
        width: int,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        zero_centered: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width = width
        self.eps = DEFAULT_EPS if eps is None else eps
        self.zero_centered = zero_centered
        self.weight: nn.Parameter | None
        weight = nn.Parameter(torch.empty(width, device=device, dtype=dtype)) if elementwise_affine else None
        self.register_parameter("weight", weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, float(name == "weight" and not self.zero_centered))

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}, zero_centered={self.zero_centered}"


class RMSNorm(NormModule):
    """`rms_norm` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered)


class AddRMSNorm(NormModule):
    """`add_rms_norm` as a module."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, residual, self.weight, self.eps, zero_centered=self.zero_centered)


class GatedRMSNorm(NormModule):
    """`gated_rms_norm` as a module."""

    # A module that was pickled before it had these finds them here.
    activation, gate_first, groups = "silu", False, 1

    def __init__(
        self,
        width: int,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        zero_centered: bool = False,
        activation: str = "silu",
        gate_first: bool = False,
        groups: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            width, eps, elementwise_affine, zero_centered=zero_centered, device=device, dtype=dtype
        )
        self.activation, self.gate_first, self.groups = activation, gate_first, groups

    def _gating(self) -> dict[str, Any]:
        return {"activation": self.activation, "gate_first": self.gate_first, "groups": self.groups}

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(
            x, gate, self.weight, self.eps, zero_centered=self.zero_centered, **self._gating()
        )

    def extra_repr(self) -> str:
        return ", ".join(
            [super().extra_repr(), *(f"{name}={value}" for name, value in self._gating().items())]
        )
