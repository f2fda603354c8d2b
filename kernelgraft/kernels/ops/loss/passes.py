"""The loop over chunks of tokens: three matmuls around one kernel."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.device import matmul_into, without_autocast
from ...runtime.launch import opaque
from .kernels import cross_entropy_in_place, logits_buffer
from .reference import Options, Scores

# Each chunk rounds a 16-bit running sum once. Beyond this many, the drift outweighs the memory saved.
MAX_ROUNDED_CHUNKS = 16


class Inputs(NamedTuple):
    # [tokens, hidden], in the dtype of the matmuls.
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor


class InputGradients(NamedTuple):
    dx: Tensor | None = None
    dweight: Tensor | None = None
    # Float32.
    dbias: Tensor | None = None


@opaque("scores", "gradients")
def linear_cross_entropy_chunks(
    inputs: Inputs, options: Options, scores: Scores, dscores: Scores, gradients: InputGradients
) -> None:
    """Fill the `scores` and `gradients` that are given. In `dscores`, the loss may have one value for all."""
    (x, weight, bias, target), (dx, dweight, dbias) = inputs, gradients
    n_tokens, chunk_size = len(x), options.chunk_size
    if dbias is not None:
        dbias.zero_()
    if n_tokens == 0:
        if dweight is not None:
            dweight.zero_()
        return
    weight = weight.to(x.dtype)
    target = target.contiguous()
    dscores = dscores.map(lambda dy: dy.expand(n_tokens))
    running = dweight
    if dweight is not None and n_tokens > MAX_ROUNDED_CHUNKS * chunk_size and dweight.dtype != torch.float32:
        running = torch.empty_like(dweight, dtype=torch.float32)

    buffer = logits_buffer(x, min(n_tokens, chunk_size), len(weight))
    with without_autocast(x):
        for start in range(0, n_tokens, chunk_size):
            rows = slice(start, start + chunk_size)
            chunk, cut = x[rows], itemgetter(rows)
            logits = buffer[: len(chunk)]
            if bias is None:
                matmul_into(logits, chunk, weight.T)
            else:
                torch.addmm(bias.to(x.dtype), chunk, weight.T, out=logits)
            cross_entropy_in_place(logits, target[rows], options, scores.map(cut), dscores.map(cut))
            if dx is not None:
                matmul_into(dx[rows], logits, weight)
            if running is not None:
                matmul_into(running, logits.T, chunk, accumulate=start > 0)
            if dbias is not None:
                dbias += logits.sum(0, dtype=torch.float32)
    if dweight is not None and running is not None and running is not dweight:
        dweight.copy_(running)
