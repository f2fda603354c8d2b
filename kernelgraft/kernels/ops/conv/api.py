"""The convolution as a function and a module, with its reference and autograd glue."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.device import uses_kernels
from ...runtime.launch import refuse_double_backward
from ...runtime.rows import check_document_starts, check_shape, empty_rows, widened
from .kernels import conv_backward, conv_forward

OP = "causal_conv1d"
# The window lives in registers.
MAX_TAPS = 8


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, silu: bool) -> Tensor:
    window = widened(x)
    y = window * weight[:, -1]
    for j in range(2, weight.shape[1] + 1):
        window = F.pad(window, (0, 0, 1, 0))[:, :-1]
        if starts is not None:
            window = window.masked_fill(starts[..., None], 0)
        y = y + window * weight[:, -j]
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype)


class ConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, silu: bool
    ) -> Tensor:
        y = empty_rows(x)
        conv_forward(x, weight, bias, starts, y, silu)
        ctx.save_for_backward(x, weight, bias, starts)
        ctx.silu = silu
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(OP)
        x, weight, bias, starts = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        (width, taps), sums = weight.shape, None
        dx = empty_rows(x) if needs_dx else None
        if needs_dweight or needs_dbias:
            sums = x.new_empty((taps + int(needs_dbias), width), dtype=torch.float32)
        conv_backward(x, weight, bias, starts, dy, dx, sums, ctx.silu)
        if sums is None:
            return dx, None, None, None, None
        dweight = empty_rows(weight).copy_(sums[:taps].T) if needs_dweight else None
        return dx, dweight, sums[taps] if needs_dbias else None, None, None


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
    if uses_kernels(OP, x, weight, bias):
        return ConvFunction.apply(x, weight, bias, document_starts, silu)
    return reference(x, weight, bias, document_starts, silu)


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
