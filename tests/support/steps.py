"""Real text as batches, and one training step compared with the unpatched model's."""

import contextlib
import copy
import functools
import random
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence

from kernelgraft.patching.apply import unpatch
from kernelgraft.verify.choices import same_choices
from support import DEVICE
from support.accuracy import nudged
from support.models import PAD
from support.tolerance import assert_within, coarsest, errors_of

# A whole model's error is a sum of many roundings, so two equally good versions differ more than two ops do.
MODEL_ALLOWANCE = 3
FURTHER_DRAWS = 6


def model_bound(name, plain_error):
    return MODEL_ALLOWANCE * plain_error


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


def batch_of(*rows):
    """Each row is a string with a 1 for each real token. No label is predicted from padding."""
    mask = torch.tensor([[int(flag) for flag in row] for row in rows], device=DEVICE)
    tokens = torch.randint(3, 100, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    scored = mask.bool() & mask.roll(1, 1).bool()
    return {
        "input_ids": tokens.masked_fill(mask == 0, PAD),
        "attention_mask": mask,
        "labels": tokens.masked_fill(~scored, -100),
    }


def right_padded():
    return batch_of("1" * 20 + "00", "1" * 5 + "0" * 17, "1" * 11 + "0" * 11)


def own_loss(output):
    return output.loss


def step(model, batch=None, objective=own_loss, autocast=None, choices=None):
    """The loss and every gradient. Steps that share a dict of `choices` route alike."""
    model.zero_grad(set_to_none=True)
    torch.manual_seed(2)
    if batch and "pixel_values" in batch:
        batch = batch | {"pixel_values": batch["pixel_values"].to(model.dtype)}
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

    def __init__(self, model, batch=None, objective=own_loss, autocast=None, nudged_in=None):
        self.model, self.nudged_in = unpatched_copy(model), nudged_in
        if autocast is not None:
            # Of Transformers' implementations only this one follows autocast, as our experts do.
            self.model.set_experts_implementation("eager")
        self.run = functools.partial(step, batch=batch, objective=objective, autocast=autocast, choices={})
        self.precision = coarsest(autocast, *(parameter.dtype for parameter in model.parameters()))
        self.plain, self.truth = self.plain_and_true(self.model)
        self.drawn = [errors_of(self.plain, self.truth)]

    def plain_and_true(self, model):
        return self.run(model), self.run(in_float64(copy.deepcopy(model)), autocast=None)

    def draws(self):
        """Then the errors of nearly the same model. A clamp or a cancelling sum makes them vary tenfold."""
        yield from self.drawn
        for seed in range(len(self.drawn) - 1, FURTHER_DRAWS):
            model = copy.deepcopy(self.model)
            model.load_state_dict(nudged(model.state_dict(), seed, self.nudged_in))
            self.drawn.append(errors_of(*self.plain_and_true(model)))
            yield self.drawn[-1]

    def assert_met_by(self, model):
        self.assert_met_in(self.run(model))

    def assert_met_in(self, found):
        """On some processors this runs the unpatched model again, so upstream's code must be as it was."""
        assert found.keys() == self.truth.keys()
        for name, value in self.plain.items():
            assert found[name].dtype == value.dtype, name
        assert_within(errors_of(found, self.truth), self.draws(), model_bound, self.precision, alike=True)


def assert_same_step(model, batch=None, objective=own_loss, autocast=None, nudged_in=None):
    Expected(model, batch, objective, autocast, nudged_in).assert_met_by(model)


def assert_bit_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
