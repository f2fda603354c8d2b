"""The loss's options, and its formula in plain PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.function import checkpointed
from ...runtime.rows import upcast


class Options(NamedTuple):
    ignore_index: int = -100
    smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    chunk_size: int = 2048
    # Whether a token's loss is the log-sum-exp of its logits alone, whatever its target.
    log_sum_exp: bool = False


class Scores(NamedTuple):
    """One float32 value a token in each, or None where it was not asked for. An ignored token has zeros."""

    loss: Any = None
    entropy: Any = None
    # These two have no gradient. The second is one where the target is the first of the likeliest entries.
    mean_logit: Any = None
    is_top: Any = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scores":
        return Scores(*(None if y is None else function(y) for y in self))


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options, wanted: tuple[str, ...]
) -> Scores:
    """The loss, and the `wanted` scores. Unlike the kernels, this holds all the logits."""
    return scores_of(F.linear(x, weight, bias), target, options, wanted)


def scores_of(logits: Tensor, target: Tensor, options: Options, wanted: tuple[str, ...]) -> Scores:
    logits, counted = upcast(logits), target != options.ignore_index
    if options.logit_scale != 1:
        logits = logits * options.logit_scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    losses = F.cross_entropy(
        logits, target, ignore_index=options.ignore_index, reduction="none", label_smoothing=options.smoothing
    )
    if options.log_sum_exp:
        losses = logits.logsumexp(-1) * counted
    if options.z_loss:
        losses = losses + options.z_loss * logits.logsumexp(-1).square() * counted
    entropy = None
    if "entropy" in wanted:
        logs = logits.log_softmax(-1)
        entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1) * counted
    return Scores(
        losses,
        entropy,
        torch.where(counted, logits.detach().mean(-1), 0) if "mean_logit" in wanted else None,
        (counted & (logits.argmax(-1) == target)).to(logits.dtype) if "is_top" in wanted else None,
    )


def reference_in_chunks(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, options: Options, wanted: tuple[str, ...], *_: Any,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The loss and the `wanted` scores, a chunk of tokens at a time. The logits are rounded to `dtype`."""

    def logits_of(rows: Tensor) -> Tensor:
        return F.linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype))

    def of_chunk(rows: Tensor, targets: Tensor) -> list[Tensor]:
        logits = logits_of(rows)
        if dtype.itemsize == 2:
            # Upstream's logits have 16 bits too. Rounding a large one moves its probability by percents.
            with torch.no_grad():
                logits.copy_(logits_of(rows.to(dtype)))
        scores = scores_of(logits, targets, options, wanted)
        return [getattr(scores, name) for name in ("loss", *wanted)]

    chunks = zip(x.split(options.chunk_size), target.split(options.chunk_size), strict=True)
    return tuple(map(torch.cat, zip(*(checkpointed(of_chunk, *chunk) for chunk in chunks), strict=True)))
