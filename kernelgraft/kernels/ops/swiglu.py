"""SwiGLU and its relatives: y = f(min(gate, limit)) · (clamp(up, −limit, limit) + shift).

f is SiLU or a GELU. The limit, the shift and `up` itself are optional.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.amax import store_amax, update_amax
from ..runtime.device import uses_kernels
from ..runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ..runtime.jit import load, locate_block, store
from ..runtime.launch import opaque
from ..runtime.pointwise import launch_pointwise
from ..runtime.rows import check_shape, empty_rows, upcast
from .nonlinearities import IN_PYTORCH, IN_TRITON


def _clamp_passes_gradient_at_limit() -> bool:
    """Ask this PyTorch, since releases differ, and 16-bit values often land exactly on the limit."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        # Calling the node directly keeps the autograd engine's threads from starting at import.
        return bool(one.clamp(max=1.0).grad_fn(one.detach()))  # type: ignore[misc, operator]


GRADIENT_AT_LIMIT = tl.constexpr(_clamp_passes_gradient_at_limit())


# What a tensor holds that comes without `up`: gate and then up, the two in turns, or the gate alone.
HALVES, PAIRS, NO_UP = "halves", "pairs", "no up"


class Activation(NamedTuple):
    function: str = "silu"
    limit: float | None = None
    # With one, f(x) becomes f(slope · x) / slope.
    slope: float | None = None
    shift: float | None = None
    packing: str = HALVES

    def unpacked(self, gate: Any, up: Tensor | None) -> tuple[Any, Any]:
        """The gate and up, as the kernels take them. Those find pairs from where a row starts."""
        if gate is None or up is not None or self.packing == NO_UP:
            return gate, up
        half = gate.shape[-1] // 2
        if self.packing == PAIRS:
            # The launch would copy only the half of a row that it is shown.
            return gate.contiguous()[..., :half], None
        return gate[..., :half], gate[..., half:]

    def settings(self, up: Tensor | None) -> dict[str, Any]:
        numbers = {"limit": self.limit, "slope": self.slope, "shift": self.shift}
        paired = up is None and self.packing == PAIRS
        return numbers | {"FUNCTION": IN_TRITON[self.function], "PAIRED": paired}

    def empty_output(self, gate: Tensor, up: Tensor | None) -> Tensor:
        if up is not None:
            return empty_rows(gate, torch.promote_types(gate.dtype, up.dtype))
        return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // (1 if self.packing == NO_UP else 2)))


def reference(gate: Tensor, up: Tensor | None = None, *, how: Activation) -> Tensor:
    if up is None and how.packing != NO_UP:
        half = gate.shape[-1] // 2
        in_pairs = how.packing == PAIRS
        gate, up = (gate[..., ::2], gate[..., 1::2]) if in_pairs else (gate[..., :half], gate[..., half:])
    dtype = gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype)
    gate = upcast(gate) if how.limit is None else upcast(gate).clamp(max=how.limit)
    function = IN_PYTORCH[how.function]
    y = function(gate) if how.slope is None else function(gate * how.slope) / how.slope
    if up is not None:
        up = upcast(up) if how.limit is None else upcast(up).clamp(-how.limit, how.limit)
        y = y * (up if how.shift is None else up + how.shift)
    return y.to(dtype)


