"""Measurements that are no race on one step. Each returns what goes into results.json."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..jobs import GRPO_1B, GRPO_8B
from .cards import longest_rows
from .curves import loss_curves
from .decoding import PEERS, token_times
from .first_step import first_steps
from .length import growth, longest_sequences
from .rewards import reward_curves
from .verify import verify_at_size

FIRST_STEP = "study first step"
CURVES = "study loss curves"
GROWTH = "study growth"
LONGEST = "study longest sequence"
CARDS = "study cards"
VERIFY = "study verify"
REWARDS = "study reward curves"
DECODING_1B = "study decoding 1b"
DECODING_8B = "study decoding 8b"

STUDIES: dict[str, Callable[[], Any]] = {
    FIRST_STEP: first_steps,
    CURVES: loss_curves,
    GROWTH: growth,
    LONGEST: longest_sequences,
    CARDS: longest_rows,
    VERIFY: verify_at_size,
    REWARDS: reward_curves,
    DECODING_1B: partial(token_times, GRPO_1B, PEERS),
    DECODING_8B: partial(token_times, GRPO_8B),
}
