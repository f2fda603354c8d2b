"""Which elements of an ATen op's result depend on unknown elements of its operands.

A rule may say too much, and never too little. An op that has none reads all of its operands. Flags are
boolean tensors on the host, with size one in each dimension along which they do not vary.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.runtime.torch_private import schema_of

Flags = Tensor | None
# Takes a tensor, tracked or not, or anything else. None if nothing in it is unknown.
FlagsOf = Callable[[Any], Flags]
# The op's arguments by name, with their defaults.
Arguments = Mapping[str, Any]
Rule = Callable[[Arguments, FlagsOf], Flags]

# PyTorch tags some random ops and `equal` as pointwise too.
_NOT_POINTWISE = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
_RULES: dict[str, Rule] = {}


class ReadsAll(Exception):
    """A rule cannot follow this call."""


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@functools.cache
def rule_for(op: Any) -> Rule | None:
    """An op in place has the rule of the op that it is named for."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten" or any(argument.is_out for argument in schema_of(op).arguments):
        return None
    if name in _RULES:
        return _RULES[name]
    is_pointwise = torch.Tag.pointwise in op.tags and _NOT_POINTWISE.isdisjoint(op.tags)
    return _pointwise if is_pointwise else None


def _union(flags: Iterable[Flags], ndim: int = 0) -> Flags:
    present = [each for each in flags if each is not None]
    if not present:
        return None
    union = functools.reduce(torch.logical_or, present)
    return union[(None,) * (ndim - union.ndim)]


def _any_along(flags: Flags, dims: Iterable[int], keepdim: bool = True) -> Flags:
    return None if flags is None else flags.any(list(dims), keepdim=keepdim)


def _in_full_along(flags: Tensor, x: Tensor, dims: Iterable[int]) -> Tensor:
    full = {dim % x.ndim for dim in dims}
    return flags.expand([x.shape[dim] if dim in full else -1 for dim in range(x.ndim)])


