"""Everything in a chunk that does not depend on the state: T, P and the tokens' factors.

Queries and keys stay as they are stored. Their norms are factors too, applied to the products.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import dot
from ...runtime.jit import load, rounded
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from ...runtime.rows import as_token_rows, dense
from . import reference
from .layout import (
    BETA,
    DOCUMENT,
    FROM_START,
    GAMMA,
    K_FACTOR,
    Q_FACTOR,
    TO_END,
    Sizes,
    load_head,
    locate_chunk,
    matrix_at,
    pair_decay,
    plane_at,
    product,
)

TUNING = DotTuning(block=64, warps=4, stages=1)
NORM_EPS = tl.constexpr(reference.NORM_EPS)


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + NORM_EPS)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """(I + `lower`)⁻¹, by doubling the inverted blocks along the diagonal.

    A series in powers of `lower` needs as many products, but cancels disastrously when keys repeat.
    """
    size: tl.constexpr = lower.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    # The entries are small, so float16 holds them, with three more bits than a bf16 result keeps.
    operand: tl.constexpr = tl.float16 if tl.bfloat16 == DTYPE else tl.float32
    depth: tl.constexpr = 2 if tl.float16 == DTYPE else DEPTH
    lower = lower.to(operand)
    for level in range(1, size.value.bit_length() - 1):
        joining = tl.where((i ^ j) >> level == 1, lower, tl.zeros_like(lower))
        blocks = inverse.to(operand)
        inverse = dot((-product(blocks, joining, depth)).to(operand), blocks, inverse, depth)
    return inverse


@triton.jit(do_not_specialize=["n_tokens", "n_slots"])
def delta_prepare_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    g_ptr: tl.tensor, beta_ptr: tl.tensor, starts_ptr: tl.tensor, factors_ptr: tl.tensor,
    matrices_ptr: tl.tensor, n_tokens: tl.tensor, n_slots: tl.tensor, scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, CHUNK)
    dtype: tl.constexpr = matrices_ptr.dtype.element_ty
    for slot in range(tl.program_id(0), n_slots, tl.num_programs(0)):
        head = slot % HEADS
        rows, live = locate_chunk(slot // HEADS, n_tokens, CHUNK)
        q = load_head(q_ptr, q_stride, rows, live, head // GROUP, tl.arange(0, KEYS), KEY)
        k = load_head(k_ptr, k_stride, rows, live, head // GROUP, tl.arange(0, KEYS), KEY)
        g, beta = load(g_ptr + rows * HEADS + head, live), load(beta_ptr + rows * HEADS + head, live)
        document = tl.zeros((CHUNK,), tl.float32)
        if starts_ptr is not None:
            starts = load(starts_ptr + rows, live)
            g, document = tl.where(starts == 0.0, g, 0.0), tl.cumsum(starts, 0)
        gamma = tl.cumsum(g, 0)
        after = index[None, :] > index[:, None]
        reaches_end = document == tl.max(document, 0)
        to_end = tl.where(reaches_end, tl.exp(tl.sum(tl.where(after, g[None, :], 0.0), 1)), 0.0)
        k_factor = inverse_norm(k) if NORMALIZE else tl.full((CHUNK,), 1.0, tl.float32)
        q_factor = scale * (inverse_norm(q) if NORMALIZE else k_factor)
        tl.store(plane_at(factors_ptr, slot, GAMMA, CHUNK), gamma)
        tl.store(plane_at(factors_ptr, slot, DOCUMENT, CHUNK), document)
        tl.store(plane_at(factors_ptr, slot, BETA, CHUNK), beta)
        tl.store(
            plane_at(factors_ptr, slot, FROM_START, CHUNK), tl.where(document == 0.0, tl.exp(gamma), 0.0)
        )
        tl.store(plane_at(factors_ptr, slot, TO_END, CHUNK), to_end)
        tl.store(plane_at(factors_ptr, slot, Q_FACTOR, CHUNK), q_factor)
        tl.store(plane_at(factors_ptr, slot, K_FACTOR, CHUNK), k_factor)

        decay = pair_decay(gamma, document) * k_factor[None, :]
        attention = product(q, tl.trans(k), DEPTH) * decay * q_factor[:, None]
        tl.store(matrix_at(matrices_ptr, slot, 1, CHUNK), rounded(attention, dtype))
        overlap = product(k, tl.trans(k), DEPTH) * decay * (beta * k_factor)[:, None]
        inverse = _invert(tl.where(index[:, None] > index[None, :], overlap, 0.0), dtype, DEPTH)
        tl.store(matrix_at(matrices_ptr, slot, 0, CHUNK), rounded(inverse, dtype))


def prepare(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    starts: Tensor | None,
    factors: Tensor,
    matrices: Tensor,
    scale: float,
    normalize: bool,
    sizes: Sizes,
) -> None:
    launch(
        delta_prepare_kernel, min(len(factors), describe(q.device).max_dot_programs), TUNING.warps,
        *as_token_rows(q), *as_token_rows(k), g.contiguous(), beta.contiguous(), dense(starts),
        factors, matrices, q.shape[1], len(factors), scale, NORMALIZE=normalize, **sizes.named(),
    )  # fmt: skip
