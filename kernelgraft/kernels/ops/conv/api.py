"""The convolution as a function and a module."""

import torch
from torch import Tensor, nn

from ...runtime.device import uses_kernels
from ...runtime.rows import check_document_starts, check_shape
from .autograd import ConvFunction
from .reference import reference

OP = "causal_conv1d"
# The window lives in registers.
MAX_TAPS = 8


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = True,
    document_starts: Tensor | None = None,
) -> Tensor:
    """Filter each channel of `x`, [batch, tokens, channels], with its row of `weight`, [channels, taps].

    The last tap meets the current token. `document_starts`, [batch, tokens], is True where a packed document
    begins, and no window reaches back across that.
    """
    if (
        x.ndim != 3
        or weight.ndim != 2
        or weight.shape[0] != x.shape[2]
        or not 1 <= weight.shape[1] <= MAX_TAPS
    ):
        raise ValueError(
            f"{OP}: expected x of shape [batch, tokens, channels] and weight of shape "
            f"[channels, 1 to {MAX_TAPS} taps], but got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    check_shape(OP, "bias", bias, weight.shape[:1])
    check_document_starts(OP, document_starts, x)
    run = ConvFunction.apply if uses_kernels(OP, x, weight, bias) else reference
    return run(x, weight, bias, document_starts, silu)


class CausalConv1d(nn.Module):
    """`causal_conv1d` as a module. It starts as `nn.Conv1d` does."""

    def __init__(
        self,
        channels: int,
        taps: int = 4,
        bias: bool = True,
        *,
        silu: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.silu = silu
        self.weight = nn.Parameter(torch.empty(channels, taps, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, *, document_starts: Tensor | None = None) -> Tensor:
        return causal_conv1d(x, self.weight, self.bias, silu=self.silu, document_starts=document_starts)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, taps={self.weight.shape[1]}, silu={self.silu}"