def _compact(x: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _known(x: Tensor, flags_of: FlagsOf) -> Tensor:
    if flags_of(x) is not None:
        raise ReadsAll
    return x


def _unless(flags: Flags, x: Any, flags_of: FlagsOf, is_true: bool) -> Flags:
    """`flags`, but not where `x` is known to be true, or to be false. That takes a host sync."""
    if flags is None or not isinstance(x, Tensor) or flags_of(x) is not None:
        return flags
    x, flags = _compact(x)[(None,) * (flags.ndim - x.ndim)], flags[(None,) * (x.ndim - flags.ndim)]
    if not any(size > 1 and varies > 1 for size, varies in zip(x.shape, flags.shape, strict=True)):
        return flags
    along = [dim for dim, varies in enumerate(flags.shape) if varies == 1]
    return flags & (~x.all(along, keepdim=True) if is_true else x.any(along, keepdim=True)).bool().cpu()


def _or_none_unknown(flags: Flags, x: Tensor) -> Tensor:
    return torch.zeros([1] * x.ndim, dtype=torch.bool, device="cpu") if flags is None else flags


def _ndim(a: Arguments) -> int:
    return max(x.ndim for x in a.values() if isinstance(x, Tensor))


@_rule("log_sigmoid_forward", "floor_divide", "hardswish", "_prelu_kernel")
def _pointwise(a: Arguments, flags_of: FlagsOf) -> Flags:
    return _union(map(flags_of, a.values()), _ndim(a))


@_rule("_to_copy")
def _cast(a: Arguments, flags_of: FlagsOf) -> Flags:
    # Whoever moves a result to the host means to keep it, and to free the device's memory.
    if a["device"] is not None and a["device"].type == "cpu" and not a["self"].is_cpu:
        raise ReadsAll
    return flags_of(a["self"])


@_rule("mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
def _pointwise_loss(a: Arguments, flags_of: FlagsOf) -> Flags:
    if a["reduction"]:
        raise ReadsAll
    return _pointwise(a, flags_of)


@_rule("copy", "fill", "zero")
def _overwritten(a: Arguments, flags_of: FlagsOf) -> Flags:
    return _union((flags_of(x) for name, x in a.items() if name != "self"), a["self"].ndim)


def _times(flags: Flags, factor: Any, flags_of: FlagsOf) -> Flags:
    # The gradient of a factor that is zero would still read the other one.
    return flags if getattr(factor, "requires_grad", False) else _unless(flags, factor, flags_of, False)


@_rule("mul", "logical_and", "bitwise_and")
def _product(a: Arguments, flags_of: FlagsOf) -> Flags:
    x, y = a["self"], a["other"]
    return _union((_times(flags_of(x), y, flags_of), _times(flags_of(y), x, flags_of)), _ndim(a))


@_rule("masked_fill")
def _masked_fill(a: Arguments, flags_of: FlagsOf) -> Flags:
    kept = _unless(flags_of(a["self"]), a["mask"], flags_of, True)
    return _union((kept, flags_of(a["mask"]), flags_of(a["value"])), _ndim(a))


@_rule("where")
def _where(a: Arguments, flags_of: FlagsOf) -> Flags:
    chosen = [
        _unless(flags_of(a[name]), a["condition"], flags_of, name == "other") for name in ("self", "other")
    ]
    return _union((*chosen, flags_of(a["condition"])), _ndim(a))


@_rule("sum", "mean", "prod", "nansum", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all")
@_rule("logsumexp", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm")
def _reduction(a: Arguments, flags_of: FlagsOf) -> Flags:
    dims = [a["dim"]] if isinstance(a.get("dim"), int) else a.get("dim")
    if not dims:
        raise ReadsAll
    return _any_along(flags_of(a["self"]), dims, a["keepdim"])


@_rule("_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "sort", "topk", "glu")
def _along_one_dimension(a: Arguments, flags_of: FlagsOf) -> Flags:
    return _any_along(flags_of(a["self"]), [a["dim"]])


@_rule("native_layer_norm", "_fused_rms_norm")
def _norm(a: Arguments, flags_of: FlagsOf) -> Flags:
    _known(a["weight"], flags_of), _known(a.get("bias"), flags_of)  # type: ignore[arg-type]
    return _any_along(flags_of(a["input"]), range(-len(a["normalized_shape"]), 0))


@_rule("mm", "bmm", "addmm")
def _matmul(a: Arguments, flags_of: FlagsOf) -> Flags:
    """A row of the left operand reaches a row of the result, and a column of the right one a column."""
    left, right = a.get("mat1", a["self"]), a["mat2"]
    rows, columns = flags_of(left), flags_of(right)
    if rows is not None and rows.shape[-1] > 1 and not right.requires_grad and flags_of(right) is None:
        rows = rows & right.any(-1).bool().unsqueeze(-2).cpu()
    if columns is not None and columns.shape[-2] > 1 and not left.requires_grad and flags_of(left) is None:
        columns = columns & left.any(-2).bool().unsqueeze(-1).cpu()
    added = flags_of(a["self"]) if "mat1" in a else None
    return _union((_any_along(rows, [-1]), _any_along(columns, [-2]), added), left.ndim)


@_rule("mv")
def _matrix_times_vector(a: Arguments, flags_of: FlagsOf) -> Flags:
    _known(a["vec"], flags_of)
    return _any_along(flags_of(a["self"]), [1], keepdim=False)


def indexed_dims(indices: list[Tensor | None]) -> list[int]:
    """A boolean index takes as many dimensions as it has."""
    taken = [
        x is not None
        for x in indices
        for _ in range(x.ndim if x is not None and x.dtype == torch.bool else 1)
    ]
    return [dim for dim, is_taken in enumerate(taken) if is_taken]


def on_host(indices: list[Tensor | None]) -> tuple[Tensor | slice, ...]:
    return tuple(slice(None) if index is None else index.cpu() for index in indices)


def _indexed(a: Arguments, flags_of: FlagsOf) -> tuple[Tensor, tuple[Tensor | slice, ...]]:
    """The flags of `self`, and the indices that can be applied to them."""
    indices, flags = [_known(index, flags_of) for index in a["indices"]], flags_of(a["self"])
    if flags is None or flags_of(a.get("values")) is not None:
        raise ReadsAll
    return _in_full_along(flags, a["self"], indexed_dims(indices)), on_host(indices)  # type: ignore[arg-type]


@_rule("index")
def _index(a: Arguments, flags_of: FlagsOf) -> Flags:
    flags, indices = _indexed(a, flags_of)
    return flags[indices]


@_rule("index_put")
def _index_put(a: Arguments, flags_of: FlagsOf) -> Flags:
    x, (first, *others) = a["self"], a["indices"]
    if a["accumulate"]:
        raise ReadsAll
    if not others and first.dtype == torch.bool and first.shape == x.shape:
        return _masked_fill(
            {"self": x, "mask": _known(first, flags_of), "value": _known(a["values"], flags_of)}, flags_of
        )
    flags, indices = _indexed(a, flags_of)
    flags = flags.clone()
    flags[indices] = False
    return flags


@_rule("index_select")
def _index_select(a: Arguments, flags_of: FlagsOf) -> Flags:
    before = [None] * (a["dim"] % max(a["self"].ndim, 1))
    return _index({"self": a["self"], "indices": [*before, a["index"].reshape(-1)]}, flags_of)


@_rule("masked_select")
def _masked_select(a: Arguments, flags_of: FlagsOf) -> Flags:
    flags = _unless(flags_of(a["self"]), _known(a["mask"], flags_of), flags_of, False)
    if flags is not None and flags.any():
        raise ReadsAll
    return None


@_rule("gather")
def _gather(a: Arguments, flags_of: FlagsOf) -> Flags:
    flags, dim, index = flags_of(a["self"]), a["dim"], a["index"]
    if not index.numel():
        return None
    if flags is None or flags.shape[dim] == 1:
        return _union((None if flags is None else flags[tuple(map(slice, index.shape))], flags_of(index)))
    chosen = _compact(_known(index, flags_of)).cpu()
    shape = [
        max(size, min(varies, most))
        for size, varies, most in zip(chosen.shape, flags.shape, index.shape, strict=True)
    ]
    shape[dim] = chosen.shape[dim]
    return flags.expand(a["self"].shape).gather(dim, chosen.expand(shape))


@_rule("scatter_add")
def _scatter_add(a: Arguments, flags_of: FlagsOf) -> Flags:
    """A router's loss counts each expert's tokens this way, with a weight of zero for padding."""
    _known(a["self"], flags_of), _known(a["src"], flags_of)
    flags = _times(flags_of(a["index"]), a["src"], flags_of) if a["index"].shape == a["src"].shape else None
    if flags is None or flags.any():
        raise ReadsAll
    return None


@_rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(a: Arguments, flags_of: FlagsOf) -> Flags:
    _known(a["weight"], flags_of)
    flags = _any_along(flags_of(a["self"]), [min(1, a["self"].ndim - 1)], keepdim=False)
    flags = _unless(flags, _known(a["target"], flags_of) == a["ignore_index"], flags_of, True)
    if a["reduction"] and flags is not None and flags.any():
        raise ReadsAll
    return None if a["reduction"] else flags


@_rule("stack")
def _stack(a: Arguments, flags_of: FlagsOf) -> Flags:
    each = [_or_none_unknown(flags_of(x), x) for x in a["tensors"]]
    return torch.stack(torch.broadcast_tensors(*each), a["dim"])


@_rule("cat")
def _cat(a: Arguments, flags_of: FlagsOf) -> Flags:
    tensors = [x for x in a["tensors"] if x.numel()]
    each, dim = [_or_none_unknown(flags_of(x), x) for x in tensors], a["dim"] % tensors[0].ndim
    if 0 < dim == tensors[0].ndim - 1 and all(flags.shape[dim] == 1 for flags in each):
        return _union(each)
    shape = list(torch.broadcast_shapes(*(flags.narrow(dim, 0, 1).shape for flags in each)))
    sizes = [(*shape[:dim], x.shape[dim], *shape[dim + 1 :]) for x in tensors]
    return torch.cat(list(map(Tensor.expand, each, sizes)), dim)


def _own_flags(a: Arguments, flags_of: FlagsOf) -> Tensor:
    """For an op whose only tensor is `self`."""
    flags = flags_of(a["self"])
    assert flags is not None
    return flags


@_rule("flip")
def _flip(a: Arguments, flags_of: FlagsOf) -> Flags:
    return _own_flags(a, flags_of).flip(a["dims"])


@_rule("roll")
def _roll(a: Arguments, flags_of: FlagsOf) -> Flags:
    if not a["dims"]:
        raise ReadsAll
    return _own_flags(a, flags_of).roll(a["shifts"], a["dims"])


@_rule("constant_pad_nd")
def _pad(a: Arguments, flags_of: FlagsOf) -> Flags:
    pad = a["pad"]
    padded = [-1 - pair for pair in range(len(pad) // 2) if any(pad[2 * pair : 2 * pair + 2])]
    return F.pad(_in_full_along(_own_flags(a, flags_of), a["self"], padded), pad)
