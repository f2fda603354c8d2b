"""Compare what `generate` computes on a patched model with the unpatched model's, in float64."""

import copy

import torch
from transformers import LogitsProcessor

from support import DEVICE
from support.accuracy import nudged
from support.models import PAD
from support.steps import FURTHER_DRAWS, in_float64, model_bound, unpatched_copy
from support.tolerance import assert_within, coarsest, errors_of

# Two equal prompts, one that begins as they do, and a short one. The longest is longer than any window.
PROMPTS = ("the same prompt: yes", "the same prompt: no!", "the same prompt: yes", "hi")


def prompts(texts=PROMPTS, side=str.rjust):
    width = max(map(len, texts))
    tokens = torch.tensor([list(side(text, width, "_").encode()) for text in texts], device=DEVICE)
    real = tokens != ord("_")
    return {"input_ids": tokens.masked_fill(~real, PAD), "attention_mask": real.long()}


class Forcing(LogitsProcessor):
    """Keeps each step's logits, and dictates the tokens, so that no rounding can change them."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(scores.clone())
        tokens = 3 + (7 * len(self.seen) + 11 * torch.arange(len(scores), device=scores.device)) % 120
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0.0)


def tensors_of(cache):
    found = {}
    for index, layer in enumerate(cache.layers):
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            x = getattr(layer, name, None)
            if (x := x.get(0) if isinstance(x, dict) else x) is not None:
                found[f"{name} of layer {index}"] = x
    return found


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def forced(model, batch=None, autocast=None, max_new_tokens=12, **options):
    """The logits of all steps, and the cache if that is returned."""
    forcing = Forcing()
    wide = next(model.parameters()).dtype == torch.float64
    batch = {
        name: x.double() if wide and x.is_floating_point() else x for name, x in (batch or prompts()).items()
    }
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None and not wide):
        output = model.generate(**batch, max_new_tokens=max_new_tokens, logits_processor=[forcing], **options)
    cache = {} if isinstance(output, torch.Tensor) else tensors_of(cache_of(output))
    return {"logits": torch.stack(forcing.seen), **cache}


def assert_decodes_alike(model, run=forced, precision=None, twins=None):
    """`twins` are the unpatched model and that in float64, for one that cannot be copied."""
    plain = twins[0] if twins else unpatched_copy(model)
    if precision is not None:
        plain.set_experts_implementation("eager")
    truth, found = run(twins[1] if twins else in_float64(copy.deepcopy(plain))), run(model)
    expected = run(plain)
    assert {name: (x.shape, x.dtype) for name, x in found.items()} == {
        name: (x.shape, x.dtype) for name, x in expected.items()
    }

    def draws():
        yield errors_of(expected, truth)
        for seed in range(0 if twins else FURTHER_DRAWS):
            other = copy.deepcopy(plain)
            other.load_state_dict(nudged(other.state_dict(), seed))
            yield errors_of(run(other), run(in_float64(other)))

    precision = coarsest(precision, *(x.dtype for x in model.parameters() if x.is_floating_point()))
    assert_within(errors_of(found, truth), draws(), model_bound, precision, alike=True)
