"""The loop over chunks of tokens: three matmuls around one kernel."""

import torch
from torch import Tensor

from ...runtime.device import matmul_into, without_autocast
from ...runtime.launch import opaque
from .kernels import cross_entropy_in_place, logits_buffer
from .reference import Scores

# Each chunk rounds a 16-bit running sum once. Beyond this many, the drift outweighs the memory saved.
MAX_ROUNDED_CHUNKS = 16


@opaque("losses", "entropy", "mean_logit", "is_top", "dx", "dweight", "dbias")
def linear_cross_entropy_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scale: Tensor | None,
    entropy_scale: Tensor | None,
    losses: Tensor | None,
    entropy: Tensor | None,
    mean_logit: Tensor | None,
    is_top: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    ignore_index: int,
    smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    chunk_size: int,
    log_sum_exp: bool,
) -> None:
    """Fill whichever outputs are given.

    The gradients are those of sum(`scale` · `losses` + `entropy_scale` · `entropy`).
    `x` is [tokens, hidden] in the dtype of the matmuls, `scale` is a scalar or one value per token, and
    `dbias` is float32.
    """
    n_tokens = len(x)
    if dbias is not None:
        dbias.zero_()
    if n_tokens == 0:
        if dweight is not None:
            dweight.zero_()
        return
    weight = weight.to(x.dtype)
    target = target.contiguous()
    scale = None if scale is None else scale.expand(n_tokens)
    entropy_scale = None if entropy_scale is None else entropy_scale.contiguous()
    running = dweight
    if dweight is not None and n_tokens > MAX_ROUNDED_CHUNKS * chunk_size and dweight.dtype != torch.float32:
        running = torch.empty_like(dweight, dtype=torch.float32)

    buffer = logits_buffer(x, min(n_tokens, chunk_size), len(weight))
    with without_autocast(x):
        for start in range(0, n_tokens, chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = x[rows]
            logits = buffer[: len(chunk)]
            if bias is None:
                matmul_into(logits, chunk, weight.T)
            else:
                torch.addmm(bias.to(x.dtype), chunk, weight.T, out=logits)
            cross_entropy_in_place(
                logits,
                target[rows],
                Scores(*(None if y is None else y[rows] for y in (losses, entropy, mean_logit, is_top))),
                scale=None if scale is None else scale[rows],
                entropy_scale=None if entropy_scale is None else entropy_scale[rows],
                ignore_index=ignore_index,
                smoothing=smoothing,
                logit_scale=logit_scale,
                softcap=softcap,
                z_loss=z_loss,
                log_sum_exp=log_sum_exp,
            )
            if dx is not None:
                matmul_into(dx[rows], logits, weight)
            if running is not None:
                matmul_into(running, logits.T, chunk, accumulate=start > 0)
            if dbias is not None:
                dbias += logits.sum(0, dtype=torch.float32)
    if dweight is not None and running is not None and running is not dweight:
        dweight.copy_(running)
