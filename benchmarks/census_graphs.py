"""Whether a patched model replays its layers. Without a GPU, the tests' imitation of CUDA graphs tells."""

import inspect
import sys
from typing import Any

import pytest
import torch

from kernelgraft.graft.probe import agree
from kernelgraft.graft.records import RECORDS

from .publish import ROOT

STEPS = 3


def _step(model: Any, batch: dict[str, Any]) -> list[Any]:
    loss = model(**batch).loss
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    found = [loss.detach(), torch.cat(gradients)]
    model.zero_grad()
    return found


def replays(model: Any, batch: dict[str, Any]) -> bool:
    """Train for a few steps. Raises if a model without dropout then gives another loss or gradient."""
    if (tests := str(ROOT / "tests")) not in sys.path:
        sys.path += [tests, str(ROOT / "examples")]
    from support.graphs import with_graphs

    with pytest.MonkeyPatch.context() as changes:
        for _ in inspect.unwrap(with_graphs)(changes):
            before = torch.get_rng_state()
            first, *_, last = (_step(model, batch) for _ in range(STEPS))
    states = [RECORDS[module].step for module in model.modules() if module in RECORDS]
    if (
        torch.equal(before, torch.get_rng_state())
        and not torch.cuda.is_available()
        and not agree(first, last)
    ):
        raise ValueError(f"step {STEPS} gave another loss or gradient than the first")
    return any(state.total("replayed") for state in states if state is not None)
