"""The loss's options, and its formula in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import widened


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    chunk_size: int


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options) -> Tensor:
    """Per-token losses. Unlike the kernels, this holds all the logits."""
    logits = widened(F.linear(x, weight, bias))
    if options.logit_scale != 1:
        logits = logits * options.logit_scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    losses = F.cross_entropy(
        logits, target, ignore_index=options.ignore_index, reduction="none", label_smoothing=options.smoothing
    )
    if options.z_loss:
        losses = losses + options.z_loss * logits.logsumexp(-1).square() * (target != options.ignore_index)
    return losses
