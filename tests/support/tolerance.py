"""The one judge of every comparison that takes plain PyTorch's own error as its yardstick."""

import math
import statistics
from typing import NamedTuple

import torch

# A sum with so few elements may cancel, or be accurate by chance.
FEW_ELEMENTS = 100
# However noisy plain PyTorch is, a larger tensor that is missing or doubled fails.
CEILING = 0.5
# The directions that noise is trusted to spread over. It comes from the tokens, and a test has only dozens.
DIRECTIONS = 25


class Error(NamedTuple):
    """How far a tensor is from its reference, relative to the reference's norm."""

    distance: float
    # The part of the distance that lies along the reference: 0.01 for a tensor that is 1% too large.
    scale: float = 0.0
    elements: int = 1
    # How many elements hold most of the reference's norm.
    spread: float = 1.0


class Finding(NamedTuple):
    subject: str
    error: float
    plain: float
    allowed: float

    def __str__(self):
        return (
            f"{self.subject} is off by {self.error:.2e}, where plain PyTorch is off by {self.plain:.2e} "
            f"and {self.allowed:.2e} is allowed"
        )


def error_of(value, reference):
    reference = reference.detach().double()
    gap = value.detach().to(reference.device).double() - reference
    squares = reference.square()
    total = squares.sum()
    if total == 0:
        return Error(math.inf if gap.any() else 0.0, elements=gap.numel())
    distance, scale = gap.norm() / total.sqrt(), (gap * reference).sum().abs() / total
    return Error(float(distance), float(scale), gap.numel(), float(1 / (squares / total).square().sum()))


def errors_of(values, references):
    return {name: error_of(values[name], reference) for name, reference in references.items()}


def coarsest(*dtypes):
    floats = (dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps)


def findings(name, error, plain, bound, precision):
    allowed = bound(name, plain.distance)
    if error.elements > FEW_ELEMENTS:
        allowed = min(allowed, CEILING)
    yield Finding(name, error.distance, plain.distance, allowed)
    if precision.itemsize == 2:
        # In 16 bits, a wrong factor of a few percent hides in the noise. But noise that is spread over d
        # directions has only 1/√d of itself along the reference, and five times that is allowed. The noise is
        # what lies across the reference, or if that is little by chance, a third of the distance allowed.
        across = math.sqrt(max(error.distance**2 - error.scale**2, 0.0))
        by_chance = 5 / math.sqrt(min(error.spread, DIRECTIONS)) * max(across, allowed / 3)
        one_rounded_factor = torch.finfo(precision).eps / 2
        as_in_plain = bound(name, plain.scale) - bound(name, 0.0)
        allowed = max(by_chance, one_rounded_factor, as_in_plain)
        yield Finding(f"the scale of {name}", error.scale, plain.scale, allowed)


def assert_within(errors, draws, bound, precision, alike=False):
    """Each of `errors` is at most `bound(name, plain PyTorch's error)`.

    `draws` yields plain PyTorch's errors, on nearly the same inputs each time. One may be small by chance, so
    another is taken while anything fails, and the largest counts. If the tensors are `alike`, as a model's
    gradients are, none is held below the typical one. `precision` is the coarsest dtype that was computed in.
    """
    largest = dict.fromkeys(errors, Error(0.0))
    for draw in draws:
        for name, drawn in draw.items():
            assert not math.isnan(drawn.distance), f"plain PyTorch's {name} is not finite"
            largest[name] = Error(*map(max, largest[name], drawn))
        typical = statistics.median([own.distance for own in largest.values() if own.distance] or [0.0])
        assert typical < torch.finfo(precision).eps ** 0.5, (
            f"plain PyTorch is typically off by {typical:.2e}, which is too much to judge by"
        )
        failed = []
        for name, own in largest.items():
            plain = own._replace(distance=max(own.distance, typical)) if alike else own
            found = findings(name, errors[name], plain, bound, precision)
            failed += [finding for finding in found if not finding.error <= finding.allowed]
        if not failed:
            return
    raise AssertionError("\n".join(map(str, failed)))
