"""The loss's Triton kernels: logits to losses and gradients in place, and the final scaling."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import describe
from ...runtime.jit import load, store, tanh, tile_rows
from ...runtime.launch import launch
from ...runtime.plan import Tuning, ceil_div, plan_tiles
from ...runtime.rows import dense, row_count
from .reference import Options, Scores

CROSS_ENTROPY = Tuning(tile_elements=4096, per_thread=16, max_block=4096)
SCALE = Tuning(tile_elements=4096, per_thread=16, max_block=4096, warps_per_core=64)


@triton.jit
def _shaped(logits: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if logit_scale is not None:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * tanh(logits / softcap)
    return logits


@triton.jit
def _times(weight: tl.tensor, logarithm: tl.tensor) -> tl.tensor:
    """A banned token has no weight and a logarithm of −inf."""
    return weight * tl.where(weight == 0, 0.0, logarithm)


@triton.jit(
    do_not_specialize=["n_rows", "ignore_index", "scale_stride"],
    do_not_specialize_on_alignment=[
        "target_ptr", "loss_ptr", "entropy_ptr", "mean_ptr", "top_ptr", "scale_ptr", "entropy_scale_ptr",
    ],
)  # fmt: skip
def cross_entropy_kernel(
    logits_ptr: tl.tensor, logits_stride: tl.tensor, target_ptr: tl.tensor, loss_ptr: tl.tensor,
    entropy_ptr: tl.tensor, mean_ptr: tl.tensor, top_ptr: tl.tensor,
    scale_ptr: tl.tensor, scale_stride: tl.tensor, entropy_scale_ptr: tl.tensor,
    n_rows: tl.tensor, ignore_index: tl.tensor,
    smoothing: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    VOCABULARY: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LOG_SUM_EXP: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)[:, None]
        in_range = rows < n_rows
        row_ptr = logits_ptr + rows * logits_stride
        target = tl.load(target_ptr + rows, mask=in_range, other=0)
        counted = in_range & (target != ignore_index)
        known = (target >= 0) & (target < VOCABULARY)
        picks = counted & known & (not LOG_SUM_EXP)
        raw_chosen = load(row_ptr + target, picks)
        chosen = _shaped(raw_chosen, logit_scale, softcap)
        hit = tl.where(picks, target, -1).to(tl.int32)

        # An online softmax: `sum_exp` is the sum of exp(logit − maximum) so far.
        maximum = tl.full((ROWS, 1), float("-inf"), tl.float32)
        sum_exp = tl.zeros((ROWS, 1), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        # The sum of exp(logit − maximum) · (logit − maximum), and the entries that an argmax would prefer.
        moment = tl.zeros((ROWS, 1), tl.float32)
        rivals = tl.zeros((ROWS, 1), tl.int32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            # Masking at the padded width keeps the loads wide for any vocabulary.
            raw = tl.load(
                row_ptr + columns, mask=counted & (columns < PADDED), other=0.0, eviction_policy="evict_last"
            )
            logits = _shaped(raw.to(tl.float32), logit_scale, softcap)
            if top_ptr is not None:
                ahead = tl.where(columns < hit, raw >= raw_chosen, raw > raw_chosen) & (columns < VOCABULARY)
                rivals += tl.sum(ahead.to(tl.int32), 1, keep_dims=True)
            if smoothing is not None or mean_ptr is not None:
                total += tl.sum(tl.where(columns < VOCABULARY, logits, 0.0), 1, keep_dims=True)
            logits = tl.where(columns < VOCABULARY, logits, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(logits, 1, keep_dims=True))
            # A block of logits that are all −inf must not give −inf − −inf.
            shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
            decay, weights = tl.exp(maximum - shift), tl.exp(logits - shift)
            if entropy_ptr is not None or entropy_scale_ptr is not None:
                moment = decay * moment + sum_exp * _times(decay, maximum - shift)
                moment += tl.sum(_times(weights, logits - shift), 1, keep_dims=True)
            sum_exp = sum_exp * decay + tl.sum(weights, 1, keep_dims=True)
            maximum = new_maximum

        log_of_sum = tl.log(sum_exp)
        loss = log_of_sum + (maximum - chosen)
        if smoothing is not None:
            loss += smoothing * (chosen - total / VOCABULARY)
        growth = 1.0 / sum_exp
        if z_loss is not None:
            loss += z_loss * (maximum + log_of_sum) * (maximum + log_of_sum)
            growth *= 1.0 + 2.0 * z_loss * (maximum + log_of_sum)
        if loss_ptr is not None:
            tl.store(loss_ptr + rows, tl.where(counted, tl.where(known, loss, float("nan")), 0.0), in_range)
        if entropy_ptr is not None:
            tl.store(entropy_ptr + rows, tl.where(counted, log_of_sum - moment / sum_exp, 0.0), in_range)
        if mean_ptr is not None:
            tl.store(mean_ptr + rows, tl.where(counted, total / VOCABULARY, 0.0), in_range)
        if top_ptr is not None:
            is_top = counted & (rivals == 0) & (loss == loss)
            tl.store(top_ptr + rows, is_top.to(tl.float32), in_range)

        if scale_ptr is not None:
            scale = load(scale_ptr + rows * scale_stride, counted)
            if logit_scale is not None:
                scale *= logit_scale
            if entropy_scale_ptr is not None:
                entropy_scale = load(entropy_scale_ptr + rows, counted) / sum_exp
                if logit_scale is not None:
                    entropy_scale *= logit_scale
            # Every thread must have read the target's logit before any thread overwrites it.
            tl.debug_barrier()
            for block in range(blocks):
                # Last block first: it is the likeliest to be in the cache still.
                columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)[None, :]
                mask = in_range & (columns < PADDED)
                raw = tl.load(
                    row_ptr + columns, mask=mask & counted, other=0.0, eviction_policy="evict_first"
                )
                logits = _shaped(raw.to(tl.float32), logit_scale, softcap)
                weights = tl.exp(logits - maximum)
                gradient = weights * growth
                if smoothing is not None:
                    gradient -= tl.where(columns == hit, 1.0 - smoothing, 0.0) + smoothing / VOCABULARY
                else:
                    gradient = tl.where(columns == hit, gradient - 1.0, gradient)
                gradient *= scale
                if entropy_scale_ptr is not None:
                    gradient -= entropy_scale * _times(weights, logits - maximum - moment / sum_exp)
                if softcap is not None:
                    gradient *= 1.0 - (logits / softcap) * (logits / softcap)
                store(row_ptr + columns, gradient, mask)


@triton.jit(do_not_specialize=["n_rows"])
def scale_kernel(
    values_ptr: tl.tensor, scale_ptr: tl.tensor, n_rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    scale = tl.load(scale_ptr)
    if scale != 1.0:
        for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
            rows = tile_rows(tile, ROWS)[:, None]
            for start in range(0, WIDTH, BLOCK):
                columns = start + tl.arange(0, BLOCK)[None, :]
                pointers = values_ptr + rows * WIDTH + columns
                mask = (rows < n_rows) & (columns < WIDTH)
                store(pointers, load(pointers, mask) * scale, mask)


def logits_buffer(like: Tensor, n_rows: int, vocabulary: int) -> Tensor:
    """Room for logits, with rows aligned for cuBLAS and for the kernel."""
    return like.new_empty((n_rows, ceil_div(vocabulary, 64) * 64))[:, :vocabulary]


def cross_entropy_in_place(
    logits: Tensor, target: Tensor, options: Options, scores: Scores, dscores: Scores
) -> None:
    """Write each row's `scores`. Given their gradients, also replace the logits by theirs.

    `logits` must come from `logits_buffer`.
    """
    n_rows, vocabulary = logits.shape
    plan = plan_tiles(describe(logits.device), CROSS_ENTROPY, vocabulary)
    launch(
        cross_entropy_kernel, plan.programs_for_rows(n_rows), plan.warps, logits, logits.stride(0), target,
        *scores, dscores.loss, 0 if dscores.loss is None else dscores.loss.stride(0), dense(dscores.entropy),
        n_rows, options.ignore_index, options.smoothing or None,
        None if options.logit_scale == 1 else options.logit_scale, options.softcap, options.z_loss or None,
        VOCABULARY=vocabulary, PADDED=logits.stride(0), ROWS=plan.rows, BLOCK=plan.block,
        LOG_SUM_EXP=options.log_sum_exp,
    )  # fmt: skip


def scale_in_place(values: Tensor, scale: Tensor) -> None:
    """Multiply contiguous `values` by a float32 scalar on the device. A scale of one touches no memory."""
    if values.numel() == 0:
        return
    n_rows, width = row_count(values), values.shape[-1]
    plan = plan_tiles(describe(values.device), SCALE, width)
    launch(
        scale_kernel, plan.programs_for_rows(n_rows), plan.warps, values, scale, n_rows,
        WIDTH=width, ROWS=plan.rows, BLOCK=plan.block,
    )  # fmt: skip
