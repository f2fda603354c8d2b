"""Measurements that are no race on one step. Each returns what goes into results.json."""

from collections.abc import Callable
from typing import Any

from .curves import loss_curves
from .first_step import first_steps
from .length import growth, longest_sequences
from .verify import verify_at_size

FIRST_STEP = "study first step"
CURVES = "study loss curves"
GROWTH = "study growth"
LONGEST = "study longest sequence"
VERIFY = "study verify"

STUDIES: dict[str, Callable[[], Any]] = {
    FIRST_STEP: first_steps,
    CURVES: loss_curves,
    GROWTH: growth,
    LONGEST: longest_sequences,
    VERIFY: verify_at_size,
}
