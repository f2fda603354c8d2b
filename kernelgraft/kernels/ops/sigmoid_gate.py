"""An output gate: y = x · sigmoid(gate)."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.device import uses_kernels
from ..runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ..runtime.jit import load, locate_block, sigmoid, store
from ..runtime.launch import opaque
from ..runtime.pointwise import launch_pointwise
from ..runtime.rows import check_shape, empty_rows, upcast


def reference(x: Tensor, gate: Tensor) -> Tensor:
    return (x * upcast(gate).sigmoid()).to(torch.promote_types(x.dtype, gate.dtype))


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def sigmoid_gate_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, gate_ptr: tl.tensor, gate_stride: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor, out_ptr: tl.tensor, out_stride: tl.tensor,
    dgate_ptr: tl.tensor, dgate_stride: tl.tensor, n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The gradient of x is dy through the same gate, so `out` is y, or dx where there is a dy.
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        sigmoid_of_gate = sigmoid(load(gate_ptr + rows * gate_stride + columns, mask))
        x = load(x_ptr + rows * x_stride + columns, mask)
        passed = sigmoid_of_gate * (x if dy_ptr is None else load(dy_ptr + rows * dy_stride + columns, mask))
        if out_ptr is not None:
            store(out_ptr + rows * out_stride + columns, passed, mask)
        if dgate_ptr is not None:
            store(dgate_ptr + rows * dgate_stride + columns, passed * x * (1.0 - sigmoid_of_gate), mask)


@opaque("out", "dgate")
def sigmoid_gate_pass(
    x: Tensor, gate: Tensor, dy: Tensor | None, out: Tensor | None, dgate: Tensor | None
) -> None:
    launch_pointwise(sigmoid_gate_kernel, x, gate, dy, out, dgate)


class SigmoidGateFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("the output gate", "activation")

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        y = empty_rows(x, torch.promote_types(x.dtype, gate.dtype))
        sigmoid_gate_pass(x, gate, None, y, None)
        ctx.save_for_backward(x, gate)
        ctx.materialize_grads = False
        return y

    @staticmethod
    @checked_backward("sigmoid_gate")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, gate = ctx.saved_tensors
        dx = empty_rows(x) if ctx.needs_input_grad[0] else None
        dgate = empty_rows(gate) if ctx.needs_input_grad[1] else None
        sigmoid_gate_pass(x, gate, dy, dx, dgate)
        return dx, dgate


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """`x` · sigmoid(`gate`), for two tensors of one shape."""
    if x.ndim == 0:
        raise ValueError("sigmoid_gate: expected at least one dimension, but got a scalar")
    check_shape("sigmoid_gate", "gate", gate, x.shape)
    return SigmoidGateFunction.apply(x, gate) if uses_kernels("sigmoid_gate", x, gate) else reference(x, gate)


class SigmoidGate(nn.Module):
    """`sigmoid_gate` as a module."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return sigmoid_gate(x, gate)
