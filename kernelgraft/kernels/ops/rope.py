"""Rotary position embedding: y = x · cos + rotate(x) · sin on a slice of each head; the rest passes through.

`rotate` maps each pair (a, b) to (−b, a). A pair is (i, i + R/2) for a slice of R elements, or (2i, 2i + 1)
when interleaved. The backward pass is the transposed map, run by the same kernel.
"""

import functools
import math
from typing import Any, overload

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.device import KERNEL_DTYPES, Device, describe, uses_kernels
from ..runtime.jit import load, store
from ..runtime.launch import launch, opaque, refuse_double_backward
from ..runtime.plan import Tuning, ceil_div, plan_tiles, power_of_two
from ..runtime.rows import check_shape, widened

TUNING = Tuning(tile_elements=1024, per_thread=32)


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, start: int = 0) -> Tensor:
    """For `x` of shape [batch, heads, tokens, head size] and tables of shape [batch, tokens, R]."""
    x = widened(x)
    end = start + cos.shape[-1]
    part = x[..., start:end]
    pair_dim, pair_shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = part.unflatten(-1, pair_shape).unbind(pair_dim)
    rotated = torch.stack((-b, a), pair_dim).flatten(-2)
    return torch.cat((x[..., :start], part * cos[:, None] + rotated * sin[:, None], x[..., end:]), -1)


@triton.jit
def _load_pairs(
    pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, None, :]
        both = load(pointers + columns, mask & (columns < 2 * HALF))
        return tl.split(tl.reshape(both, (both.shape[0], both.shape[1], PAIRS, 2)))
    else:
        columns = tl.arange(0, PAIRS)[None, None, :]
        mask = mask & (columns < HALF)
        return load(pointers + columns, mask), load(pointers + HALF + columns, mask)


