"""The checks and the dispatch that the norms in `rms`, `layer` and `l2` share."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.amax import empty_amax, note_amax
from ...runtime.device import KERNEL_DTYPES, uses_kernels
from ...runtime.rows import check_shape
from ...runtime.torch_private import direct_apply
from .autograd import NormFunction
from .reference import Inputs, Kind, reference

_apply_directly = direct_apply(NormFunction)


def check_arguments(op: str, inputs: Inputs, kind: Kind) -> None:
    x, residual, weight, bias, gate = inputs
    shape = x.shape
    if not shape:
        raise ValueError(f"{op}: expected at least one dimension, but got a scalar")
    for name, tensor in (("residual", residual), ("gate", gate), ("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_shape(op, name, tensor, shape[-1:] if name in ("weight", "bias") else shape)
    if shape[-1] % kind.groups:
        raise ValueError(f"{op}: a row of {shape[-1]} cannot be split into {kind.groups} equal groups")
    if not kind.eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, but got {kind.eps}")


def normalise(op: str, inputs: Inputs, kind: Kind, dtype: torch.dtype | None, amax: Any = None) -> Any:
    """The normalised tensor, or that and the sum where there is a residual."""
    check_arguments(op, inputs, kind)
    x = inputs.x
    if dtype is None:
        dtype = x.dtype
    elif dtype not in KERNEL_DTYPES and dtype != x.dtype:
        raise TypeError(f"{op}: output_dtype must be float32, bfloat16 or float16, but got {dtype}")
    if x.ndim == 4 and x.stride(1) < x.stride(2) and inputs.residual is None and inputs.gate is None:
        # Attention's heads come transposed. In memory order they are rows, and need no copy.
        return normalise(op, Inputs(x.transpose(1, 2), *inputs[1:]), kind, dtype, amax).transpose(1, 2)
    apply = NormFunction.apply if torch.compiler.is_compiling() else _apply_directly
    run = apply if uses_kernels(op, *inputs) else reference
    return run(*inputs, kind, dtype, amax)


def grouped_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    groups: int,
    eps: float,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMSNorm of each of a row's `groups` equal shares. `weight` spans the whole row."""
    return normalise("a norm", Inputs(x, None, weight), Kind(eps, zero_centered, groups=groups), output_dtype)


def norm_with_amax(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    subtracts_mean: bool,
    eps: float,
    zero_centered: bool,
    output_dtype: torch.dtype | None,
) -> Tensor:
    """RMSNorm or LayerNorm, for an output that will be cast to fp8. The device must run the kernels."""
    kind, amax = Kind(eps, zero_centered, subtracts_mean), empty_amax(x)
    y = normalise("a norm", Inputs(x, None, weight, bias), kind, output_dtype, amax)
    note_amax(y, amax)
    return y
