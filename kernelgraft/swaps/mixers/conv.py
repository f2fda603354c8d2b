"""What runs in place of upstream's two helpers for a mixer's convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.fallbacks import unsupported_tensor
from ...graft.records import note_fallback
from ...graft.swap import Forward
from ...kernels import causal_conv1d
from ...kernels.ops.conv.reference import reference
from .documents import STARTS

# What every mixer's fallbacks are counted under.
KERNEL = "convolution and recurrence"


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    """The causal convolution of `x`: [batch, channels, tokens], of which the first may be from a cache."""
    x, starts, silu = x.mT, kwargs.get(STARTS), activation is not None
    if starts is not None and starts.shape[1] != x.shape[1]:
        starts = F.pad(starts, (x.shape[1] - starts.shape[1], 0))
    fallback = unsupported_tensor(x, weight, bias)
    if fallback is None:
        return causal_conv1d(x, weight, bias, silu=silu, document_starts=starts).mT
    note_fallback(KERNEL, fallback)
    return reference(x, weight, bias, starts, silu).mT


def convolve_next(x: Tensor, earlier: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The convolution while decoding. It also updates `earlier`, the cache's window."""
    tokens, kept = torch.cat((earlier.mT, x.mT), 1).mT, earlier.shape[2]
    earlier.copy_(tokens[..., -kept:])
    return convolve(tokens, *args, **kwargs)[..., kept:].to(x.dtype)


CONVOLUTIONS: dict[str, Forward] = {"causal_conv1d_fn": convolve, "causal_conv1d_update": convolve_next}