@triton.jit
def _offsets(
    strides: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    # The strides come divided by ALIGN: that tells the compiler their alignment without specialising on it.
    return (batch * strides[0] + head * strides[1] + token * strides[2]) * ALIGN


@triton.jit
def _rotate_heads(
    x_ptr: tl.tensor, x_strides: tl.tuple, y_ptr: tl.tensor, y_strides: tl.tuple,
    batch: tl.tensor, token: tl.tensor, in_range: tl.tensor, first_head: tl.tensor,
    cos_a: tl.tensor, cos_b: tl.tensor, sin_a: tl.tensor, sin_b: tl.tensor,
    N_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.cast(first_head, tl.int64) + tl.arange(0, HEADS)[None, :, None]
    mask = in_range & (head < N_HEADS)
    source = x_ptr + _offsets(x_strides, batch, head, token, ALIGN)
    target = y_ptr + _offsets(y_strides, batch, head, token, ALIGN)
    a, b = _load_pairs(source + START, mask, HALF, PAIRS, INTERLEAVED)
    if REST > 0:
        others = tl.arange(0, REST)[None, None, :]
        others_mask = mask & (others < SIZE - 2 * HALF)
        others += tl.where(others < START, 0, 2 * HALF)
        store(target + others, load(source + others, others_mask), others_mask)
    a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.reshape(tl.join(a, b), (a.shape[0], HEADS, 2 * PAIRS))
        store(target + START + columns, both, mask & (columns < 2 * HALF))
    else:
        columns = tl.arange(0, PAIRS)[None, None, :]
        store(target + START + columns, a, mask & (columns < HALF))
        store(target + START + HALF + columns, b, mask & (columns < HALF))


_STRIDES = [f"{tensor}_{dim}" for tensor in ("q", "k", "q_out", "k_out") for dim in ("b", "h", "t")]


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "n_tokens", "table_rows", *_STRIDES])
def rope_kernel(
    cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_tokens: tl.tensor, table_rows: tl.tensor,
    q_ptr: tl.tensor, q_b: tl.tensor, q_h: tl.tensor, q_t: tl.tensor,
    q_out_ptr: tl.tensor, q_out_b: tl.tensor, q_out_h: tl.tensor, q_out_t: tl.tensor,
    k_ptr: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_t: tl.tensor,
    k_out_ptr: tl.tensor, k_out_b: tl.tensor, k_out_h: tl.tensor, k_out_t: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
    SIZE: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # A tile is a few tokens and a block of the query or key heads.
    q_blocks: tl.constexpr = (Q_HEADS + Q_BLOCK - 1) // Q_BLOCK
    blocks: tl.constexpr = q_blocks + (K_HEADS + K_BLOCK - 1) // K_BLOCK
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        block = tile % blocks
        # Dividing in 64 bits is slow, so the rows are only as wide as their count.
        rows = (tl.cast(tile // blocks, n_rows.dtype) * ROWS + tl.arange(0, ROWS))[:, None, None]
        in_range = rows < n_rows
        batch, token = (rows // n_tokens).to(tl.int64), (rows % n_tokens).to(tl.int64)
        table = (batch * table_rows + token) * (2 * HALF)
        cos_a, cos_b = _load_pairs(cos_ptr + table, in_range, HALF, PAIRS, INTERLEAVED)
        sin_a, sin_b = _load_pairs(sin_ptr + table, in_range, HALF, PAIRS, INTERLEAVED)
        if TRANSPOSED:
            sin_a, sin_b = -sin_b, -sin_a
        if block < q_blocks:
            _rotate_heads(
                q_ptr, (q_b, q_h, q_t), q_out_ptr, (q_out_b, q_out_h, q_out_t), batch, token, in_range,
                block * Q_BLOCK, cos_a, cos_b, sin_a, sin_b,
                Q_HEADS, Q_BLOCK, SIZE, START, HALF, PAIRS, REST, INTERLEAVED, ALIGN,
            )  # fmt: skip
        elif k_ptr is not None:
            _rotate_heads(
                k_ptr, (k_b, k_h, k_t), k_out_ptr, (k_out_b, k_out_h, k_out_t), batch, token, in_range,
                (block - q_blocks) * K_BLOCK, cos_a, cos_b, sin_a, sin_b,
                K_HEADS, K_BLOCK, SIZE, START, HALF, PAIRS, REST, INTERLEAVED, ALIGN,
            )  # fmt: skip


@opaque("q_out", "k_out")
def rope_rotate(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor | None,
    interleaved: bool, start: int, transposed: bool,
) -> None:  # fmt: skip
    q, k = (x if x is None or x.stride(3) == 1 else x.contiguous() for x in (q, k))  # type: ignore[assignment]
    strides = (
        q.stride(),
        q_out.stride(),
        *((None, None) if k is None or k_out is None else (k.stride(), k_out.stride())),
    )
    k_heads = 0 if k is None else k.shape[1]
    grid, counts, steps, named = _layout(describe(q.device), TUNING, q.shape, k_heads, cos.shape, strides)
    launch(
        rope_kernel, *grid, cos.contiguous(), sin.contiguous(), *counts,
        q, *steps[0], q_out, *steps[1], k, *steps[2], k_out, *steps[3],
        START=start, INTERLEAVED=interleaved, TRANSPOSED=transposed, **named,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _layout(
    device: Device,
    tuning: Tuning,
    shape: torch.Size,
    k_heads: int,
    table: torch.Size,
    strides: tuple[Any, ...],
) -> tuple[tuple[int, int], tuple[int, ...], list[list[int]], dict[str, int]]:
    """The grid, the counts, each tensor's strides in aligned units, and the compile-time sizes."""
    batch, q_heads, n_tokens, size = shape
    outer = [(0, 0, 0) if own is None else own[:3] for own in strides]
    align = math.gcd(16, size, *(stride for own in outer for stride in own))
    plan = plan_tiles(device, tuning, size)
    q_block = min(plan.rows, power_of_two(q_heads))
    k_block = min(q_block, power_of_two(k_heads))
    rows, half = plan.rows // q_block, table[-1] // 2
    tiles = ceil_div(batch * n_tokens, rows) * (ceil_div(q_heads, q_block) + ceil_div(k_heads, k_block))
    named = {
        "Q_HEADS": q_heads, "K_HEADS": k_heads, "Q_BLOCK": q_block, "K_BLOCK": k_block, "SIZE": size,
        "HALF": half, "PAIRS": power_of_two(half), "ALIGN": align, "ROWS": rows,
        "REST": power_of_two(size - 2 * half) if size > 2 * half else 0,
    }  # fmt: skip
    counts = tiles, batch * n_tokens, n_tokens, n_tokens if table[0] > 1 else 0
    return (plan.programs(tiles), plan.warps), counts, [[s // align for s in own] for own in outer], named


def _memory_order(x: Tensor) -> tuple[int, ...]:
    """Outputs and gradients keep their input's order of heads and tokens, so reshaping them stays free."""
    return (0, 2, 1, 3) if x.stride(1) < x.stride(2) else (0, 1, 2, 3)


def _empty(like: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


class RopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor,
        interleaved: bool, start: int, dtype: torch.dtype | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        inputs = (q,) if k is None else (q, k)
        ctx.layouts = layouts = [(_memory_order(x), x.dtype) for x in inputs]
        outputs = [_empty(x, order, dtype or own) for x, (order, own) in zip(inputs, layouts, strict=True)]
        rope_rotate(q, k, cos, sin, outputs[0], None if k is None else outputs[1], interleaved, start, False)
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.start = interleaved, start
        # Otherwise the projection behind a frozen input would be asked for a gradient nobody wants.
        if not torch.compiler.is_compiling() and False in ctx.needs_input_grad[: len(inputs)]:
            ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if not ctx.needs_input_grad[i]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("rope")
        cos, sin = ctx.saved_tensors
        needed = [i for i in range(len(dy)) if ctx.needs_input_grad[i]]
        dx = {i: _empty(dy[i], *ctx.layouts[i]) for i in needed}
        first, both = needed[0], len(needed) == 2
        rope_rotate(
            dy[first], dy[1] if both else None, cos, sin, dx[first], dx[1] if both else None,
            ctx.interleaved, ctx.start, True,
        )  # fmt: skip
        return dx.get(0), dx.get(1), *(None,) * 5


def _check(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, start: int) -> None:
    batch, _, n_tokens, size = q.shape
    if k is not None and (k.shape[0], *k.shape[2:]) != (batch, n_tokens, size):
        raise ValueError("rope: q and k may differ only in their number of heads")
    check_shape("rope", "sin", sin, cos.shape)
    if cos.ndim != 3 or cos.shape[0] not in (1, batch) or cos.shape[1] != n_tokens:
        raise ValueError(
            f"rope: expected cos and sin of shape [{batch} or 1, {n_tokens}, rotary size], "
            f"but got {tuple(cos.shape)}"
        )
    rotary = cos.shape[2]
    if rotary % 2 or not 0 <= start < start + rotary <= size:
        raise ValueError(
            f"rope: the rotary size must be even and fit the head, but got {rotary} elements "
            f"from {start} in a head of {size}"
        )
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise ValueError("rope: cos and sin get no gradient; detach them")


@overload
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = ..., start: int = ...,
    heads_dim: int = ..., output_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def rope(
    q: Tensor, k: None, cos: Tensor, sin: Tensor, *, interleaved: bool = ..., start: int = ...,
    heads_dim: int = ..., output_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, None]: ...  # fmt: skip
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    start: int = 0,
    heads_dim: int = 1,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotate `q` and `k`, which may be None, in one launch.

    They are [batch, heads, tokens, head size], or [batch, tokens, heads, head size] with `heads_dim=2`.
    `cos` and `sin` are [batch or 1, tokens, R] or [tokens, R], with one value per rotated element. Elements
    `start` to `start + R` of each head are rotated.
    """
    if q.ndim != 4 or (k is not None and k.ndim != 4) or heads_dim not in (1, 2):
        raise ValueError("rope: q and k must have four dimensions, with the heads in dimension 1 or 2")
    if output_dtype is not None and output_dtype not in KERNEL_DTYPES and output_dtype != q.dtype:
        raise TypeError(f"rope: output_dtype must be float32, bfloat16 or float16, but got {output_dtype}")
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    if heads_dim == 2:
        q, k = q.transpose(1, 2), None if k is None else k.transpose(1, 2)
    _check(q, k, cos, sin, start)
    if uses_kernels("rope", q, k, cos, sin):
        rotated = RopeFunction.apply(q, k, cos, sin, interleaved, start, output_dtype)
    else:
        inputs = (q,) if k is None else (q, k)
        rotated = [reference(x, cos, sin, interleaved, start).to(output_dtype or x.dtype) for x in inputs]
    if heads_dim == 2:
        rotated = [x.transpose(1, 2) for x in rotated]
    return rotated[0], None if k is None else rotated[1]


class RoPE(nn.Module):
    """`rope` as a module."""

    def __init__(self, *, interleaved: bool = False, start: int = 0, heads_dim: int = 1) -> None:
        super().__init__()
        self.interleaved = interleaved
        self.start = start
        self.heads_dim = heads_dim

    def forward(self, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor | None]:
        return rope(q, k, cos, sin, interleaved=self.interleaved, start=self.start, heads_dim=self.heads_dim)

    def extra_repr(self) -> str:
        return f"interleaved={self.interleaved}, start={self.start}, heads_dim={self.heads_dim}"
