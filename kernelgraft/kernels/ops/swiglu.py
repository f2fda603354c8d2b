"""SwiGLU: y = silu(min(gate, limit)) · clamp(up, −limit, limit), where the limit is optional.

The kernels take the activation as a jit function, so that they serve any gated MLP.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.device import uses_kernels
from ..runtime.jit import load, locate_block, sigmoid, store
from ..runtime.launch import opaque, refuse_double_backward
from ..runtime.pointwise import launch_pointwise
from ..runtime.rows import check_shape, empty_rows, widened


def _clamp_passes_gradient_at_limit() -> bool:
    """PyTorch releases differ on this, and 16-bit values land exactly on the limit often."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        # Calling the node directly keeps the autograd engine's threads from starting at import.
        return bool(one.clamp(max=1.0).grad_fn(one.detach()))  # type: ignore[misc, operator]


GRADIENT_AT_LIMIT = tl.constexpr(_clamp_passes_gradient_at_limit())


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    half = gate.shape[-1] // 2
    return gate[..., :half], gate[..., half:]


def reference(gate: Tensor, up: Tensor | None = None, *, limit: float | None = None) -> Tensor:
    gate, up = _halves(gate, up)
    dtype = torch.promote_types(gate.dtype, up.dtype)
    gate, up = widened(gate), widened(up)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) * up).to(dtype)


@triton.jit
def silu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    s = sigmoid(x)
    return x * s, s * (1.0 + x * (1.0 - s))


class Activation(NamedTuple):
    """`function` is a jit function that returns its value and its derivative. `limit` is the clamp's."""

    function: Any
    limit: float | None = None

    def forward(self, gate: Tensor, up: Tensor, y: Tensor) -> None:
        launch_pointwise(swiglu_forward_kernel, gate, up, y, limit=self.limit, ACTIVATION=self.function)

    def backward(
        self, gate: Tensor, up: Tensor, dy: Tensor, dgate: Tensor | None, dup: Tensor | None, y: Tensor | None
    ) -> None:
        """`y`, if given, gets the forward pass's output again."""
        tensors = gate, up, dy, dgate, dup, y
        launch_pointwise(swiglu_backward_kernel, *tensors, limit=self.limit, ACTIVATION=self.function)


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Comparisons keep a NaN, where minimum and maximum would drop it.
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return tl.where(gate > limit, limit, gate), up


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def swiglu_forward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    up_ptr: tl.tensor, up_stride: tl.tensor,
    y_ptr: tl.tensor, y_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        gate = load(gate_ptr + rows * gate_stride + columns, mask)
        up = load(up_ptr + rows * up_stride + columns, mask)
        if limit is not None:
            gate, up = _clamped(gate, up, limit)
        activated, _ = ACTIVATION(gate)
        store(y_ptr + rows * y_stride + columns, activated * up, mask)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def swiglu_backward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    up_ptr: tl.tensor, up_stride: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor,
    dgate_ptr: tl.tensor, dgate_stride: tl.tensor,
    dup_ptr: tl.tensor, dup_stride: tl.tensor,
    y_ptr: tl.tensor, y_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        gate = load(gate_ptr + rows * gate_stride + columns, mask)
        up = load(up_ptr + rows * up_stride + columns, mask)
        dy = load(dy_ptr + rows * dy_stride + columns, mask)
        if limit is not None:
            gate_cut = gate > limit if GRADIENT_AT_LIMIT else gate >= limit
            up_cut = tl.abs(up) > limit if GRADIENT_AT_LIMIT else tl.abs(up) >= limit
            gate, up = _clamped(gate, up, limit)
        activated, derivative = ACTIVATION(gate)
        if y_ptr is not None:
            store(y_ptr + rows * y_stride + columns, activated * up, mask)
        dgate = dy * up * derivative
        dup = dy * activated
        if limit is not None:
            dgate = tl.where(gate_cut, 0.0, dgate)
            dup = tl.where(up_cut, 0.0, dup)
        if dgate_ptr is not None:
            store(dgate_ptr + rows * dgate_stride + columns, dgate, mask)
        if dup_ptr is not None:
            store(dup_ptr + rows * dup_stride + columns, dup, mask)


@opaque("y")
def swiglu_forward(gate: Tensor, up: Tensor | None, y: Tensor, limit: float | None) -> None:
    Activation(silu, limit).forward(*_halves(gate, up), y)


@opaque("dgate", "dup")
def swiglu_backward(
    gate: Tensor, up: Tensor | None, dy: Tensor, dgate: Tensor | None, dup: Tensor | None, limit: float | None
) -> None:
    if up is None and dgate is not None:
        dgate, dup = _halves(dgate, None)
    Activation(silu, limit).backward(*_halves(gate, up), dy, dgate, dup, None)


class SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, limit: float | None) -> Tensor:
        if up is None:
            y = gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
        else:
            y = empty_rows(gate, torch.promote_types(gate.dtype, up.dtype))
        swiglu_forward(gate, up, y, limit)
        ctx.save_for_backward(gate, up)
        ctx.limit, ctx.materialize_grads = limit, False
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("swiglu")
        if dy is None:
            return None, None, None
        gate, up = ctx.saved_tensors
        dgate = empty_rows(gate) if ctx.needs_input_grad[0] else None
        dup = empty_rows(up) if ctx.needs_input_grad[1] else None
        swiglu_backward(gate, up, dy, dgate, dup, ctx.limit)
        return dgate, dup, None


def swiglu(gate: Tensor, up: Tensor | None = None, *, limit: float | None = None) -> Tensor:
    """silu(gate) · up. Without `up`, the last dimension of `gate` holds the gate and then the up half.

    `limit` caps the gate from above and `up` from both sides first.
    """
    if gate.ndim == 0:
        raise ValueError("swiglu: expected at least one dimension, but got a scalar")
    check_shape("swiglu", "up", up, gate.shape)
    if up is None and gate.shape[-1] % 2:
        raise ValueError(f"swiglu: cannot split a last dimension of {gate.shape[-1]} into two halves")
    if limit is not None and not limit > 0:
        raise ValueError(f"swiglu: the limit must be positive, but got {limit}")
    if not uses_kernels("swiglu", gate, up):
        return reference(gate, up, limit=limit)
    return SwiGLUFunction.apply(gate, up, None if limit is None else float(limit))


class SwiGLU(nn.Module):
    """`swiglu` as a module."""

    def __init__(self, limit: float | None = None) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(gate, up, limit=self.limit)

    def extra_repr(self) -> str:
        return f"limit={self.limit}"
