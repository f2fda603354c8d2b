"""Thirty optimizer steps through Trainer, patched against unpatched, on padded batches with masked prompts.

The yardstick is an unpatched run in float64. The patched run may be as far from it as the unpatched run in
the same precision is, times the allowance for whole models.
"""

import contextlib
import functools
import itertools
import re
from dataclasses import dataclass

import pytest
import torch
from support import DEVICE, launches
from support.accuracy import nudged
from support.graphs import dropped, replayed
from support.images import QWEN3_VL_IMAGES, collate_with_images
from support.models import (
    EXPERTS,
    GEMMA3,
    GEMMA4,
    GLM5_NEXT,
    LLAMA,
    MODELS,
    MODERNBERT,
    NEMOTRON,
    NEMOTRON_H,
    PHI3,
    QWEN3_NEXT,
    WITHOUT_A_TABLE,
    slow_unless,
    with_lora,
)
from support.older import keeps_its_padding, skip_if_it_keeps_its_padding
from support.runs import DRAWS, has_experts
from support.steps import collate, in_float64, model_bound, records
from support.tolerance import Error, assert_within, errors_of
from support.training import arguments, logged_losses, make_trainer

from kernelgraft.verify.choices import same_choices

STEPS = 30


@dataclass(frozen=True)
class Scenario:
    bf16: bool
    lora: bool
    checkpointing: bool = False
    accumulation: int = 1


SCENARIOS = {
    "fp32-full-accumulation": Scenario(bf16=False, lora=False, accumulation=2),
    "bf16-full-checkpointing": Scenario(bf16=True, lora=False, checkpointing=True),
    "fp32-lora": Scenario(bf16=False, lora=True),
    "bf16-lora-checkpointing": Scenario(bf16=True, lora=True, checkpointing=True),
}


class ChoicesByCall(dict):
    """The routers' choices in each call of a model. One flipped near-tie would send a run another way."""

    def follow(self, model):
        self.call = 0
        model.register_forward_pre_hook(lambda *_: setattr(self, "call", self.call + 1))
        return same_choices(model, self)

    def setdefault(self, key, own):
        return super().setdefault((self.call, key), own)


def projections(model):
    """By their full names. PEFT takes a bare gate_proj to mean the experts too."""
    return [
        name
        for name, m in model.named_modules()
        if isinstance(m, torch.nn.Linear) and re.search(r"proj|\.W", name)
    ]


def with_masked_tokens(rows):
    """For an encoder: every third token is hidden, and only those are scored."""
    batch = collate(rows)
    hidden = batch["attention_mask"].bool() & (torch.arange(batch["input_ids"].shape[1]) % 3 == 1)
    tokens = batch["input_ids"]
    return batch | {"input_ids": tokens.masked_fill(hidden, 0), "labels": tokens.masked_fill(~hidden, -100)}


def collator_of(row, model):
    if row is QWEN3_VL_IMAGES:
        return functools.partial(collate_with_images, model.config)
    return with_masked_tokens if row.is_encoder else collate


