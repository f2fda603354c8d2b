"""The loss as a function and a module, with the handling of targets."""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ...runtime.device import Later, autocast_dtype, may_synchronize, uses_kernels
from ...runtime.rows import check_shape
from ...runtime.torch_private import assert_on_device
from .autograd import LinearCrossEntropyFunction, Speculation, TokenScoresFunction
from .reference import Options, Scores, reference

OP = "linear_cross_entropy"
TARGET_DTYPES = (torch.int64, torch.int32)
_COPY = "_kernelgraft_copy"

# Gathering costs two copies of x and leaves ragged chunks, so a few ignored tokens are cheaper kept.
MIN_DROPPED_SHARE = 1 / 64


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options) -> None:
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1] or weight.shape[0] == 0:
        raise ValueError(
            f"{OP}: expected x of shape [..., hidden] and weight of shape [vocabulary, hidden], "
            f"but got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    check_shape(OP, "bias", bias, weight.shape[:1])
    check_shape(OP, "target", target, x.shape[:-1])
    if target.dtype not in TARGET_DTYPES:
        raise TypeError(f"{OP}: the target must hold int64 or int32 class indices, but got {target.dtype}")
    if target.device != x.device:
        raise ValueError(f"{OP}: the tensors must share a device, but got {x.device} and {target.device}")
    if autocast_dtype(x) is None and any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        raise TypeError(f"{OP}: outside autocast, weight and bias must have the dtype of x, {x.dtype}")
    if not 0 <= options.smoothing <= 1:
        raise ValueError(f"{OP}: label_smoothing must be between 0 and 1, but got {options.smoothing}")
    if not 0 < options.logit_scale < math.inf:
        raise ValueError(f"{OP}: logit_scale must be positive and finite, but got {options.logit_scale}")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise ValueError(f"{OP}: softcap must be positive and finite, but got {options.softcap}")
    if not options.z_loss >= 0:
        raise ValueError(f"{OP}: z_loss must not be negative, but got {options.z_loss}")
    if options.chunk_size < 1:
        raise ValueError(f"{OP}: chunk_size must be positive, but got {options.chunk_size}")


def with_early_copy(target: Tensor, device: torch.device | None = None) -> Tensor:
    """A flat copy of `target` on `device`, whose values reach the host without making the loss wait.

    The copy is for this op alone, and must not be changed.
    """
    rows = target.flatten().to(torch.int64, copy=True)
    moved = rows.to(device or rows.device, non_blocking=True)
    setattr(moved, _COPY, Later(rows.detach()))
    return moved


def on_host(target: Tensor) -> Tensor:
    return (getattr(target, _COPY, None) or Later(target)).get().flatten()


def can_copy_early(target: object) -> TypeGuard[Tensor]:
    return (
        type(target) is Tensor
        and may_synchronize(target)
        and not target.is_meta
        and target.dtype in TARGET_DTYPES
        and target.ndim > 0
        and target.numel() > 0
    )


def _rows_to_keep(target: Tensor, counted: Tensor, ignore_index: int, vocabulary: int) -> Tensor | None:
    """Check the targets' range, and list the flat rows that count if dropping the others pays.

    This is the loss's one host sync. Where that is not allowed, the device does the check.
    """
    if target.is_meta or not may_synchronize(target) or target.numel() == 0:
        unknown = counted & ((target < 0) | (target >= vocabulary)).flatten()
        assert_on_device(~unknown.any(), f"{OP}: a target is outside the vocabulary")
        return None
    values = on_host(target).numpy()
    values = values[values != ignore_index]
    if len(outside := values[(values < 0) | (values >= vocabulary)]):
        raise IndexError(f"{OP}: target {outside[0]} is outside the vocabulary of {vocabulary}")
    if len(values) >= target.numel() * (1 - MIN_DROPPED_SHARE):
        return None
    return torch.nonzero_static(counted, size=len(values))[:, 0]


def _counted_rows(
    x: Tensor, target: Tensor, ignore_index: int, vocabulary: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The flat rows and targets to work on, which of all count, and which were kept if some were dropped."""
    rows, flat = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).long()
    counted = flat != ignore_index
    kept = _rows_to_keep(target, counted, ignore_index, vocabulary)
    if kept is None:
        return rows, flat, counted, None
    return rows.index_select(0, kept), flat[kept], counted, kept


def token_scores(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: Options,
    wanted: tuple[str, ...] = (),
    speculation: Speculation | None = None,
) -> Scores:
    """Each token's loss, and the `wanted` fields of `Scores`, in the shape of `target`."""
    _check(x, weight, bias, target, options)
    launches = uses_kernels(OP, x, weight, bias)
    rows, flat, counted, kept = _counted_rows(x, target, options.ignore_index, weight.shape[0])
    if launches:
        rows = rows.to(autocast_dtype(rows) or rows.dtype)
        speculation = speculation if torch.is_grad_enabled() else None
        made = TokenScoresFunction.apply(rows, weight, bias, flat, options, wanted, speculation)
        scores = Scores(**dict(zip(("loss", *wanted), made, strict=True)))
    else:
        scores = reference(rows, weight, bias, flat, options, wanted)
    if kept is not None:
        scores = scores.map(lambda y: y.new_zeros(counted.shape).index_copy(0, kept, y))
    return scores.map(lambda y: y.reshape(target.shape))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    divisor: Tensor | float | None = None,
    chunk_size: int = 2048,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), target)` in float32, holding `chunk_size` rows of logits.

    `x` is [..., hidden] and `target` is [...]. `reduction` is "mean", "sum" or "none". `divisor` replaces the
    token count in a mean, as gradient accumulation needs. `logit_scale` multiplies the logits, `softcap` then
    squashes them with tanh, and `z_loss` weighs their squared log-sum-exp.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{OP}: reduction must be "mean", "sum" or "none", but got {reduction!r}')
    if divisor is not None and reduction != "mean":
        raise ValueError(f'{OP}: a divisor goes with reduction="mean", but got {reduction!r}')
    if isinstance(divisor, Tensor) and (divisor.numel() != 1 or divisor.requires_grad):
        raise ValueError(f"{OP}: the divisor must be one number that needs no gradient")
    softcap = None if softcap is None else float(softcap)
    options = Options(
        ignore_index, float(label_smoothing), float(logit_scale), softcap, float(z_loss), chunk_size
    )
    if reduction == "none":
        return token_scores(x, weight, target, bias, options).loss
    _check(x, weight, bias, target, options)
    launches = uses_kernels(OP, x, weight, bias)
    x, target, counted, _ = _counted_rows(x, target, ignore_index, weight.shape[0])

    if isinstance(divisor, Tensor) and divisor.is_cpu and not x.is_cpu and may_synchronize(x):
        # A copy from the host would wait for the device's queue.
        divisor = divisor.item()
    if reduction == "mean" and divisor is None:
        count = counted.sum(dtype=torch.float32)
    elif isinstance(divisor, Tensor):
        count = divisor.to(x.device, torch.float32).reshape(())
    else:
        count = x.new_full((), 1.0 if divisor is None else divisor, dtype=torch.float32)

    if not launches:
        return reference(x, weight, bias, target, options, ()).loss.sum() / count
    x = x.to(autocast_dtype(x) or x.dtype)
    return LinearCrossEntropyFunction.apply(x, weight, bias, target, count, options, torch.is_grad_enabled())


class LinearCrossEntropy(nn.Module):
    """`linear_cross_entropy` as a module. It owns no weight, so it works with tied and wrapped heads."""

    # For modules that were pickled before there was such an option.
    logit_scale = 1.0

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        chunk_size: int = 2048,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.chunk_size = chunk_size

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        *,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return linear_cross_entropy(
            x,
            weight,
            target,
            bias,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            divisor=divisor,
            chunk_size=self.chunk_size,
        )
