"""Judge each call of an op alone, on its real inputs and incoming gradients, while a training step runs.

Nothing of the step is changed, so the ops see what they would in training: flattened rows, recomputed inputs,
4-bit and fp8 weights. A fault cannot hide in the rounding of other layers, nor spread to them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.records import running
from ...kernels.runtime.device import allows_tf32, autocast_dtype
from ...kernels.runtime.torch_private import (
    in_backward_pass,
    saved_tensor_hooks,
    version_of,
    without_any_autocast,
    without_dispatch_modes,
)
from .formulas import FORMULAS, Formula
from .rounding import FLOAT32_UNIT, disturbed
from .step import paths_in
from .verdict import DRAWS, Difference, Part, distance, judged

# A result passes at once if its scale is within one rounding, and its error within this many.
ROUNDINGS = 3
# Float32's long sums err by many of its roundings.
FINEST = 1e-4
TF32_UNIT, FP8_UNIT = 2.0**-10, 2.0**-4
THROUGH_ADAPTERS = ", through the adapters"

Results = dict[str, Tensor | None]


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
    least = TF32_UNIT if allows_tf32(tensors[0]) else FLOAT32_UNIT
    return max(least, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))


def _kept(value: Any) -> Callable[[], Any]:
    """Under checkpointing, an activation is made again in the backward pass, and takes no room until then."""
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


def _random_state(device: torch.device) -> Tensor:
    return (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@dataclass
class _Call:
    module: str
    formula: Formula
    device: torch.device
    unit: float
    random_state: Tensor
    errors: list[Difference] = field(default_factory=list)
    scales: list[Difference] = field(default_factory=list)

    def _run(self, compute: Any, args: Sequence[Any]) -> tuple[Any, ...]:
        """With the dropout masks that the call drew."""
        now = _random_state(self.device)
        _set_random_state(self.device, self.random_state)
        try:
            return _as_tuple(compute(*args))
        finally:
            _set_random_state(self.device, now)

    def outputs(self, compute: Any, args: Sequence[Any], incoming: Sequence[Any]) -> Results:
        with torch.no_grad():
            return _named(self.formula.outputs, self._run(compute, args))

    def gradients(self, compute: Any, args: Sequence[Any], incoming: Sequence[Any]) -> Results:
        with torch.enable_grad():
            pairs = zip(self._run(compute, args), incoming, strict=False)
            used = [(y, dy.to(y.dtype)) for y, dy in pairs if dy is not None and y.requires_grad]
        leaves = _named(self.formula.inputs, args, "gradient of ")
        wanted = {name: x for name, x in leaves.items() if x is not None and x.requires_grad}
        if not used:
            return {}
        ys, dys = zip(*used, strict=True)
        return dict(
            zip(wanted, torch.autograd.grad(ys, [*wanted.values()], dys, allow_unused=True), strict=True)
        )

    def judge(
        self,
        got: Results,
        evaluate: Callable[..., Results],
        args: Sequence[Any],
        incoming: Sequence[Any] = (),
        needed: Sequence[bool] = (),
    ) -> None:
        formula = self.formula
        # An NPU has no float64.
        wide = torch.float64 if self.unit <= TF32_UNIT and self.device.type != "npu" else torch.float32

        def results(compute: Any, change: Callable[[Tensor], Tensor], widens: bool = False) -> Results:
            def given(value: Any, needs_gradient: bool = False) -> Any:
                if _is_float(value):
                    return change(value.detach()).requires_grad_(needs_gradient)
                return wide if widens and isinstance(value, torch.dtype) else value

            inputs = [given(*pair) for pair in itertools.zip_longest(args, needed, fillvalue=False)]
            return evaluate(compute, inputs, list(map(given, incoming)))

        exact, terms = results(formula.compute, lambda x: x.to(wide), True), {}
        exact = {name: x for name, x in exact.items() if x is not None and x.isfinite().all()}
        if formula.past_adapters is not None and (name := "gradient of x") in exact:
            term = exact[name] - results(formula.past_adapters, lambda x: x.to(wide), True)[name]  # type: ignore[operator]
            # A smaller one is lost in the rounding of the sum.
            if term.norm() > self.unit * exact[name].norm():  # type: ignore[union-attr]
                terms[name] = term

        def measured(found: Results) -> dict[str, float]:
            values = {}
            for name, want in exact.items():
                values[name], values[f"scale of the {name}"] = distance(found[name], want)
                if name in terms:
                    scale = distance(found[name], want, terms[name]).scale
                    values[f"scale of the {name}{THROUGH_ADAPTERS}"] = scale
            return values

        def draw(seed: int) -> dict[str, float]:
            unit = FLOAT32_UNIT if formula.rounds_alike else FP8_UNIT if formula.fp8 else self.unit
            seeds = itertools.count(seed << 8)
            return measured(results(formula.compute, lambda x: disturbed(x, unit, next(seeds))))

        errors, unit = measured(got), max(self.unit, FINEST)
        error, scale = (ROUNDINGS * FP8_UNIT, ROUNDINGS * unit) if formula.fp8 else (ROUNDINGS * unit, unit)
        least = {name: error if name in exact else scale for name in errors}
        for d in judged(errors, least, map(draw, range(DRAWS))):
            # A gradient of zero has no scale to resolve.
            if d.name in exact or d.error:
                found = Difference(f"{formula.op}: the {d.name}", d.error, d.tolerance)
                (self.errors if d.name in exact else self.scales).append(found)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """The formulas are no part of the step, so its autocast and selective checkpointing must miss them."""
    with without_any_autocast(), without_dispatch_modes():
        yield


class Judge(contextlib.ExitStack):
    """While active, it judges the ops that the modules of `model` call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths = paths_in(model)
        self.overwritten: set[str] = set()
        self._calls: list[_Call] = []
        for function in FORMULAS:
            for name, watch in (("forward", self._forward), ("backward", self._backward)):
                self.callback(setattr, function, name, vars(function)[name])
                setattr(function, name, staticmethod(watch(function, getattr(function, name))))

    def parts(self) -> list[Part]:
        """One for each op of each module, in the order of the forward pass."""
        found: dict[tuple[str, str, str], Part] = {}
        for call in self._calls:
            key = call.module, call.formula.switch, call.formula.op
            part = found.get(key, Part(call.module, call.formula.switch, (), ()))
            found[key] = replace(
                part, errors=(*part.errors, *call.errors), scales=(*part.scales, *call.scales)
            )
        return [part for part in found.values() if part.errors]

    def _forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(ctx: Any, *args: Any) -> Any:
            if running.module not in self.paths:
                return forward(ctx, *args)
            formula, device = FORMULAS[function], args[0].device
            formula = formula if isinstance(formula, Formula) else formula(*args)
            call = _Call(self.paths[running.module], formula, device, _unit_of(args), _random_state(device))
            self._calls.append(call)
            ctx.judged = call, list(map(_kept, args)) if True in ctx.needs_input_grad else []
            result = forward(ctx, *args)
            if not in_backward_pass():
                with _unseen():
                    call.judge(_named(formula.outputs, _as_tuple(result)), call.outputs, args)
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
                self.overwritten.add(f"{call.formula.op} in {call.module}")
                return result
            got = _named(call.formula.inputs, _as_tuple(result), "gradient of ")
            with _unseen():
                call.judge(got, call.gradients, args, incoming, ctx.needs_input_grad)
            return result

        return watched
