"""The backward pass of the activation, which also applies the router's weights and makes their gradient."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, locate_block, store, tile_rows
from ...runtime.launch import launch, opaque
from ...runtime.plan import Tuning, plan_tiles
from ..swiglu import NO_UP, Activation, load_inputs, output_and_gradients, store_gradients

BACKWARD = Tuning(tile_elements=1024, per_thread=8, max_block=256, live_tiles=16)
# For rows that someone else has activated.
UNCHANGED = Activation("identity", packing=NO_UP)


@triton.jit(do_not_specialize=["n_rows"])
def experts_activation_backward_kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, dhidden_ptr: tl.tensor, weights_ptr: tl.tensor,
    from_bias_ptr: tl.tensor, ends_ptr: tl.tensor, order_ptr: tl.tensor,
    dgate_ptr: tl.tensor, dup_ptr: tl.tensor, weighted_ptr: tl.tensor, dweights_ptr: tl.tensor,
    n_rows: tl.tensor, limit: tl.tensor, slope: tl.tensor, shift: tl.tensor,
    FUNCTION: tl.constexpr, PAIRED: tl.constexpr, EXPERTS: tl.constexpr, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    # Nobody wrote the rows of no expert. They are read as zeros, and so get zeros.
    n_routed = tl.load(ends_ptr + EXPERTS - 1)
    for row_tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(row_tile, ROWS)
        choices = tl.load(order_ptr + rows, mask=rows < n_rows, other=0)
        weights = load(weights_ptr + choices, rows < n_routed)[:, None]
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        for block in range(blocks):
            tile = row_tile * blocks + block
            own, columns, mask = locate_block(tile, n_rows, WIDTH, ROWS, BLOCK)
            gate, up = load_inputs(
                gate_ptr, STRIDE, up_ptr, STRIDE, tile, n_routed, WIDTH, PAIRED, ROWS, BLOCK
            )
            dhidden = load(dhidden_ptr + own * WIDTH + columns, mask & (own < n_routed))
            hidden, dgate, dup = output_and_gradients(
                gate, up, dhidden * weights, limit, slope, shift, FUNCTION
            )
            products += dhidden * hidden
            if weighted_ptr is not None:
                store(weighted_ptr + own * WIDTH + columns, hidden * weights, mask)
            store_gradients(
                dgate_ptr, STRIDE, dup_ptr, STRIDE, dgate, dup, tile, n_rows, WIDTH, PAIRED, ROWS, BLOCK
            )
        if dweights_ptr is not None:
            dweights = tl.sum(products, 1)
            if from_bias_ptr is not None:
                dweights += load(from_bias_ptr + rows, rows < n_routed)
            store(dweights_ptr + choices, dweights, rows < n_rows)


@opaque("dx", "weighted", "dweights")
def experts_activation_backward(
    x: Tensor, dhidden: Tensor, weights: Tensor, from_bias: Tensor | None, ends: Tensor, order: Tensor,
    dx: Tensor | None, weighted: Tensor | None, dweights: Tensor | None, how: Activation,
) -> None:  # fmt: skip
    """With hidden = activation(x), and a `dhidden` that lacks the weights:

    weighted = weights · hidden,  dweights = dhidden · hidden + from_bias
    """
    n_rows, width = dhidden.shape
    plan = plan_tiles(describe(x.device), BACKWARD, width)
    launch(
        experts_activation_backward_kernel, plan.programs_for_rows(n_rows), plan.warps,
        *how.unpacked(x.contiguous(), None), dhidden.contiguous(), weights.contiguous(), from_bias,
        ends, order, *how.unpacked(dx, None), weighted, dweights, n_rows, **how.settings(None),
        EXPERTS=len(ends), STRIDE=x.shape[1], WIDTH=width, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip
