"""Real text as batches, and one training step compared with the unpatched model's."""

import contextlib
import copy
import functools
import random
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence

from kernelgraft.patching.apply import unpatch
from kernelgraft.patching.verify.choices import same_choices
from support import DEVICE
from support.accuracy import nudged, relative_error
from support.models import PAD

# A whole model's error is a sum of many roundings, so two equally good versions differ more than two ops do.
MODEL_ALLOWANCE = 3


@functools.cache
def records(count):
    """Pieces of Python's manual, a byte per token, of unequal length and with a masked prompt."""
    text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
    rng = random.Random(0)
    made = []
    for _ in range(count):
        start, length, prompt = rng.randrange(len(text) - 40), rng.randint(12, 32), rng.randint(1, 8)
        tokens = list(text[start : start + length])
        made.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return made


def collate(rows):
    def padded(name, filler):
        return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=filler)

    input_ids = padded("input_ids", PAD)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PAD).long(),
        "labels": padded("labels", -100),
    }


def a_batch(size=3):
    return {name: value.to(DEVICE) for name, value in collate(records(size)).items()}


def own_loss(output):
    return output.loss


def step(model, batch=None, objective=own_loss, autocast=None, choices=None):
    """The loss and every gradient. Steps that share a dict of `choices` route alike."""
    model.zero_grad(set_to_none=True)
    torch.manual_seed(2)
    with contextlib.nullcontext() if choices is None else same_choices(model, choices):
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            loss = objective(model(**batch or a_batch()))
        loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad(set_to_none=True)
    return {"loss": loss.detach(), **gradients}


def unpatched_copy(model):
    plain = copy.deepcopy(model)
    unpatch(plain)
    return plain


def in_float64(model):
    # The grouped matmul has no float64.
    model.set_experts_implementation("eager")
    return model.double()


class Expected:
    """An unpatched step in float64, and how far the unpatched step in the model's own dtypes is from it."""

    def __init__(self, model, batch=None, objective=own_loss, autocast=None):
        self.model = unpatched_copy(model)
        if autocast is not None:
            # Of Transformers' implementations only this one follows autocast, as our experts do.
            self.model.set_experts_implementation("eager")
        self.run = functools.partial(step, batch=batch, objective=objective, autocast=autocast, choices={})
        self.plain, self.truth, errors = self.measure(self.model)
        # A value may be accurate by chance, so none is held below the typical error.
        typical = sorted(errors.values())[len(errors) // 2]
        self.errors = {name: max(error, typical) for name, error in errors.items()}

    def measure(self, model):
        plain, truth = self.run(model), self.run(in_float64(copy.deepcopy(model)), autocast=None)
        return plain, truth, {name: relative_error(plain[name], exact) for name, exact in truth.items()}

    @functools.cached_property
    def further_errors(self):
        """The errors of nearly the same model. A clamp or a cancelling sum makes them vary tenfold."""
        found = []
        for seed in range(6):
            model = copy.deepcopy(self.model)
            model.load_state_dict(nudged(model.state_dict(), seed))
            found.append(self.measure(model)[2])
        return found

    def assert_met_by(self, model):
        found = self.run(model)
        assert found.keys() == self.truth.keys()
        for name, exact in self.truth.items():
            assert found[name].dtype == self.plain[name].dtype, name
            error, allowed = relative_error(found[name], exact), MODEL_ALLOWANCE * self.errors[name]
            if error > allowed:
                allowed = max(allowed, *(MODEL_ALLOWANCE * errors[name] for errors in self.further_errors))
            assert error <= allowed, f"{name} is off by {error:.2e}, where {allowed:.2e} is allowed"


def assert_same_step(model, batch=None, objective=own_loss, autocast=None):
    Expected(model, batch, objective, autocast).assert_met_by(model)


def assert_bit_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
