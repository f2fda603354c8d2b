"""Per-token log-probabilities, through whatever wraps the model and without holding the logits."""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Literal, overload

import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.fallbacks import Code, Unsupported
from ..graft.records import note_fallback
from ..swaps.loss.fused import PER_TOKEN, FusedLossSwap, TokenLosses, fused_loss_of, next_tokens
from ..swaps.loss.head import keeping_precision
from ..swaps.mixers.documents import document_starts
from .peers import hidden_by
from .report import recognise_now

IGNORED = -100
# Each would change which label a position stands for.
REFUSED = ("shift_labels", "logits_to_keep", "ignore_index")


def _labels_of(batch: Mapping[str, Any]) -> Tensor:
    tokens, mask = batch.get("input_ids"), batch.get("attention_mask")
    labels = tokens if batch.get("labels") is None else batch["labels"]
    if labels is None:
        raise ValueError("token_logprobs: the batch needs labels or input_ids, to say which tokens to score")
    inputs = batch.get("inputs_embeds") if tokens is None else tokens
    for value in (labels, inputs):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"token_logprobs: the batch must hold tensors, but got {type(value).__name__}")
    if labels.ndim != 2 or (inputs is not None and inputs.shape[:2] != labels.shape):
        raise ValueError(
            "token_logprobs: expected inputs and labels of one shape [batch, tokens], "
            f"but got {None if inputs is None else tuple(inputs.shape)} and {tuple(labels.shape)}"
        )
    if batch.get("labels") is not None:
        return labels
    if mask is not None and getattr(mask, "shape", None) != labels.shape:
        raise ValueError(
            "token_logprobs: give labels, since the attention mask has not the shape of input_ids"
        )
    # Nothing predicts the first token of a document, be it after padding or after another document.
    starts = document_starts(labels, batch, batch.get("position_ids"))
    if starts is not None:
        labels = labels.masked_fill(starts, IGNORED)
    if mask is not None:
        labels = labels.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), IGNORED)
    return labels


def _fallback(model: nn.Module, module: nn.Module, swap: FusedLossSwap) -> Unsupported | None:
    if isinstance(model, nn.DataParallel):
        return Unsupported(Code.DATA_PARALLEL, "DataParallel runs it in several threads")
    found = recognise_now(module)
    fallbacks = [] if found is None else found.fallbacks_of(swap)
    return hidden_by(module, swap) or next(iter(fallbacks), None)


def _will_fuse(model: nn.Module) -> bool:
    """Warns if not."""
    for module in model.modules():
        if swap := fused_loss_of(module):
            fallback = _fallback(model, module, swap)
            if fallback is not None:
                note_fallback(swap.kernel, fallback, module)
            return fallback is None
    warnings.warn(
        "kernelgraft: token_logprobs holds all the logits, because the model has no fused loss. "
        "Call apply_kernels on it, with fused_loss on.",
        stacklevel=3,
    )
    return False


@overload
def token_logprobs(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    temperature: float = ...,
    return_entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def token_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = ..., return_entropy: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def token_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, return_entropy: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's log-probability given the tokens before it, in float32 and in the shape of the labels.

    `batch` holds the model's keyword arguments. The result is zero at the first position and where the label
    is -100. Without labels, `input_ids` are scored, except for padding and each document's first token.
    Pass the model as you would call it, inside its PEFT, DDP, FSDP or DeepSpeed wrappers.

    The logits are divided by `temperature`. With `return_entropy`, the result is a pair, whose second tensor
    has the entropy of the distribution from which each scored token is drawn. Both are differentiable.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"token_logprobs: expected a model, but got {type(model).__name__}")
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"token_logprobs: expected a dict of the model's inputs, but got {type(batch).__name__}"
        )
    if isinstance(temperature, bool) or not isinstance(temperature, numbers.Real):
        raise TypeError(f"token_logprobs: the temperature must be a number, but got {temperature!r}")
    if not 0 < temperature < math.inf:
        raise ValueError(
            f"token_logprobs: the temperature must be positive and finite, but got {temperature}"
        )
    for name in REFUSED:
        if name in batch:
            raise ValueError(f"token_logprobs: the batch may not have {name}; a label of -100 skips a token")
    labels = _labels_of(batch)
    inputs = {"use_cache": False, **batch, "return_dict": True}
    inputs.pop("labels", None)
    # Prompt tuning puts positions of its own in front.
    own = slice(-labels.shape[1], None)
    request = TokenLosses(float(temperature), ("entropy",) if return_entropy else ())
    if _will_fuse(model):
        returned = model(**inputs, labels=labels, **{PER_TOKEN: request}).loss
        if request.values is None or returned.shape != request.values.shape:
            raise RuntimeError(
                f"token_logprobs: {type(model).__name__} does not pass on the keywords or the loss of the "
                "model inside it. Patch with fused_loss=False, so that the logits are used."
            )
        values = keeping_precision(request.values, returned)[..., own]
    else:
        logits = getattr(model(**inputs), "logits", None)
        if logits is None or logits.ndim != 3 or logits.shape[1] < labels.shape[1]:
            raise ValueError(
                f"token_logprobs: {type(model).__name__} gives no per-token logits; use a causal-LM model"
            )
        values = request.from_logits(logits[:, own], next_tokens(labels, IGNORED)).unflatten(1, labels.shape)
    logprobs = F.pad(-values[0, :, :-1], (1, 0))
    return (logprobs, F.pad(values[1, :, :-1], (1, 0))) if return_entropy else logprobs
