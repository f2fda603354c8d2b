"""The usual ways of writing a token loss, computed from lazy logits by the fused op, on real tokens only.

Each function takes the arguments of PyTorch's own, and returns None for a call that needs the logits made.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ops.loss.api import linear_cross_entropy, token_scores, with_early_copy
from ...kernels.ops.loss.autograd import Speculation
from ...kernels.ops.loss.reference import Options
from ...kernels.runtime.device import autocast_dtype, may_synchronize, without_autocast
from ...kernels.runtime.launch import refuse_double_backward
from ...kernels.runtime.torch_private import graph_is_retained, in_autograd_function
from ...tracking.buffers import Geometry, Recipe, storage_of
from ...tracking.tensor import exact_values, flags_of, operand, reaches, track, with_placeholders
from .lazy_logits import LOWERINGS, LazyLogits, Logits, View, has_plain_graph, spread, view_of

# Takes rows of the hidden state, and for each a target if the score has any. Returns one value a row.
Score = Callable[[Tensor, Any], Tensor]
# `gather` ignores no index.
_NO_INDEX = -(2**31)
_ARGMAX_ROWS = 2048


class _FusedOrDense(torch.autograd.Function):
    """Returns a result of the fused op. Its gradient goes back that way, unless the logits' own is needed.

    That is so if someone has hooked them, or if it reaches a padded position. `dense` then computes the same
    result from the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        x: LazyLogits,
        view: View,
        dense: Callable[..., Tensor],
        flags: Any,
        recipe: Any,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.kept = view, dense, flags
        result = result.clone(memory_format=torch.contiguous_format)
        return result if flags is None else track(result, flags, recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.kept is None:
            raise RuntimeError("the graph of this loss has been freed; pass retain_graph=True to keep it")
        (view, dense, flags), others = ctx.kept, (None,) * 4
        if not graph_is_retained():
            ctx.kept = None
        head = view.logits.head
        was_read = flags is not None and flags_of(head.hidden) is None
        if gradient is None or not (head.is_observed() or (was_read and reaches(gradient, flags))):
            return gradient, None, *others
        refuse_double_backward("the fused loss")
        with torch.enable_grad():
            logits = with_placeholders(view.changed()).detach().requires_grad_()
            (dlogits,) = torch.autograd.grad(dense(logits).reshape(gradient.shape), logits, gradient)
        return None, dlogits, *others


def through_logits(result: Tensor, x: LazyLogits, dense: Callable[..., Tensor]) -> Tensor:
    """`result`, which is `dense(x)`, and which hooks on `x` take for that."""
    return _FusedOrDense.apply(result, x, view_of(x), dense, None, None) if result.requires_grad else result


def _lowerable(x: Any) -> View | None:
    view = view_of(x)
    if view is None or not view.logits.rows.numel() or in_autograd_function() or not may_synchronize(x):
        return None
    head = view.logits.head
    head.check_unchanged()
    is_current = all(snapshot.is_current() for snapshot in head.snapshots[1:])
    return view if is_current and has_plain_graph(x) else None


def _losses(logits: Logits, x: Tensor, target: Tensor | None, **options: Any) -> Tensor:
    """Each row's cross-entropy, in float32."""
    weight, bias = logits.weights()
    target = x.new_zeros(len(x), dtype=torch.int64) if target is None else target
    # With a frozen head, the gradient of each row is made at once, and only scaled later.
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    settings = Options(_NO_INDEX, **logits.transform.options(weight))._replace(**options)
    with logits.head.autocast():
        return token_scores(x, weight, target, bias, settings, (), Speculation() if is_frozen else None).loss


def _summed_loss(logits: Logits, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    weight, bias = logits.weights()
    with logits.head.autocast():
        return linear_cross_entropy(x, weight, target, bias, **logits.transform.options(weight), **options)


def _picked(logits: Logits, x: Tensor, target: Tensor) -> Tensor:
    """Each row's logit for its target, in float32."""
    weight, bias = logits.weights()
    dtype = logits.head.dtype
    z = (x.to(dtype).float() * weight.index_select(0, target).to(dtype).float()).sum(-1)
    return logits.transform._replace(entries=None).of(
        z if bias is None else z + bias.index_select(0, target).to(dtype)
    )


def _mean(logits: Logits, x: Tensor, _: Any = None) -> Tensor:
    """Each row's mean logit, which without a soft cap is linear in the head."""
    weight, bias = logits.weights()
    with without_autocast(x):
        z = x.float() @ weight.mean(0, dtype=torch.float32)
    return (z if bias is None else z + bias.mean(dtype=torch.float32)) * logits.transform.scale


def _per_token(
    x: LazyLogits,
    view: View,
    score: Score,
    dense: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    target: Tensor | None = None,
    first: Score | None = None,
) -> Tensor:
    """`score` for each row, tracked where the row is padding. `first` gives the same for the real rows."""
    logits, unknown = view.logits, view.logits.unknown()
    hidden, rows = logits.head.hidden, logits.rows.flatten()
    targets = None if target is None else target.to(hidden.device).flatten().clone()

    def exact(hidden: Tensor) -> list[Tensor]:
        logits.head.check_unchanged()
        return [
            storage_of(score(logits.hidden_rows(hidden, rows), targets).to(logits.device, dtype).contiguous())
        ]

    recipe, known = None, None
    chosen_rows, chosen_targets = rows, targets
    if unknown is not None:
        recipe, known = Recipe(exact, (operand(hidden),)), ~unknown.flatten()
        chosen_rows = rows[known]
        if targets is not None:
            chosen_targets = targets[known.nonzero()[:, 0].to(targets.device, non_blocking=True)]
    values = (first or score)(logits.hidden_rows(with_placeholders(hidden), chosen_rows), chosen_targets)
    values = values if known is None else spread(values, known)
    return _FusedOrDense.apply(
        values.to(logits.device, dtype).view(logits.rows.shape), x, view, dense, unknown, recipe
    )


def _dtype_after(func: Callable[..., Tensor], x: Tensor) -> torch.dtype:
    """Autocast widens some reductions, and which ones depends on the device."""
    if autocast_dtype(x) is None:
        return x.dtype
    return func(torch.zeros(1, dtype=x.dtype, device=x.device), 0).dtype


def _is_index(index: Any, shape: Any) -> bool:
    return (
        isinstance(index, Tensor)
        and index.dtype == torch.int64
        and index.shape == shape
        and flags_of(index) is None
    )


def _lowers(*functions: Any) -> Callable[[Any], Any]:
    def register(lowering: Any) -> Any:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        return lowering

    return register


def _class_loss(
    func: Any, input: Any, target: Tensor, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", **smoothing: float,
) -> Tensor | None:  # fmt: skip
    """`F.cross_entropy`, or `F.nll_loss` of log-probabilities, which are their own `log_softmax`."""
    view = _lowerable(input) if weight is None and size_average is None and reduce is None else None
    if view is None or view.logits.log_sign < (func is F.nll_loss) or view.dim != min(1, input.ndim - 1):
        return None
    logits, head = view.logits, view.logits.head
    if not _is_index(target, logits.rows.shape) or reduction not in ("none", "sum", "mean"):
        return None
    target, smoothed = exact_values(target).clone(), float(smoothing.get("label_smoothing", 0))
    dtype = input.dtype if autocast_dtype(input) is None else torch.float32

    def dense(z: Tensor) -> Tensor:
        return func(z.to(dtype), target, ignore_index=ignore_index, reduction=reduction, **smoothing)

    score = functools.partial(_losses, logits, ignore_index=ignore_index, smoothing=smoothed)
    on_host, unknown = target.flatten().cpu(), logits.unknown()
    counted = on_host != ignore_index
    scores_padding = unknown is not None and bool((counted & unknown.flatten()).any())
    if scores_padding and reduction == "none":
        return _per_token(input, view, score, dense, dtype, target)
    hidden = exact_values(head.hidden) if scores_padding else with_placeholders(head.hidden)
    x = logits.hidden_rows(hidden, logits.rows.flatten()[counted])
    targets = with_early_copy(on_host[counted], x.device)
    if reduction == "none":
        places = counted.nonzero()[:, 0].to(x.device, non_blocking=True)
        result = x.new_zeros(len(counted), dtype=torch.float32).index_copy(
            0, places, score(x, targets).float()
        )
        result = result.view(target.shape)
    elif 2 * logits.rows.numel() <= head.hidden.shape[:-1].numel():
        # A summed loss holds the head's gradient from now on, and a loop over rows would hold one for each.
        result = score(x, targets).sum() if reduction == "sum" else score(x, targets).mean()
    else:
        result = _summed_loss(logits, x, targets, ignore_index=ignore_index, reduction=reduction, **smoothing)
    return through_logits(result.to(logits.device, dtype), input, dense)


_lowers(F.cross_entropy)(functools.partial(_class_loss, F.cross_entropy))
_lowers(F.nll_loss)(functools.partial(_class_loss, F.nll_loss))


@_lowers(torch.gather, Tensor.gather)
def _gather(input: Any, dim: Any, index: Tensor, **options: Any) -> Tensor | None:
    view = None if any(options.values()) else _lowerable(input)
    if view is None or not view.is_vocabulary(dim):
        return None
    if not _is_index(index, view.logits.rows.unsqueeze(view.dim).shape):
        return None
    logits, index = view.logits, exact_values(index).clone()

    def log_probabilities(x: Tensor, target: Tensor) -> Tensor:
        return _losses(logits, x, target) * -logits.log_sign

    def remembering(x: Tensor, target: Tensor) -> Tensor:
        losses = _losses(logits, x, target)
        input.buffer.gathered = (Geometry.of(input), torch.is_grad_enabled(), len(x)), target, losses
        return losses * -logits.log_sign

    score = log_probabilities if logits.log_sign else functools.partial(_picked, logits)
    first = remembering if logits.log_sign else None
    return _per_token(
        input, view, score, lambda z: z.gather(dim, index), input.dtype, index, first
    ).unsqueeze(view.dim)


@_lowers(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **options: Any) -> Tensor | None:
    return None if dim is None or options else _gather(input, dim, indices)


@_lowers(Tensor.__getitem__)
def _at_targets(x: Tensor, index: Any) -> Tensor | None:
    """For `x[torch.arange(n), targets]`."""
    is_full = isinstance(index, tuple) and len(index) == x.ndim > 1
    if not is_full or not all(isinstance(each, Tensor) and each.dtype == torch.int64 for each in index):
        return None
    *tokens, target = torch.broadcast_tensors(*index)
    view = view_of(x)
    if view is None or not view.is_vocabulary(-1):
        return None
    picked = _gather(x[tuple(tokens)], -1, torch.where(target < 0, target + x.shape[-1], target)[..., None])
    return None if picked is None else picked[..., 0]


@_lowers(torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp)
def _logsumexp(input: Any, dim: Any, keepdim: bool = False, **options: Any) -> Tensor | None:
    view = None if options else _lowerable(input)
    if view is None or view.logits.log_sign or not view.is_vocabulary(dim):
        return None
    dtype = _dtype_after(torch.logsumexp, input)
    score = functools.partial(_losses, view.logits, log_sum_exp=True)
    result = _per_token(input, view, score, lambda z: z.to(dtype).logsumexp(dim), dtype)
    return result.unsqueeze(view.dim) if keepdim else result


def _sum_or_mean(
    func: Any, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **options: Any
) -> Tensor | None:
    view = None if options else _lowerable(input)
    if view is None or not (view.is_vocabulary(dim) or (dim is None and not keepdim)):
        return None
    logits = view.logits
    if not logits.log_sign and logits.transform.softcap is not None:
        return None
    factor, key = logits.entries if func is torch.sum else 1, (Geometry.of(input), torch.is_grad_enabled())

    def score(x: Tensor, _: Any) -> Tensor:
        if not logits.log_sign:
            return _mean(logits, x) * factor
        # With all of the target smoothed away, the loss is the mean of the negated log-probabilities.
        return _losses(logits, x, None, smoothing=1.0) * (-logits.log_sign * factor)

    def after_gather(x: Tensor, _: Any) -> Tensor:
        """Label smoothing has just gathered log-probabilities, which hold each row's log-sum-exp."""
        gathered = input.buffer.gathered
        if gathered is None or gathered[0] != (*key, len(x)) or logits.transform.softcap is not None:
            return score(x, None)
        _, target, losses = gathered
        return (_mean(logits, x) - _picked(logits, x, target) - losses) * (logits.log_sign * factor)

    dtype = dtype or _dtype_after(func, input)
    wide = dtype if dim is not None else torch.promote_types(dtype, torch.float32)
    result = _per_token(input, view, score, lambda z: func(z, view.dim, dtype=wide), wide, first=after_gather)
    return func(result).to(dtype) if dim is None else result.unsqueeze(view.dim) if keepdim else result


_lowers(torch.sum, Tensor.sum)(functools.partial(_sum_or_mean, torch.sum))
_lowers(torch.mean, Tensor.mean)(functools.partial(_sum_or_mean, torch.mean))


@_lowers(torch.argmax, Tensor.argmax)
def _argmax(input: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    view = None if options else view_of(input)
    if (
        view is None
        or view.logits.log_sign < 0
        or not view.is_vocabulary(dim)
        or not view.logits.rows.numel()
    ):
        return None
    logits = view.logits
    logits.head.check_unchanged()

    def score(x: Tensor, _: Any) -> Tensor:
        chunks = x.split(_ARGMAX_ROWS)
        return torch.cat(
            [logits.head.logits_of(rows, logits.transform, logits.dtype).argmax(-1) for rows in chunks]
        )

    with torch.no_grad():
        result = _per_token(input, view, score, torch.argmax, torch.int64)
    return result.unsqueeze(view.dim) if keepdim else result
