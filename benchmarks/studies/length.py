"""Long inputs: how time and memory grow, and the longest sequence that trains."""

from typing import Any

import torch

from ..case import OURS
from ..measure import parts_of
from ..rehearsal import release
from ..timing import kernel_times, peak_bytes
from .one_pass import BY_MODEL, one_pass

FACTORS = (1, 2, 5, 10)
# The dimension of the batch that grows. In DeepSeek-V4, Transformers' indexer is quadratic in the length.
GROWING = {"llama-1b": 1, "qwen3-next": 1, "deepseek-v4": 0}
LENGTH_STEP = 8192
# The memory plan would go on to rows whose step takes minutes.
MOST_STEPS = 16


def _one_size(name: str, batch: list[int]) -> dict[str, Any]:
    with one_pass(name, OURS, batch) as step:
        peak, _ = peak_bytes(step)
        return {"peak_mib": peak / 2**20, "parts_ms": parts_of(kernel_times([step])[0])}


def growth() -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for name, dim in GROWING.items():
        usual = BY_MODEL[name].batch
        for factor in FACTORS:
            batch = [usual.rows, usual.longest]
            batch[dim] *= factor
            try:
                measured = _one_size(name, batch)
            except torch.OutOfMemoryError:
                measured = {"error": "out of memory"}
            release()
            found.setdefault(name, []).append({"batch": batch, **measured})
    return found


def _peak(contender: str, length: int) -> int | None:
    """The bytes that a step on one sequence needs, or None if it runs out of memory."""
    try:
        with one_pass("llama-1b", contender, (1, length)) as step:
            return peak_bytes(step)[0]
    except torch.OutOfMemoryError:
        return None
    finally:
        release()


def _longest(contender: str) -> int:
    small, double = (_peak(contender, steps * LENGTH_STEP) for steps in (1, 2))
    if small is None or double is None:
        return LENGTH_STEP * (small is not None)
    # A long step takes many seconds, so the search starts where a straight line meets the card's memory.
    steps = 1 + (torch.cuda.mem_get_info()[1] - small) // (double - small)
    if _peak(contender, steps * LENGTH_STEP) is None:
        steps -= 1
        while _peak(contender, steps * LENGTH_STEP) is None:
            steps -= 1
    else:
        while steps < MOST_STEPS and _peak(contender, (steps + 1) * LENGTH_STEP) is not None:
            steps += 1
    return steps * LENGTH_STEP


def longest_sequences() -> dict[str, int]:
    # Liger goes last, since it replaces names in Transformers' own module.
    return {contender: _longest(contender) for contender in (OURS, "eager", "Liger")}
