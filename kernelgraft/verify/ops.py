"""Judge each call of an op alone, on its real inputs and incoming gradients, while a training step runs.

Nothing of the step is changed, so the ops see what they would in training: flattened rows, recomputed inputs,
4-bit and fp8 weights. A fault cannot hide in the rounding of other layers, nor spread to them.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.records import running
from ..kernels.ops.swiglu import Activation
from ..kernels.runtime.device import allows_tf32, autocast_dtype, generator_of, has_float64
from ..kernels.runtime.function import OpFunction
from ..kernels.runtime.torch_private import (
    in_backward_pass,
    saved_tensor_hooks,
    version_of,
    without_any_autocast,
    without_dispatch_modes,
)
from .rounding import FLOAT32_UNIT, disturbed, softmax_unit
from .step import paths_in
from .verdict import ALLOWANCE, DRAWS, Difference, Distance, Part, distance, judged

TF32_UNIT, FP8_UNIT = 2.0**-10, 2.0**-4
# Float32's long sums err by many of its roundings.
FINEST = 5e-5
# As a share of the largest rounding, the noise that is as large as a usual one.
USUAL_ROUNDING = 0.75
# How many times the RMS of its draws an error may be.
DEVIATIONS = 6
THROUGH_ADAPTERS = ", through the adapters"

Results = dict[str, Tensor | None]


def least_limits(unit: float) -> Distance:
    """The limits within which a result passes at once."""
    return Distance(error=4 * max(unit, FINEST), scale=2 * max(unit, FINEST))


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _named(names: Sequence[str | None], values: Sequence[Any], prefix: str = "") -> Results:
    return {f"{prefix}{name}": value for name, value in zip(names, values, strict=False) if name}


def _unit_of(args: Sequence[Any]) -> float:
    """The coarsest rounding that a call with these arguments may make."""
    tensors = list(filter(_is_float, args))
    dtypes = {x.dtype for x in tensors} | {autocast_dtype(tensors[0]) or torch.float32}
    least = TF32_UNIT if allows_tf32(tensors[0].device) else FLOAT32_UNIT
    return max(least, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))


def _kept(value: Any) -> Callable[[], Any]:
    """Keep `value` for the backward pass as autograd would, so that checkpointing still frees it."""
    if not isinstance(value, Tensor):
        return lambda: value
    hooks, version = saved_tensor_hooks(), version_of(value)
    if hooks is None or isinstance(value, nn.Parameter):
        held, unpack = value if value.is_leaf else value.detach(), lambda x: x
    else:
        held, unpack = hooks.pack(value), hooks.unpack

    def get() -> Tensor:
        found: Tensor = unpack(held)
        if version_of(found) > version:
            raise _Overwritten
        return found

    return get


class _Overwritten(Exception):
    pass


class _Call:
    """One call of an op by `module`, and what was found of it."""

    def __init__(self, module: str, function: type[OpFunction], args: Sequence[Any]) -> None:
        self.module, self.device, self.unit = module, args[0].device, _unit_of(args)
        self.info = info = function.info_for(*args)
        self.reference = partial(function.reference, **info.keywords)
        parameters = inspect.signature(function.reference).parameters.values()
        self.inputs = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] + [*info.variadic]
        self.random_state = generator_of(self.device).get_state()
        self.errors: list[Difference] = []
        self.scales: list[Difference] = []
        # What a loss's own value says of how finely it can be judged.
        self.least_unit = 0.0

    def run(self, args: Sequence[Any], **keywords: Any) -> tuple[Any, ...]:
        """Run the reference, with the dropout masks that the call drew."""
        generator = generator_of(self.device)
        now = generator.get_state()
        generator.set_state(self.random_state)
        try:
            return _as_tuple(self.reference(*args, **keywords))
        finally:
            generator.set_state(now)


@dataclass
class _Trial:
    """One pass of a call: its forward pass, or with `incoming` its backward pass."""

    call: _Call
    args: Sequence[Any]
    incoming: Sequence[Any] = ()
    needed: Sequence[bool] = ()

    def _evaluate(self, args: Sequence[Any], incoming: Sequence[Any], **keywords: Any) -> Results:
        call = self.call
        args = [x.detach() if _is_float(x) else x for x in args]
        leaves = [
            x.requires_grad_() if wanted else None for x, wanted in zip(args, self.needed, strict=False)
        ]
        with torch.set_grad_enabled(bool(incoming)):
            outputs = call.run(args, **keywords)
        if not incoming:
            return _named(call.info.outputs, outputs)
        used = [
            (y, dy) for y, dy in zip(outputs, incoming, strict=False) if dy is not None and y.requires_grad
        ]
        wanted = {n: x for n, x in _named(call.inputs, leaves, "gradient of ").items() if x is not None}
        if not used:
            return {}
        ys, dys = [y for y, _ in used], [dy.to(y.dtype) for y, dy in used]
        gradients = torch.autograd.grad(ys, [*wanted.values()], dys, allow_unused=True)
        return dict(zip(wanted, gradients, strict=True))

    def _widened(self, values: Sequence[Any]) -> list[Any]:
        wide = (
            torch.float64 if self.call.unit <= TF32_UNIT and has_float64(self.call.device) else torch.float32
        )
        return [x.to(wide) if _is_float(x) else wide if isinstance(x, torch.dtype) else x for x in values]

    def _exact(self, **keywords: Any) -> Results:
        return self._evaluate(self._widened(self.args), self._widened(self.incoming), **keywords)

    def _disturbed(self, seed: int) -> Results:
        """The exact results, had the inputs been rounded as the kernels round what they make of them."""
        info, seeds = self.call.info, itertools.count(seed << 8)
        unit = FP8_UNIT if info.fp8 else self.call.unit

        def with_noise(value: Any, is_rounded: bool) -> Any:
            if is_rounded and isinstance(value, Activation) and value.limit is not None:
                # A value within a rounding of a clamp's limit may fall on either side of it.
                return value._replace(limit=value.limit * (1 + (-1) ** seed * 2 * unit))
            noise = max(USUAL_ROUNDING * unit * is_rounded, FLOAT32_UNIT)
            return disturbed(value, noise, next(seeds)) if _is_float(value) else value

        named = itertools.zip_longest(self._widened(self.args), self.call.inputs)
        args = [with_noise(x, name in info.rounded) for x, name in named]
        incoming = [with_noise(x, bool(info.rounded)) for x in self._widened(self.incoming)]
        rounded = partial(disturbed, unit=USUAL_ROUNDING * unit, seed=next(seeds))
        results = self._evaluate(args, incoming, **{"rounded": rounded} if info.reads_output else {})
        return {name: with_noise(x, bool(info.rounded)) for name, x in results.items()}

    def _limits(self, measured: Callable[[Results], dict[str, float]]) -> Iterator[dict[str, float]]:
        plain = measured(self._evaluate(self.args, self.incoming))
        yield {name: ALLOWANCE * error for name, error in plain.items()}
        squares = dict.fromkeys(plain, 0.0)
        for seed in range(DRAWS):
            for name, error in measured(self._disturbed(seed)).items():
                squares[name] += error * error
            yield {name: DEVIATIONS * math.sqrt(total / DRAWS) for name, total in squares.items()}

    def judge(self, got: Results) -> None:
        # The step's autocast and selective checkpointing must not see the references.
        with without_any_autocast(), without_dispatch_modes():
            self._judge(got)

    def _judge(self, got: Results) -> None:
        call, info = self.call, self.call.info
        exact = {n: x for n, x in self._exact().items() if x is not None and x.isfinite().all()}
        # By the name of a scale: the result, and the term of it along which that is measured.
        scales = {f"scale of the {name}": (name, x) for name, x in exact.items() if x.any()}
        if info.has_adapters and (name := "gradient of x") in exact:
            term = exact[name] - self._exact(through_adapters=False)[name]  # type: ignore[operator]
            # A smaller one is lost in the rounding of the sum.
            if term.norm() > call.unit * exact[name].norm():
                scales[f"scale of the {name}{THROUGH_ADAPTERS}"] = name, term
        if info.is_loss and "value" in exact:
            call.least_unit = softmax_unit(exact["value"]) / 2

        def measured(found: Results) -> dict[str, float]:
            errors = {name: distance(found[name], want).error for name, want in exact.items()}
            return errors | {label: distance(found[n], exact[n], x).scale for label, (n, x) in scales.items()}

        error, scale = least_limits(max(call.unit, call.least_unit))
        if info.fp8:
            error, scale = least_limits(FP8_UNIT).error, 2 * scale
        least = dict.fromkeys(exact, error) | dict.fromkeys(scales, scale)
        for found in judged(measured(got), least, self._limits(measured)):
            kept = call.errors if found.name in exact else call.scales
            kept.append(replace(found, name=f"{info.name}: the {found.name}"))


class Judge(contextlib.ExitStack):
    """While active, it judges the ops that the modules of `model` call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths = paths_in(model)
        self.overwritten: set[str] = set()
        self._calls: list[_Call] = []
        for function in OpFunction.__subclasses__():
            for name, watch in (("forward", self._forward), ("backward", self._backward)):
                self.callback(setattr, function, name, vars(function)[name])
                setattr(function, name, staticmethod(watch(function, getattr(function, name))))

    def parts(self) -> list[Part]:
        """A part for each op of each module, in the order of the forward pass."""
        found: dict[tuple[str, str, str], Part] = {}
        for call in self._calls:
            key = call.module, call.info.switch, call.info.name
            part = found.get(key, Part(call.module, call.info.switch, (), ()))
            found[key] = replace(
                part, errors=(*part.errors, *call.errors), scales=(*part.scales, *call.scales)
            )
        return [part for part in found.values() if part.errors]

    def _forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(ctx: Any, *args: Any) -> Any:
            if running.module not in self.paths:
                return forward(ctx, *args)
            call = _Call(self.paths[running.module], function, args)
            self._calls.append(call)
            ctx.judged = call, list(map(_kept, args)) if True in ctx.needs_input_grad else []
            result = forward(ctx, *args)
            if not in_backward_pass():
                _Trial(call, args).judge(_named(call.info.outputs, _as_tuple(result)))
            return result

        return watched

    def _backward(self, function: Any, backward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(ctx: Any, *incoming: Any) -> Any:
            result = backward(ctx, *incoming)
            call, kept = vars(ctx).pop("judged", (None, None))
            if call is None:
                return result
            try:
                args = [get() for get in kept]
            except _Overwritten:
                self.overwritten.add(f"{call.info.name} in {call.module}")
                return result
            got = _named(call.inputs, _as_tuple(result), "gradient of ")
            _Trial(call, args, incoming, ctx.needs_input_grad).judge(got)
            return result

        return watched
