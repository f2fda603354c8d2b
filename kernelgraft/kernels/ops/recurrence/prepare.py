"""Everything in a chunk that does not depend on the state: T, P and the tokens' factors.

Queries and keys stay as they are stored. Their norms are factors too, applied to the matmuls.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import dot
from ...runtime.jit import load, rounded
from ...runtime.launch import launch
from ...runtime.plan import DotTuning
from .channels import Gates, channel_pairs
from .layout import (
    BETA,
    DOCUMENT,
    FROM_START,
    GAMMA,
    K_FACTOR,
    K_READS,
    K_WRITES,
    Q_FACTOR,
    Q_READS,
    Inputs,
    Prepared,
    Spec,
    as_heads,
    block_of,
    gates_at,
    inverse_norm,
    load_keys,
    locate_chunk,
    matmul,
    matrix_at,
    pair_decay,
    plane_at,
    stages_of,
    within_documents,
    zeros,
)

TUNING = DotTuning(block=64, warps=4, stages=1)
# 2¹⁶ over the golden ratio. Modulo 2¹⁶, any evenly spaced few of its multiples are spread out.
GOLDEN_STEP = tl.constexpr(40503)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """(I + `lower`)⁻¹, by doubling the inverted blocks along the diagonal.

    A series in powers of `lower` needs as many matmuls, but cancels disastrously when keys repeat.
    """
    size: tl.constexpr = lower.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    # The entries are small, so float16 holds them, with three more bits than a bf16 result keeps.
    operand: tl.constexpr = tl.float16 if tl.bfloat16 == DTYPE else tl.float32
    terms: tl.constexpr = 2 if tl.float16 == DTYPE else SPEC.terms
    lower = lower.to(operand)
    for level in range(1, size.value.bit_length() - 1):
        joining = tl.where((i ^ j) >> level == 1, lower, tl.zeros_like(lower))
        blocks = inverse.to(operand)
        joined = dot(blocks, joining, tl.zeros((size, size), tl.float32), terms)
        inverse = dot((-joined).to(operand), blocks, inverse, terms)
    return inverse


@triton.jit
def _dithered(inverse: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`inverse` in `DTYPE`, where each row rounds up from a threshold of its own.

    A run of equal tokens repeats T's entries down its diagonals. Rounded alike, their errors would add up
    over the run, to percents of the state.
    """
    if tl.float32 == DTYPE:
        return inverse
    else:
        lost: tl.constexpr = tl.float32.fp_mantissa_width - DTYPE.fp_mantissa_width
        offsets = (tl.arange(0, inverse.shape[0])[:, None] * GOLDEN_STEP & 0xFFFF) >> (16 - lost)
        bits = (inverse.to(tl.int32, bitcast=True) + offsets) >> lost << lost
        return tl.where(inverse == inverse, bits.to(tl.float32, bitcast=True), inverse).to(DTYPE)


