"""The memory plan's estimates, against what the published jobs took."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import benchmarks
from benchmarks.jobs import JOBS
from benchmarks.models import config_of
from benchmarks.studies import cards
from kernelgraft.commands.bench.estimate import Estimator
from kernelgraft.commands.bench.plan import Plan

pytestmark = pytest.mark.slow
H100_GIB = 79
PUBLISHED = json.loads((Path(benchmarks.__file__).parent / "published/jobs.json").read_text())
# The estimate of `kernelgraft bench` knows only a language model's own batches and loss.
PLAIN = [
    job
    for job in JOBS.values()
    if not (job.prompts or job.objective.auto_class or job.evaluates or job.switches)
]


def estimate_of(job, gib):
    config = config_of(job.model.model_type, job.model.config)
    plan = Plan(job.name, config, 0, job.batch, job.steps, job.lora, job.checkpointing, job.switches, ())
    return Estimator(replace(plan, qlora=job.nf4, memory=gib)).of(job.batch)


@pytest.mark.parametrize(
    "job", [job for job in PLAIN if job.name in PUBLISHED and not job.cap], ids=lambda job: job.name
)
def test_a_published_job_needs_no_leaner_plan(job):
    found = estimate_of(job, H100_GIB)
    assert found["peak_memory_gib"] <= PUBLISHED[job.name]["contenders"]["kernelgraft"]["reserved_mib"] / 1024
    assert found["fits"] and not found["tile"] and not found["offloaded_layers"]
    assert found["recomputed_layers"] == found["layers"] * job.checkpointing


@pytest.mark.parametrize("job", [job for job in PLAIN if job.cap], ids=lambda job: job.name)
def test_a_job_under_a_cap_is_estimated_to_fit(job):
    found = estimate_of(job, job.cap)
    assert found["fits"]


@pytest.mark.parametrize(
    "entry", [entry for turn in cards.TURNS for entry in turn], ids=lambda entry: entry.model.name
)
def test_the_table_of_cards_starts_at_the_first_that_holds_the_weights(entry):
    job = replace(JOBS["job qlora-8b"], model=entry.model, lora=entry.lora)
    weights = estimate_of(job, H100_GIB)["weights_gib"]
    assert entry.first_card == min(card for card, gib in cards.CAPS.items() if gib > weights)
