"""Rotary position embedding: y = x · cos + rotate(x) · sin on a slice of each head; the rest passes through.

`rotate` maps each pair (a, b) to (−b, a). A pair is (i, i + R/2) for a slice of R elements, or (2i, 2i + 1)
when interleaved. The backward pass is the transposed map, run by the same kernel.
"""

import functools
import math
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..runtime.device import KERNEL_DTYPES, Device, describe, uses_kernels
from ..runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ..runtime.jit import load, store
from ..runtime.launch import launch, opaque
from ..runtime.plan import Tuning, ceil_div, plan_tiles, power_of_two
from ..runtime.rows import check_shape, upcast
from ..runtime.torch_private import direct_apply

TUNING = Tuning(tile_elements=1024, per_thread=32)

Keys = TypeVar("Keys", bound=Tensor | None)


def reference(
    q: Tensor, k: Any, cos: Tensor, sin: Tensor, interleaved: bool, start: int, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Rotate `q` and `k`, [batch, heads, tokens, head size], by tables of shape [batch, tokens, R]."""
    end = start + cos.shape[-1]
    pair_dim, pair_shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))

    def embed(heads: Tensor) -> Tensor:
        x = upcast(heads)
        a, b = x[..., start:end].unflatten(-1, pair_shape).unbind(pair_dim)
        rotated = torch.stack((-b, a), pair_dim).flatten(-2)
        part = x[..., start:end] * cos[:, None] + rotated * sin[:, None]
        return torch.cat((x[..., :start], part, x[..., end:]), -1).to(dtype or heads.dtype)

    return embed(q), None if k is None else embed(k)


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


# From one batch row, head and token to the next.
Strides = tuple[int, ...]


class RopeLayout(NamedTuple):
    """`rope_kernel`'s programs and warps, and its arguments other than tensors."""

    grid: tuple[int, int]
    counts: tuple[int, ...]
    # Of q, its output, k and its output, in units of `ALIGN`.
    strides: list[Strides]
    sizes: dict[str, int]


@functools.lru_cache(maxsize=1024)
def _layout(
    device: Device, tuning: Tuning, shape: torch.Size, table: torch.Size, k_heads: int, *strides: Strides
) -> RopeLayout:
    batch, q_heads, n_tokens, size = shape
    align = math.gcd(16, size, *(stride for own in strides for stride in own))
    plan = plan_tiles(device, tuning, size)
    q_block = min(plan.rows, power_of_two(q_heads))
    k_block = min(q_block, power_of_two(k_heads))
    rows, half = plan.rows // q_block, table[-1] // 2
    n_tiles = ceil_div(batch * n_tokens, rows) * (ceil_div(q_heads, q_block) + ceil_div(k_heads, k_block))
    # From one batch row's table to the next, or zero if they share one.
    table_rows = n_tokens if table[0] > 1 else 0
    return RopeLayout(
        grid=(plan.programs(n_tiles), plan.warps),
        counts=(n_tiles, batch * n_tokens, n_tokens, table_rows),
        strides=[tuple(stride // align for stride in own) for own in strides],
        sizes={
            "Q_HEADS": q_heads,
            "K_HEADS": k_heads,
            "Q_BLOCK": q_block,
            "K_BLOCK": k_block,
            "SIZE": size,
            "HALF": half,
            "PAIRS": power_of_two(half),
            "REST": power_of_two(size - 2 * half) if size > 2 * half else 0,
            "ALIGN": align,
            "ROWS": rows,
        },
    )


@opaque("q_out", "k_out")
def rope_rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_out: Tensor,
    k_out: Tensor | None,
    interleaved: bool,
    start: int,
    transposed: bool,
) -> None:
    q = q if q.stride(3) == 1 else q.contiguous()
    device, k_heads, of_q = describe(q.device), 0, (q.stride()[:3], q_out.stride()[:3])
    of_k: tuple[Strides, Strides] = (0, 0, 0), (0, 0, 0)
    if k is not None and k_out is not None:
        k = k if k.stride(3) == 1 else k.contiguous()
        k_heads, of_k = k.shape[1], (k.stride()[:3], k_out.stride()[:3])
    grid, counts, strides, sizes = _layout(device, TUNING, q.shape, cos.shape, k_heads, *of_q, *of_k)
    launch(
        rope_kernel, *grid, cos.contiguous(), sin.contiguous(), *counts,
        q, *strides[0], q_out, *strides[1], k, *strides[2], k_out, *strides[3],
        START=start, INTERLEAVED=interleaved, TRANSPOSED=transposed, **sizes,
    )  # fmt: skip


def _memory_order(x: Tensor) -> tuple[int, ...]:
    """The order of heads and tokens in memory. Outputs and gradients keep it, so reshaping stays free."""
    return (0, 2, 1, 3) if x.stride(1) < x.stride(2) else (0, 1, 2, 3)


def _empty(like: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


class RopeFunction(OpFunction):
    reference = staticmethod(reference)
    info = OpInfo("RoPE", "rope", outputs=("q", "k"))

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        start: int,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.q_order, ctx.q_dtype = _memory_order(q), q.dtype
        q_out, k_out = _empty(q, ctx.q_order, dtype or q.dtype), None
        if k is not None:
            ctx.k_order, ctx.k_dtype = _memory_order(k), k.dtype
            k_out = _empty(k, ctx.k_order, dtype or k.dtype)
            # Otherwise the projection behind a frozen input would be asked for a gradient nobody wants.
            if q.requires_grad != k.requires_grad and not torch.compiler.is_compiling():
                ctx.mark_non_differentiable(k_out if q.requires_grad else q_out)
        rope_rotate(q, k, cos, sin, q_out, k_out, interleaved, start, transposed=False)
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.start = interleaved, start
        ctx.materialize_grads = False
        return q_out, k_out

    @staticmethod
    @checked_backward("rope")
    def backward(ctx: Any, dq_out: Tensor | None, dk_out: Tensor | None) -> Gradients:
        cos, sin = ctx.saved_tensors
        dq = dk = None
        if dq_out is not None and ctx.needs_input_grad[0]:
            dq = _empty(dq_out, ctx.q_order, ctx.q_dtype)
        if dk_out is not None and ctx.needs_input_grad[1]:
            dk = _empty(dk_out, ctx.k_order, ctx.k_dtype)
        if dq_out is not None and dq is not None:
            dk_out = None if dk is None else dk_out
            rope_rotate(dq_out, dk_out, cos, sin, dq, dk, ctx.interleaved, ctx.start, transposed=True)
        elif dk_out is not None and dk is not None:
            # A lone tensor takes the place of q.
            rope_rotate(dk_out, None, cos, sin, dk, None, ctx.interleaved, ctx.start, transposed=True)
        return dq, dk


_apply_directly = direct_apply(RopeFunction)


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


def _transposed(q: Tensor, k: Any) -> tuple[Tensor, Any]:
    return q.transpose(1, 2), None if k is None else k.transpose(1, 2)


def rope(
    q: Tensor,
    k: Keys,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    start: int = 0,
    heads_dim: int = 1,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Keys]:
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
        q, k = _transposed(q, k)
    _check(q, k, cos, sin, start)
    apply = RopeFunction.apply if torch.compiler.is_compiling() else _apply_directly
    run: Any = apply if uses_kernels("rope", q, k, cos, sin) else reference
    q, k = run(q, k, cos, sin, interleaved, start, output_dtype)
    return _transposed(q, k) if heads_dim == 2 else (q, k)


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