@triton.jit(do_not_specialize=["n_tokens", "n_slots"])
def recurrence_prepare_kernel(
    q_ptr: tl.tensor, q_stride: tl.tensor, k_ptr: tl.tensor, k_stride: tl.tensor,
    g_ptr: tl.tensor, masks_ptr: tl.tensor, beta_ptr: tl.tensor, starts_ptr: tl.tensor,
    factors_ptr: tl.tensor, attention_ptr: tl.tensor, inverse_ptr: tl.tensor, overlap_ptr: tl.tensor,
    n_tokens: tl.tensor, n_slots: tl.tensor, scale: tl.tensor,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SPEC.chunk)
    dtype: tl.constexpr = attention_ptr.dtype.element_ty
    for slot in tl.range(tl.program_id(0), n_slots, tl.num_programs(0), num_stages=1, disable_licm=True):
        head = slot % SPEC.heads
        row, live = locate_chunk(slot // SPEC.heads, n_tokens, SPEC)
        gated = within_documents(starts_ptr, row, live)
        if not SPEC.by_channel:
            g = load(gates_at(g_ptr, row, head, SPEC), gated)
        else:
            # The channels' decays go into the matmuls, so the tokens' factors only part the documents.
            g = zeros(SPEC.chunk)
            attention, overlap = channel_pairs(
                q_ptr, q_stride, k_ptr, k_stride, g_ptr, masks_ptr, row, live, gated, head,
                BLOCK, STAGES, SPEC,
            )  # fmt: skip
            tl.store(matrix_at(overlap_ptr, slot, SPEC), rounded(overlap, overlap_ptr.dtype.element_ty))
        q = load_keys(q_ptr, q_stride, row, live, head // SPEC.group, SPEC)
        k = load_keys(k_ptr, k_stride, row, live, head // SPEC.group, SPEC)
        beta = load(gates_at(beta_ptr, row, head, SPEC), live)
        document = zeros(SPEC.chunk)
        if starts_ptr is not None:
            document = tl.cumsum(tl.where(live & ~gated, 1.0, 0.0), 0)
        gamma = tl.cumsum(g, 0)
        from_start = tl.where(document == 0.0, tl.exp(gamma), 0.0)
        after = index[None, :] > index[:, None]
        reaches_end = document == tl.max(document, 0)
        to_end = tl.where(reaches_end, tl.exp(tl.sum(tl.where(after, g[None, :], 0.0), 1)), 0.0)
        k_factor = inverse_norm(k) if NORMALIZE else tl.full((SPEC.chunk,), 1.0, tl.float32)
        q_factor = scale * (inverse_norm(q) if NORMALIZE else k_factor)
        tl.store(plane_at(factors_ptr, slot, GAMMA, SPEC), gamma)
        tl.store(plane_at(factors_ptr, slot, DOCUMENT, SPEC), document)
        tl.store(plane_at(factors_ptr, slot, BETA, SPEC), beta)
        tl.store(plane_at(factors_ptr, slot, FROM_START, SPEC), from_start)
        tl.store(plane_at(factors_ptr, slot, Q_FACTOR, SPEC), q_factor)
        tl.store(plane_at(factors_ptr, slot, K_FACTOR, SPEC), k_factor)
        tl.store(plane_at(factors_ptr, slot, Q_READS, SPEC), q_factor * from_start)
        tl.store(plane_at(factors_ptr, slot, K_READS, SPEC), k_factor * from_start)
        tl.store(plane_at(factors_ptr, slot, K_WRITES, SPEC), k_factor * to_end)

        decay = pair_decay(gamma, document) * k_factor[None, :]
        if not SPEC.by_channel:
            attention = matmul(q, tl.trans(k), SPEC)
        tl.store(matrix_at(attention_ptr, slot, SPEC), rounded(attention * decay * q_factor[:, None], dtype))
        if SPEC.solves:
            if not SPEC.by_channel:
                overlap = matmul(k, tl.trans(k), SPEC)
            system = overlap * decay * (beta * k_factor)[:, None]
            inverse = _invert(tl.where(index[:, None] > index[None, :], system, 0.0), dtype, SPEC)
            tl.store(matrix_at(inverse_ptr, slot, SPEC), _dithered(inverse, dtype))


def prepare(
    inputs: Inputs, gates: Gates, beta: Tensor, prepared: Prepared, scale: float, normalize: bool, spec: Spec
) -> None:
    device, slots = describe(beta.device), len(prepared.factors)
    launch(
        recurrence_prepare_kernel, min(slots, device.max_dot_programs), TUNING.warps,
        *as_heads(inputs.q), *as_heads(inputs.k), *gates, beta.contiguous(), inputs.starts, *prepared,
        beta.shape[1], slots, scale, NORMALIZE=normalize, STAGES=stages_of(device, TUNING),
        BLOCK=block_of(device, TUNING, spec, spec.padded_key), SPEC=spec,
    )  # fmt: skip