def train(row, scenario, folder, choices, *, patched=False, exact=False, nudge=None):
    # As people train: only frozen weights are kept in bf16.
    dtype = torch.bfloat16 if scenario.bf16 and scenario.lora else torch.float32
    # At a clamp that is met, any rounding flips gradients, and plain PyTorch is too far off to judge by.
    wide_clamp = {"swiglu_limit": 10.0} if "swiglu_limit" in row.config else {}
    # Without shared choices, no near-tie may be left to flip.
    all_experts = (
        {"num_experts_per_tok": EXPERTS["n_routed_experts"]} if choices is None and has_experts(row) else {}
    )
    model = row.build(dtype=dtype, **row.shallow | wide_clamp | all_experts)
    if scenario.lora and row in (GEMMA4, GLM5_NEXT):
        # With stronger adapters, these plain models are too noisy to judge by, Gemma 4 even in float32.
        model = with_lora(model, r=16, lora_alpha=4)
    elif scenario.lora and choices is None:
        # At the tests' usual scale of 2, these adapters make plain Qwen3-Next too noisy in bf16 to judge by.
        model = with_lora(model, r=16, lora_alpha=16, target_modules=projections(model))
    elif scenario.lora:
        model = with_lora(model)
    if nudge is not None:
        model.load_state_dict(nudged(model.state_dict(), nudge))
    model = in_float64(model) if exact else model
    trained = [p for p in model.parameters() if p.requires_grad]
    start = torch.nn.utils.parameters_to_vector(trained).detach().double()
    args = arguments(
        folder,
        use_kernelgraft=patched,
        kernelgraft_config={"strict": True},
        max_steps=STEPS,
        # At the usual 1e-8, one gradient element near zero turns its rounding into a whole step.
        adam_epsilon=1e-5,
        bf16=scenario.bf16 and not exact,
        checkpointing=scenario.checkpointing,
        gradient_accumulation_steps=scenario.accumulation,
    )
    trainer = make_trainer(model, args)
    trainer.data_collator = collator_of(row, model)
    batch = {name: x.to(DEVICE) for name, x in trainer.data_collator(records(8)).items()}
    with contextlib.nullcontext() if choices is None else choices.follow(model):
        trainer.train()
        assert bool(dropped(model)) == (patched and not keeps_its_padding(row))
        # The hooks that share the choices keep the layers from being replayed.
        assert replayed(model) == (STEPS - 1 if patched and choices is None else 0)
        with torch.no_grad():
            logits = model.eval()(**batch).logits[batch["attention_mask"].bool()]
    return {
        "losses": torch.tensor(logged_losses(trainer), dtype=torch.float64),
        # The weights themselves are mostly their starting values, which would hide a difference.
        "change in weights": torch.nn.utils.parameters_to_vector(trained).detach().double() - start,
        "logits": logits,
    }


def errors(run, truth):
    """Of the losses, the largest in any step."""
    gaps = (run["losses"] - truth["losses"]).abs()
    return errors_of(run, truth) | {"losses": Error(float(gaps.max() / truth["losses"].min()))}


def bound(quantity, plain_error):
    # Trainer logs its losses in float32.
    return model_bound(quantity, plain_error) + (quantity == "losses") * torch.finfo(torch.float32).eps


def is_quick(row, name):
    """Each scenario once."""
    return row is (NEMOTRON if name == "bf16-full-checkpointing" else LLAMA)


@pytest.mark.parametrize(
    ("row", "name"),
    [slow_unless(is_quick(r, n), r, n) for r in [*MODELS, *WITHOUT_A_TABLE, MODERNBERT] for n in SCENARIOS],
    ids=str,
)
def test_training_follows_the_unpatched_model(row, name, tmp_path):
    assert_follows(row, name, tmp_path, ChoicesByCall())


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_training_with_images_follows_the_unpatched_model(name, tmp_path):
    assert_follows(QWEN3_VL_IMAGES, name, tmp_path, ChoicesByCall())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16-full-checkpointing", "bf16-lora-checkpointing"])
@pytest.mark.parametrize(
    "row",
    [LLAMA, NEMOTRON, NEMOTRON_H, QWEN3_NEXT, GEMMA3, PHI3, GEMMA4, QWEN3_VL_IMAGES, MODERNBERT],
    ids=repr,
)
def test_training_on_replayed_layers_follows_the_unpatched_model(row, name, tmp_path):
    skip_if_it_keeps_its_padding(row)
    assert_follows(row, name, tmp_path, None)


def assert_follows(row, name, folder, choices):
    run = functools.partial(train, row, SCENARIOS[name], folder, choices)
    truth = run(exact=True)
    with launches() as launched:
        own = errors(run(), truth)
    assert not launched
    with launches() as launched:
        ours = run(patched=True)
    row.assert_kernels_ran(launched)
    losses = ours["losses"]
    assert len(losses) == STEPS
    assert losses[-5:].mean() < losses[:5].mean() - 0.1

    further = (errors(run(nudge=seed), run(nudge=seed, exact=True)) for seed in range(DRAWS - 1))
    precision = torch.bfloat16 if SCENARIOS[name].bf16 else torch.float32
    assert_within(errors(ours, truth), itertools.chain([own], further), bound, precision)
