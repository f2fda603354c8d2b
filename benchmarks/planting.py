"""Plants faults in the kernels' gradients, to show what a check can see."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from kernelgraft.patching.verify import Verdict
from kernelgraft.patching.verify.formulas import FORMULAS
from kernelgraft.patching.verify.ops import THROUGH_ADAPTERS


def gradients_through(function: Any, change: Callable[[int, Tensor], Tensor]) -> Any:
    """While active, `change` gets the position and the value of each gradient that `function` makes."""
    original = function.backward

    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        found = original(ctx, *incoming)
        found = found if isinstance(found, tuple) else (found,)
        return tuple(None if g is None else change(position, g) for position, g in enumerate(found))

    return mock.patch.object(function, "backward", staticmethod(backward))


@contextlib.contextmanager
def every_gradient_scaled(factor: float) -> Iterator[None]:
    with contextlib.ExitStack() as faults:
        for function in FORMULAS:
            faults.enter_context(gradients_through(function, lambda _, gradient: factor * gradient))
        yield


def caught(verdict: Verdict) -> dict[str, bool]:
    """For each gradient of each op, whether its scale failed in any of the op's calls."""
    found: dict[str, bool] = {}
    for scale in (scale for part in verdict.parts for scale in part.scales):
        if "gradient" in scale.name and not scale.name.endswith(THROUGH_ADAPTERS):
            found[scale.name] = found.get(scale.name, False) or not scale.ok
    return found
