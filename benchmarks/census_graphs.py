"""Whether a patched model replays its layers and its decoding. Without a GPU, graphs are imitated."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from kernelgraft.graft.probe import agree
from kernelgraft.graft.records import RECORDS
from kernelgraft.step.state import StepState

from .publish import ROOT

STEPS = 3


def _step(model: Any, batch: dict[str, Any]) -> list[Any]:
    loss = model(**batch).loss
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    found = [loss.detach(), torch.cat(gradients)]
    model.zero_grad()
    return found


@contextlib.contextmanager
def _with_graphs() -> Iterator[None]:
    if (tests := str(ROOT / "tests")) not in sys.path:
        sys.path += [tests, str(ROOT / "examples")]
    from support.graphs import with_graphs

    with pytest.MonkeyPatch.context() as changes:
        for _ in inspect.unwrap(with_graphs)(changes):
            yield


def _states(model: Any) -> list[StepState]:
    return [state for module in model.modules() if module in RECORDS and (state := RECORDS[module].step)]


def decodes(model: Any, batch: dict[str, Any]) -> bool:
    """Generate from the batch's rows, padded on the left. Raises if the unpatched model has other logits."""
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    prompts = {
        name: torch.stack(list(map(torch.roll, x, shifts))) if x.shape == batch["input_ids"].shape else x
        for name, x in batch.items()
        if name not in ("labels", "use_cache")
    }
    with _with_graphs():
        from support.generation import forced
        from support.steps import unpatched_copy

        options = {"batch": prompts, "use_cache": True, "do_sample": False, "num_beams": 1}
        try:
            expected = forced(unpatched_copy(model.eval()), **options)["logits"]
        except Exception:
            # The shrunken model cannot generate unpatched either.
            return False
        if not agree([expected], [forced(model, **options)["logits"]]):
            raise ValueError("generate gave other logits than the unpatched model")
    return any(state.decoded_by_graphs for state in _states(model))


def replays(model: Any, batch: dict[str, Any]) -> bool:
    """Train for a few steps. Raises if a model without dropout then gives another loss or gradient."""
    with _with_graphs():
        before = torch.get_rng_state()
        first, *_, last = (_step(model, batch) for _ in range(STEPS))
    if (
        torch.equal(before, torch.get_rng_state())
        and not torch.cuda.is_available()
        and not agree(first, last)
    ):
        raise ValueError(f"step {STEPS} gave another loss or gradient than the first")
    return any(state.total("replayed") for state in _states(model))
