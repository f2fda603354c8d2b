"""How far two results lie apart, and what the user reads of it."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

# How many times plain PyTorch's own response to rounding a difference may be.
ALLOWANCE = 4.0
# The response of a sum that cancels, or of a value next to a clamp's limit, varies tenfold between draws of
# the noise. So a mismatch is believed only after this many.
DRAWS = 12


class Distance(NamedTuple):
    # Both are shares of the reference's size. `scale` is the part of `error` that lies along the reference.
    error: float
    scale: float


def distance(got: Tensor | None, want: Tensor | None, along: Tensor | None = None) -> Distance:
    """How far `got` is from `want`, relative to that or to its term `along`. None counts as zeros."""
    if want is None or not want.numel():
        return Distance(*[math.inf if got is not None and got.any() else 0.0] * 2)
    dtype = torch.promote_types(want.dtype, torch.float32)
    along = want if along is None else along
    # The squares of a small gradient would underflow.
    amax = float(torch.linalg.vector_norm(along, math.inf)) or torch.finfo(torch.float32).tiny
    along, gap = along.to(dtype) / amax, want.to(dtype).neg()
    gap = (gap if got is None else gap.add_(got)).div_(amax)
    size = max(float(along.square().sum()), 1.0)
    error = math.sqrt(float(gap.square().sum()) / size)
    return Distance(error, abs(float(gap.mul_(along).sum())) / size)


@dataclass(frozen=True)
class Difference:
    """A value's relative distance from its reference, and the limit."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} is off by {_percent(self.error)}, where {_percent(self.tolerance)} is allowed"


def judged(
    errors: Mapping[str, float], least: Mapping[str, float], wider: Iterable[Mapping[str, float]]
) -> list[Difference]:
    """Give each error its limit. While one fails, take `wider` ones from further draws of rounding."""
    found, wider = [Difference(name, error, least[name]) for name, error in errors.items()], iter(wider)
    while not all(d.ok for d in found) and (limits := next(wider, None)) is not None:
        # A draw that overflowed excuses nothing.
        found = [
            replace(d, tolerance=limits[d.name])
            if not d.ok and d.tolerance < limits[d.name] < math.inf
            else d
            for d in found
        ]
    return found


@dataclass(frozen=True)
class Part:
    """One op of a module, or the replay of a decoder's layers."""

    module: str
    switch: str
    errors: tuple[Difference, ...]
    scales: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in (*self.errors, *self.scales))


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if 0.995 <= share < 1e3 else f"{100 * share:.2g}%"


def _worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda d: (not d.ok, d.error / d.tolerance))


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if everything agrees. If not, `module` is the first swap that diverges, under `switch`."""

    # The whole model's loss and gradients.
    differences: tuple[Difference, ...]
    backend: str
    module: str | None = None
    switch: str | None = None
    parts: tuple[Part, ...] = ()
    unchecked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.differences) and all(each.ok for each in self.parts)

    def __bool__(self) -> bool:
        return self.ok

    def _mismatch(self) -> str:
        if failed := [part for part in self.parts if not part.ok]:
            count = f"{len(failed)} of {len(self.parts)} parts"
            worst = _worst((*failed[0].errors, *failed[0].scales))
        else:
            count = f"{sum(not d.ok for d in self.differences)} of {len(self.differences)} values"
            worst = _worst(self.differences)
        return (
            f"MISMATCH in {count} ({self.backend}): {worst}. "
            f"The first module that diverges is {self.module}; {self.switch}=False turns its kernel off."
        )

    def _resolution(self) -> Iterable[str]:
        if scales := [(d, part) for part in self.parts for d in part.scales]:
            usual = statistics.median_high(d.tolerance for d, _ in scales)
            line = f"{len(self.parts)} parts, each alone: their scale is right to {_percent(usual)}"
            if coarser := [(d, part) for d, part in scales if d.tolerance > usual]:
                d, part = max(coarser, key=lambda pair: pair[0].tolerance)
                line += (
                    f"; rounding blurs {len(coarser)} of their {len(scales)} results more, "
                    f"at worst to {_percent(d.tolerance)} ({d.name} in {part.module})"
                )
            yield line
        limits = [d.tolerance for d in self.differences]
        yield (
            f"the whole model against Transformers' code: right to {_percent(statistics.median(limits))} "
            f"at the median, and to {_percent(max(limits))} at worst"
        )

    def __repr__(self) -> str:
        if not self.ok:
            return self._mismatch()
        head = f"match: the loss and {len(self.differences) - 1} gradients agree ({self.backend})"
        lines = *self._resolution(), *(f"not checked: {what}" for what in self.unchecked)
        return "\n  ".join((head, *lines, *(f"note: {note}" for note in self.notes)))
