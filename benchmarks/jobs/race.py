"""Runs jobs: first every rehearsal side by side, and then one contender at a time, alone on the GPU."""

import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from kernelgraft.commands.bench.timing.batches import SPECIAL_TOKENS
from kernelgraft.commands.bench.timing.worker import TIMED_OUT, Worker

from . import tasks
from .contenders import PLAIN, TORCHAO, UNSLOTH, Contender
from .job import Job, Schedule
from .trainers import loads_from_disk
from .worker import workers

Entry = tuple[Job, Contender]
Found = dict[str, Any]
Scheduler = Callable[[Job], Schedule]
Start = Callable[[Contender], Worker]
# Whose process runs it, the task, and its arguments.
Chore = tuple[Contender, Callable[..., None], tuple[Any, ...]]


def _described(job: Job, schedule: Schedule) -> Found:
    image_tokens = job.image.tokens if job.image else 0
    batches = job.batches(schedule.steps * job.accumulation, len(SPECIAL_TOKENS) + 1)
    lengths = [[len(row["input_ids"]) + image_tokens for row in rows] for rows in batches]
    return {
        "model": job.model.name,
        "batch": job.shape,
        "training": job.training,
        "schedule": asdict(schedule),
        "real_tokens": sum(map(sum, lengths)) / schedule.steps,
        "padded_tokens": sum(len(rows) * max(rows) for rows in lengths) / schedule.steps,
        "contenders": {},
    }


def _summary(found: Found) -> str:
    words = []
    if "ms" in found:
        words += [
            f"{found['ms']:.1f} ms, {found['reserved_mib'] / 1024:.1f} GiB",
            f"first pass {found['first_pass_ms']:.0f} ms ({found['first_pass_ms'] / found['ms']:.2f}x)",
            f"step 1 {found['first_pass_steps_ms'][0]:.0f} ms",
        ]
    if found.get("estimated_mib"):
        words.append(
            f"planned {found['estimated_mib'] / 1024:.1f} GiB, and {found['pinned_mib'] / 1024:.1f} pinned"
        )
    if "gpu_ms" in found:
        words.append(f"GPU {found['gpu_ms']:.1f} ms, idle {found['idle']:.0%}")
    if found.get("graph_replays"):
        words.append(f"{found['launches_in_graphs']:.0f} of {found['launches']:.0f} launches in graphs")
    if found.get("compiled_kernels"):
        words.append(f"COMPILED {found['compiled_kernels']} kernels")
    if "reply_tokens" in found:
        words.append(f"replies of {found['reply_tokens']:.1f} tokens")
    if found.get("gradient_norms"):
        words.append(f"last loss {found['losses'][-1]:.4f}, norm {found['gradient_norms'][-1]:.4g}")
        if not all(map(math.isfinite, found["gradient_norms"])):
            words.append("NOT FINITE")
    if "Warning: kernelgraft" in found["output"]:
        words.append("WARNED")
    if "error" in found:
        words.append(f"FAILED: {found['error'][:300]}")
    return "; ".join(words)


def side_by_side(chores: Mapping[str, Chore], start: Start, processes: int) -> None:
    """Run the chores. The GPU may lack room for all, so those that fail get a second turn among fewer."""

    def error_of(name: str) -> str:
        contender, task, arguments = chores[name]
        return start(contender).run(task, *arguments).get("error", "")

    errors: dict[str, str] = dict.fromkeys(chores, "")
    for width in (processes, math.ceil(processes / 4)):
        names = [name for name, error in errors.items() if not error.startswith(TIMED_OUT)]
        with ThreadPoolExecutor(width) as pool:
            errors |= zip(names, pool.map(error_of, names), strict=True)
        errors = {name: error for name, error in errors.items() if error}
    for name, error in errors.items():
        print(f"{name} failed: {error[:200]}", flush=True)


def _prepare(
    entries: Sequence[Entry], start: Start, scratch: Path, schedule_of: Scheduler, processes: int
) -> None:
    """Saves the models that are loaded from disk, and rehearses. The timed run meets any failure again."""

    def saving(some: Sequence[Entry]) -> dict[str, Chore]:
        models = [job.model for job, contender in some if loads_from_disk(job, contender)]
        return {
            f"saving {model.name}": (PLAIN, tasks.save, (model, scratch / model.name)) for model in models
        }

    shallow = [(job.shallow(), who) for job, who in entries if who.method != "eager" and processes > 1]
    # The slowest to compile go first.
    shallow.sort(key=lambda entry: entry[1].method not in ("compile", TORCHAO, UNSLOTH))
    rehearsals: dict[str, Chore] = {
        f"rehearsing {job.name}, {who.name}": (
            who,
            tasks.rehearse,
            (job, who, scratch / job.model.name, schedule_of(job).fitted(job, who)),
        )
        for job, who in shallow
    }
    side_by_side(saving(shallow), start, processes)
    side_by_side(saving(entries) | rehearsals, start, processes)


def race(
    entries: Sequence[Entry],
    schedule_of: Scheduler,
    processes: int,
    timeout: float,
    results: Found,
    save: Callable[[], None],
) -> None:
    """Fills `results` by job and contender, and calls `save` after each new figure."""
    results |= {job.name: _described(job, schedule_of(job)) for job, _ in entries}

    def keep(job: Job, contender: Contender, found: Found) -> None:
        results[job.name]["contenders"][contender.name] = found
        save()

    begun = time.perf_counter()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        workers(Path(folder), timeout) as start,
    ):
        scratch = Path(folder)
        waiting = [start(contender) for _, contender in entries]
        _prepare(entries, start, scratch, schedule_of, processes)
        # Nobody is timed while another still imports.
        for worker in waiting:
            worker.wait_for_imports()
        print(f"imports and rehearsals took {time.perf_counter() - begun:.0f} s", flush=True)
        for (job, contender), worker in zip(entries, waiting, strict=True):
            begun = time.perf_counter()
            arguments = job, contender, scratch / job.model.name, schedule_of(job).fitted(job, contender)
            found = worker.run(tasks.measure, *arguments, keep=partial(keep, job, contender))
            keep(job, contender, found)
            took = time.perf_counter() - begun
            print(f"{job.name}, {contender.name}: {_summary(found)} (took {took:.0f} s)", flush=True)
