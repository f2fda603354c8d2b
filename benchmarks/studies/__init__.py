"""Measurements that are no race on one step. Each returns what goes into results.json."""

from collections.abc import Callable
from typing import Any

from .curves import loss_curves
from .first_step import first_steps
from .length import growth, longest_sequences

FIRST_STEP, CURVES, GROWTH, LONGEST = (
    "study first step",
    "study loss curves",
    "study growth",
    "study longest sequence",
)

STUDIES: dict[str, Callable[[], Any]] = {
    FIRST_STEP: first_steps,
    CURVES: loss_curves,
    GROWTH: growth,
    LONGEST: longest_sequences,
}