@triton.jit
def load_inputs(
    gate_ptr: tl.tensor, gate_stride: tl.tensor, up_ptr: tl.tensor, up_stride: tl.tensor,
    tile: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    PAIRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if PAIRED:
        rows, columns, mask = locate_block(tile, n_rows, 2 * width, ROWS, 2 * BLOCK)
        return tl.split(tl.reshape(load(gate_ptr + rows * gate_stride + columns, mask), (ROWS, BLOCK, 2)))
    else:
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        gate = load(gate_ptr + rows * gate_stride + columns, mask)
        if up_ptr is None:
            return gate, tl.full((ROWS, BLOCK), 1.0, tl.float32)
        else:
            return gate, load(up_ptr + rows * up_stride + columns, mask)


@triton.jit
def output_and_gradients(
    gate: tl.tensor, up: tl.tensor, dy: tl.tensor,
    limit: tl.tensor, slope: tl.tensor, shift: tl.tensor, FUNCTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A forward pass takes the output alone, and the compiler drops the rest."""
    if limit is not None:
        gate_cut = gate > limit if GRADIENT_AT_LIMIT else gate >= limit
        up_cut = tl.abs(up) > limit if GRADIENT_AT_LIMIT else tl.abs(up) >= limit
        # Comparisons keep a NaN, where minimum and maximum would drop it.
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        gate = tl.where(gate > limit, limit, gate)
    if shift is not None:
        up += shift
    activated, derivative = FUNCTION(gate if slope is None else gate * slope)
    if slope is not None:
        activated *= 1.0 / slope
    dgate = dy * up * derivative
    dup = dy * activated
    if limit is not None:
        dgate = tl.where(gate_cut, 0.0, dgate)
        dup = tl.where(up_cut, 0.0, dup)
    return activated * up, dgate, dup


@triton.jit
def store_gradients(
    dgate_ptr: tl.tensor, dgate_stride: tl.tensor, dup_ptr: tl.tensor, dup_stride: tl.tensor,
    dgate: tl.tensor, dup: tl.tensor, tile: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    PAIRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
    if dgate_ptr is not None:
        if PAIRED:
            _, pairs, in_range = locate_block(tile, n_rows, 2 * width, ROWS, 2 * BLOCK)
            both = tl.reshape(tl.join(dgate, dup), (ROWS, 2 * BLOCK))
            store(dgate_ptr + rows * dgate_stride + pairs, both, in_range)
        else:
            store(dgate_ptr + rows * dgate_stride + columns, dgate, mask)
    if dup_ptr is not None:
        store(dup_ptr + rows * dup_stride + columns, dup, mask)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def swiglu_forward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    up_ptr: tl.tensor, up_stride: tl.tensor,
    y_ptr: tl.tensor, y_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, amax_ptr: tl.tensor,
    limit: tl.tensor, slope: tl.tensor, shift: tl.tensor,
    FUNCTION: tl.constexpr, PAIRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        gate, up = load_inputs(
            gate_ptr, gate_stride, up_ptr, up_stride, tile, n_rows, width, PAIRED, ROWS, BLOCK
        )
        y = output_and_gradients(gate, up, up, limit, slope, shift, FUNCTION)[0]
        store(y_ptr + rows * y_stride + columns, y, mask)
        if amax_ptr is not None:
            amax = update_amax(amax, y, mask)
    if amax_ptr is not None:
        store_amax(amax_ptr, amax, y_ptr.dtype.element_ty)


@triton.jit(do_not_specialize=["n_rows", "n_tiles"])
def swiglu_backward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.tensor,
    up_ptr: tl.tensor, up_stride: tl.tensor,
    dy_ptr: tl.tensor, dy_stride: tl.tensor,
    dgate_ptr: tl.tensor, dgate_stride: tl.tensor,
    dup_ptr: tl.tensor, dup_stride: tl.tensor,
    y_ptr: tl.tensor, y_stride: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, n_tiles: tl.tensor, amax_ptr: tl.tensor,
    limit: tl.tensor, slope: tl.tensor, shift: tl.tensor,
    FUNCTION: tl.constexpr, PAIRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    gate_amax, up_amax = tl.zeros((ROWS, BLOCK), tl.int32), tl.zeros((ROWS, BLOCK), tl.int32)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        rows, columns, mask = locate_block(tile, n_rows, width, ROWS, BLOCK)
        gate, up = load_inputs(
            gate_ptr, gate_stride, up_ptr, up_stride, tile, n_rows, width, PAIRED, ROWS, BLOCK
        )
        dy = load(dy_ptr + rows * dy_stride + columns, mask)
        y, dgate, dup = output_and_gradients(gate, up, dy, limit, slope, shift, FUNCTION)
        if y_ptr is not None:
            store(y_ptr + rows * y_stride + columns, y, mask)
        store_gradients(
            dgate_ptr, dgate_stride, dup_ptr, dup_stride, dgate, dup, tile, n_rows, width, PAIRED, ROWS, BLOCK
        )
        if amax_ptr is not None:
            gate_amax = update_amax(gate_amax, dgate, mask)
            if PAIRED or dup_ptr is not None:
                up_amax = update_amax(up_amax, dup, mask)
    if amax_ptr is not None:
        store_amax(amax_ptr, gate_amax, dgate_ptr.dtype.element_ty)
        store_amax(amax_ptr + tl.num_programs(0), up_amax, dgate_ptr.dtype.element_ty)


@opaque("y", "amax")
def swiglu_forward(gate: Tensor, up: Tensor | None, how: Activation, y: Tensor, amax: Tensor | None) -> None:
    launch_pointwise(swiglu_forward_kernel, *how.unpacked(gate, up), y, amax=(amax,), **how.settings(up))


@opaque("dgate", "dup", "y", "amax")
def swiglu_backward(
    gate: Tensor,
    up: Tensor | None,
    how: Activation,
    dy: Tensor,
    dgate: Tensor | None,
    dup: Tensor | None,
    y: Tensor | None,
    amax: Tensor | None,
) -> None:
    """Fill the gradients, and `y` with the output again. `amax` has two rows: the gate's and up's."""
    inputs = how.unpacked(gate, up)
    gradients = how.unpacked(dgate, None) if up is None else (dgate, dup)
    launch_pointwise(swiglu_backward_kernel, *inputs, dy, *gradients, y, amax=(amax,), **how.settings(up))


class SwiGLUFunction(OpFunction):
    reference = staticmethod(lambda gate, up, how: reference(gate, up, how=how))
    info = OpInfo("the activation", "activation")

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, how: Activation) -> Tensor:
        y = how.empty_output(gate, up)
        swiglu_forward(gate, up, how, y, None)
        ctx.save_for_backward(gate, up)
        ctx.how, ctx.materialize_grads = how, False
        return y

    @staticmethod
    @checked_backward("swiglu")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        gate, up = ctx.saved_tensors
        dgate = empty_rows(gate) if ctx.needs_input_grad[0] else None
        dup = empty_rows(up) if ctx.needs_input_grad[1] else None
        swiglu_backward(gate, up, ctx.how, dy, dgate, dup, None, None)
        return dgate, dup


def activate(gate: Tensor, up: Tensor | None = None, *, how: Activation) -> Tensor:
    if gate.ndim == 0:
        raise ValueError("swiglu: expected at least one dimension, but got a scalar")
    check_shape("swiglu", "up", up, gate.shape)
    if up is None and how.packing != NO_UP and gate.shape[-1] % 2:
        raise ValueError(f"swiglu: cannot split a last dimension of {gate.shape[-1]} into two halves")
    if how.limit is not None and not how.limit > 0:
        raise ValueError(f"swiglu: the limit must be positive, but got {how.limit}")
    if not uses_kernels("swiglu", gate, up):
        return reference(gate, up, how=how)
    return SwiGLUFunction.apply(gate, up, how)


def swiglu(gate: Tensor, up: Tensor | None = None, *, limit: float | None = None) -> Tensor:
    """silu(gate) · up. Without `up`, the last dimension of `gate` holds the gate and then the up half.

    `limit` caps the gate from above and `up` from both sides first.
    """
    return activate(gate, up, how=Activation(limit=None if limit is None else float(limit)))


class SwiGLU(nn.Module):
    """`swiglu` as a module."""

    def __init__(self, limit: float | None = None) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(gate, up, limit=self.limit)

    def extra_repr(self) -> str:
        return f"limit={self.limit}"
