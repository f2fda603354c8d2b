"""The convolution in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from ...runtime.rows import upcast


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, silu: bool) -> Tensor:
    window = upcast(x)
    y = window * weight[:, -1]
    for j in range(2, weight.shape[1] + 1):
        window = F.pad(window, (0, 0, 1, 0))[:, :-1]
        if starts is not None:
            window = window.masked_fill(starts[..., None], 0)
        y = y + window * weight[:, -j]
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype)
