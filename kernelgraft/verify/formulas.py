"""What each of our autograd functions computes, in plain PyTorch and from the same arguments.

A formula works in the dtype of the tensors that it is given, so it serves in higher precision too.
"""

import itertools
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..kernels.ops import forget_gate, relu_squared, rope, sigmoid_gate, swiglu
from ..kernels.ops.conv.autograd import ConvFunction
from ..kernels.ops.conv.reference import reference as convolution
from ..kernels.ops.experts.autograd import DownFunction, UpFunction
from ..kernels.ops.experts.reference import gather_reference, layer_reference, sum_reference
from ..kernels.ops.linear.autograd import GatedMLPFunction, LinearGroupFunction, ReLUSquaredMLPFunction
from ..kernels.ops.linear.four_bit import FourBit
from ..kernels.ops.linear.fp8 import FP8Group
from ..kernels.ops.linear.parts import Linear, LoRA
from ..kernels.ops.linear.passes import Group
from ..kernels.ops.linear.weights import Dense
from ..kernels.ops.loss.autograd import LinearCrossEntropyFunction, TokenScoresFunction
from ..kernels.ops.loss.reference import scores_of
from ..kernels.ops.mhc import reference as mhc
from ..kernels.ops.mhc.autograd import EntryFunction, Form, MixFunction
from ..kernels.ops.norm.autograd import NormFunction
from ..kernels.ops.norm.reference import reference as norm
from ..kernels.ops.recurrence.autograd import RecurrenceFunction
from ..kernels.ops.recurrence.reference import reference as recurrence
from ..kernels.ops.sink_attention.autograd import SinkAttentionFunction
from ..kernels.ops.sink_attention.reference import reference as attention

# Attention and the recurrences are taken this many tokens at a time, which bounds their memory.
BLOCK = 512
_block = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Formula(NamedTuple):
    op: str
    switch: str
    compute: Callable[..., Any]
    # What the verdict calls them. A placeholder has None.
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...] = ("output",)
    # The same, but no gradient passes the adapters. Their term is too small to show in the whole one.
    past_adapters: Callable[..., Any] | None = None
    fp8: bool = False
    # The inputs that the kernels round to 16 bits, or whose products they do. Others work in float32.
    rounded: Container[int] = ()
    is_loss: bool = False


def _norm(
    x: Tensor, residual: Tensor | None, weight: Any, bias: Any, gate: Any, kind: Any, *rest: Any
) -> Any:
    summed = x if residual is None else x + residual
    return norm(summed, weight, bias, gate, kind).to(rest[0]), None if residual is None else summed


def _rope(q: Tensor, k: Any, cos: Tensor, sin: Tensor, interleaved: bool, start: int, dtype: Any) -> Any:
    rotated = partial(rope.reference, cos=cos, sin=sin, interleaved=interleaved, start=start)
    return tuple(None if x is None else rotated(x).to(dtype or x.dtype) for x in (q, k))


