"""python -m benchmarks [PATTERN ...]: runs jobs, cases and studies, and writes their results and plots.

A pattern is a regular expression for names. For jobs, it may end in `@` and a list of contenders, in which
switches stand for kernelgraft with those switches: 'job chat-1b$@kernelgraft,Liger,unpad=False:lora=False'.
"""

import argparse
import gc
import importlib.metadata
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .case import MATMULS, OURS, Case
from .cases import CASES, matching
from .jobs import JOBS
from .jobs.contenders import FROM_A_FOLDER, contender_named
from .jobs.job import Job, Schedule
from .jobs.race import Entry, race
from .measure import by_the_clock, by_the_profiler, run_once
from .present.entries import entries_of, tables
from .present.plots import draw_ops, draw_studies
from .rehearsal import rehearse, release
from .studies import STUDIES
from .timing import ceilings

PACKAGES = ("torch", "triton", "transformers", "trl", "liger-kernel", "fla-core", "cut-cross-entropy")


def versions() -> dict[str, str]:
    # Reversed, so that the first on the path counts, which is the one that gets imported.
    installed = reversed(list(importlib.metadata.distributions()))
    found = {d.name.lower().replace("_", "-"): d.version for d in installed}
    return {name: found[name] for name in PACKAGES if name in found}


def commit() -> str | None:
    """The commit of the code that is measured, or None outside a git checkout and with uncommitted code."""
    root = Path(__file__).parents[1]
    if not ((root / ".git").exists() and shutil.which("git")):
        return None

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=root, capture_output=True, text=True).stdout.strip()

    if git("status", "--porcelain", "kernelgraft", "benchmarks", ":!benchmarks/published"):
        return None
    return git("rev-parse", "--short", "HEAD") or None


def attempt(method: Callable[[Case, str], dict[str, Any]], case: Case, contender: str) -> dict[str, Any]:
    """A contender that fails gets its error in the results, and the others still run."""
    start = time.perf_counter()
    try:
        found = method(case, contender)
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {error}"}
    release()
    outcome = found.get("error") or f"{found['ms']:.3f} ms"
    print(f"{case.name}, {contender}: {outcome[:300]} (took {time.perf_counter() - start:.1f} s)")
    return found


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parsed(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="contenders to skip")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark"))
    parser.add_argument(
        "--processes", type=positive, default=min(os.cpu_count() or 1, 8),
        help="how many rehearse side by side; with 1, nothing is rehearsed",
    )  # fmt: skip
    jobs = parser.add_argument_group("jobs")
    for name, package in FROM_A_FOLDER.items():
        text = f"adds the contender {name}, from a folder that holds {package}/"
        jobs.add_argument(f"--{name.lower()}", dest=name, type=Path, metavar="FOLDER", help=text)
    jobs.add_argument("--steps", type=positive, help="the steps of each pass; most jobs take 12")
    jobs.add_argument("--profiled", type=positive, help="the steps whose GPU time is taken; mostly 4")
    jobs.add_argument("--host-profile", action="store_true", help="also run those steps under cProfile")
    jobs.add_argument("--timeout", type=positive, default=600, help="seconds for one contender on one job")
    jobs.add_argument("--tiny", action="store_true", help="shrink the jobs to check a set-up; needs no GPU")
    return parser.parse_args(words)


def job_entries(options: argparse.Namespace) -> list[Entry]:
    """In the order of the patterns, so that what matters most can go first."""
    folders = {name: getattr(options, name) for name in FROM_A_FOLDER if getattr(options, name)}
    entries: dict[tuple[str, str], Entry] = {}
    for pattern, _, named in (word.partition("@") for word in options.patterns):
        for job in (JOBS[name] for name in matching(pattern, JOBS | CASES | STUDIES) if name in JOBS):
            usual = [name for name in job.contenders if name in folders or name not in FROM_A_FOLDER]
            for name in named.split(",") if named else usual:
                if name not in options.without:
                    entries[job.name, name] = (
                        job.tiny() if options.tiny else job,
                        contender_named(name, folders),
                    )
    return list(entries.values())


def schedule_of(options: argparse.Namespace, job: Job) -> Schedule:
    steps = options.steps or job.steps
    return Schedule(steps, min(options.profiled or job.profiled, steps), options.host_profile)


def run_cases(
    cases: list[Case], options: argparse.Namespace, results: dict[str, Any], save: Callable[[], None]
) -> None:
    pairs = [(case, name) for case in cases for name in case.contenders if name not in options.without]
    compiling = [(case.name, name) for case, name in reversed(pairs) if name not in ("eager", MATMULS)]
    rehearse(run_once, compiling, options.processes)
    # Each measurement ends in a collection, which need not walk the libraries' own objects again.
    for library in ("transformers.modeling_utils", "torch._inductor.compile_fx", "peft"):
        importlib.import_module(library)
    gc.freeze()
    results["cases"] = {
        case.name: {
            "point": getattr(case, "point", None),
            "by_wall_time": case.by_wall_time,
            "contenders": {},
        }
        for case in cases
    }

    def record(method: Callable[[Case, str], dict[str, Any]], case: Case, contender: str) -> None:
        results["cases"][case.name]["contenders"][contender] = attempt(method, case, contender)
        save()

    # Once the profiler has run, it slows every launch in the process, so the clock goes first.
    for case, contender in pairs:
        if case.by_wall_time:
            record(by_the_clock, case, contender)
    results["copy_rate"], results["matmul_rate"] = rates = ceilings()
    for case in cases:
        results["cases"][case.name]["floor_ms"] = case.floor_ms(*rates)
    for case, contender in pairs:
        if not case.by_wall_time:
            record(by_the_profiler, case, contender)


def main(words: list[str] | None = None) -> None:
    options = parsed(words)
    entries = job_entries(options)
    patterns = [word for word in options.patterns if "@" not in word]
    chosen = {name for word in patterns for name in matching(word, JOBS | CASES | STUDIES)} - JOBS.keys()
    if not (entries or chosen):
        raise SystemExit("error: nothing is left to run; a pattern with an @ chooses only jobs")
    if options.tiny and chosen:
        raise SystemExit("error: --tiny is for jobs alone, which the pattern ^job chooses")
    if not (torch.cuda.is_available() or options.tiny):
        raise SystemExit("error: the benchmark needs a GPU")
    options.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "commit": commit(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": versions(),
        "tiny": options.tiny,
        "jobs": {},
        "cases": {},
        "studies": {},
    }

    def save() -> None:
        # An interrupted run keeps what it has measured.
        draft = options.output / "results.json.part"
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(options.output / "results.json")

    # Jobs go first, while this process holds none of the GPU's memory.
    if entries:
        race(
            entries, partial(schedule_of, options), options.processes, options.timeout, results["jobs"], save
        )
    if cases := [case for name, case in CASES.items() if name in chosen]:
        run_cases(cases, options, results, save)
    for name, study in STUDIES.items():
        if name in chosen:
            start = time.perf_counter()
            results["studies"][name] = study()
            print(f"{name} took {time.perf_counter() - start:.0f} s")
            save()

    text = "\n\n".join(tables(entries_of(results)).values())
    (options.output / "results.md").write_text(f"{text}\n")
    if chosen:
        print(f"\n{text}")
        draw_ops(results["cases"], options.output)
        draw_studies(results["studies"], options.output)
    raced = (*results["jobs"].values(), *results["cases"].values())
    if any("error" in each["contenders"].get(OURS, ()) for each in raced):
        raise SystemExit("error: a job or a case failed with our kernels; results.json has the message")


if __name__ == "__main__":
    main()