def _attention(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    pieces = zip(q.split(BLOCK, 1), mask.split(BLOCK, 1), strict=True)
    return torch.cat([_block(attention, rows, kv, sinks, own, scale) for rows, own in pieces], 1)


def _recurrence(*args: Any) -> tuple[Tensor, Tensor]:
    by_token, (skip, state, starts), outputs = args[:5], args[5:8], []
    for first in range(0, max(1, by_token[0].shape[1]), BLOCK):
        *own, news = (x if x is None else x[:, first : first + BLOCK] for x in (*by_token, starts))
        output, state = _block(recurrence, *own, skip, state, news, *args[8:])
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _entry(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, settings: Any, form: Form) -> Any:
    pre, post, res = mhc.coefficients(x, weight, bias, scale, settings)
    # The link carries the gradient of the streams' mix, which the site's second half leaves to this one.
    link = x if res is None else (res.mT if form.transposed else res).detach() @ x.to(res.dtype)
    first = (None, mhc.pre_aggregate(x, pre)) if form.collapses else (pre, None)
    return *first, post, res, link if form.links else None


def _mix(x: Tensor, f: Any, mix: Any, post: Any, link: Any, transposed: bool, dtype: torch.dtype) -> Tensor:
    y = mhc.pre_aggregate(x, mix) if f is None else mhc.post_residual(x, f, post, mix, transposed)
    if link is not None:
        link = link.clone()
        link.detach().zero_()
    return (y if link is None else y + link).to(dtype)


def _expert_layer(rows: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, scale: float, ends: Any) -> Tensor:
    return layer_reference(rows, Linear(Dense(weight), bias, None if a is None else LoRA(a, b, scale)), ends)


def _experts_up(x: Tensor, *args: Any) -> Tensor:
    *layer, slots, ends, _, _ = args
    return _expert_layer(gather_reference(x, slots), *layer, ends=ends)  # type: ignore[misc]


def _experts_down(rows: Tensor, weights: Tensor, how: swiglu.Activation, *args: Any) -> Tensor:
    *layer, slots, ends, _, _ = args
    made = _expert_layer(swiglu.reference(rows, how=how), *layer, ends=ends)  # type: ignore[misc]
    return sum_reference(made, slots, weights)


def _scores(dtype: torch.dtype, wanted: tuple[str, ...], *args: Any) -> list[Tensor]:
    x, weight, bias, target, options = args

    def of_rows(rows: Tensor, targets: Tensor) -> list[Tensor]:
        logits = F.linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype))
        if dtype.itemsize == 2:
            # Upstream's logits have 16 bits too. Rounding a large one moves its probability by percents.
            with torch.no_grad():
                logits.copy_(
                    F.linear(rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
                )
        scores = scores_of(logits, targets, options, wanted)
        return [getattr(scores, name) for name in ("loss", *wanted)]

    pieces = map(partial(_block, of_rows), x.split(options.chunk_size), target.split(options.chunk_size))
    return [torch.cat(column) for column in zip(*pieces, strict=True)]


def _loss(x: Tensor, *_: Any) -> Formula:
    def compute(dtype: torch.dtype, *args: Any) -> Tensor:
        *tensors, divisor, options, _ = args
        return _scores(dtype, (), *tensors, options)[0].sum() / divisor

    names = "x", "weight", "bias"
    return Formula("the loss", "fused_loss", partial(compute, x.dtype), names, ("value",), is_loss=True)


def _token_scores(x: Tensor, *args: Any) -> Formula:
    def compute(dtype: torch.dtype, *args: Any) -> tuple[Tensor, ...]:
        return tuple(_scores(dtype, args[5], *args[:5]))

    wanted = args[4]
    # Which entry is the likeliest may hang on a rounding.
    outputs = "value", *(None if name == "is_top" else name for name in wanted)
    return _loss(x)._replace(compute=partial(compute, x.dtype), outputs=outputs)


def _layers(group: Group, x: Tensor, trained: Iterator[Tensor], through_adapters: bool) -> list[Tensor]:
    given, outputs = dict(zip(group.trained, trained, strict=False)), []
    for position, (weight, bias, adapter) in enumerate(group.layers):
        matrix = weight.reference() if isinstance(weight, FourBit) else weight.stored
        matrix, bias = given.get((position, "weight"), matrix), given.get((position, "bias"), bias)
        y = F.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if adapter is not None:
            a, b = given.get((position, "a"), adapter.a), given.get((position, "b"), adapter.b)
            read = x if through_adapters else x.detach()
            if adapter.dropout:
                kept = F.dropout(x.new_ones(x.shape, dtype=adapter.a.dtype), adapter.dropout) != 0
                read = read * kept / (1 - adapter.dropout)
            y = y + F.linear(F.linear(read, a.to(x.dtype)), b.to(x.dtype)) * adapter.scale
        outputs.append(y)
    return outputs


def _group(through: bool, x: Tensor, amax: Any, group: Group, *trained: Tensor) -> tuple[Tensor, ...]:
    return tuple(_layers(group, x, iter(trained), through))


def _gated_mlp(through: bool, x: Tensor, amax: Any, inner: Group, how: Any, outer: Group, *own: Any) -> Any:
    trained = iter(own)
    hidden = swiglu.reference(*_layers(inner, x, trained, through), how=how)
    return _layers(outer, hidden, trained, through)[0]


def _relu_squared_mlp(through: bool, x: Tensor, amax: Any, inner: Group, outer: Group, *own: Any) -> Tensor:
    trained = iter(own)
    hidden = relu_squared.reference(*_layers(inner, x, trained, through))
    return _layers(outer, hidden, trained, through)[0]


def _of_layers(compute: Callable[..., Any], *args: Any) -> Formula:
    groups, count = [group for group in args if isinstance(group, Group)], itertools.count(1)
    names = []
    for group in groups:
        numbers = [next(count) for _ in group.layers]
        names += [f"{name if name[1:] else name.upper()} of layer {numbers[i]}" for i, name in group.trained]
    adapted, fp8 = any(group.adapters for group in groups), isinstance(groups[0], FP8Group)
    formula = Formula(
        "the MLP",
        "activation",
        partial(compute, True),
        ("x", *[None] * (len(args) - len(names) - 1), *names),
        past_adapters=partial(compute, False) if adapted else None,
        fp8=fp8,
        rounded=range(len(args)),
    )
    if compute is not _group:
        return formula
    outputs = tuple(f"output of layer {number}" for number in numbers)
    switch = "lora" if adapted else "fp8" if fp8 else "attention"
    return formula._replace(op="the linear layers", switch=switch, outputs=outputs)


_EXPERT = "weight", "bias", "A", "B"
_MIXER = "linear_attention"

# A formula, or what makes one from a call's arguments.
FORMULAS: dict[Any, Formula | Callable[..., Formula]] = {
    NormFunction: Formula(
        "the norm", "norm", _norm, ("x", "residual", "weight", "bias", "gate"), ("output", "sum")
    ),
    rope.RopeFunction: Formula("RoPE", "rope", _rope, ("q", "k"), ("q", "k")),
    swiglu.SwiGLUFunction: Formula(
        "the activation", "activation", lambda *args: swiglu.reference(*args[:2], how=args[2]), ("gate", "up")
    ),
    relu_squared.ReLUSquaredFunction: Formula("ReLU²", "activation", relu_squared.reference, ("x",)),
    sigmoid_gate.SigmoidGateFunction: Formula(
        "the output gate", "activation", sigmoid_gate.reference, ("x", "gate")
    ),
    SinkAttentionFunction: Formula("attention", "attention", _attention, ("q", "kv", "sinks"), rounded=(1,)),
    ConvFunction: Formula("the convolution", _MIXER, convolution, ("x", "weight", "bias")),
    forget_gate.ForgetGateFunction: Formula(
        "the forget gate", _MIXER, forget_gate.reference, ("x", "bias", "rate")
    ),
    RecurrenceFunction: Formula(
        "the recurrence",
        _MIXER,
        _recurrence,
        ("q", "k", "v", "decay", "beta", "skip", "initial state"),
        ("output", "final state"),
        rounded=(0, 1, 2),
    ),
    EntryFunction: Formula(
        "the site",
        "mhc",
        _entry,
        ("streams", "weight", "bias", "scale"),
        ("pre", "collapsed streams", "post", "res", None),
        rounded=(1,),
    ),
    MixFunction: Formula("the mix", "mhc", _mix, ("streams", "sub-layer's output", "res", "post", "link")),
    UpFunction: Formula("the experts' first layer", "experts", _experts_up, ("x", *_EXPERT), rounded=(0, 1)),
    DownFunction: Formula(
        "the experts' last layer",
        "experts",
        _experts_down,
        ("x", "router's weights", None, *_EXPERT),
        rounded=(0, 3),
    ),
    LinearCrossEntropyFunction: _loss,
    TokenScoresFunction: _token_scores,
    LinearGroupFunction: partial(_of_layers, _group),
    GatedMLPFunction: partial(_of_layers, _gated_mlp),
    ReLUSquaredMLPFunction: partial(_of_layers, _relu_squared_mlp),
}
