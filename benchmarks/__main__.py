"""python -m benchmarks [PATTERN]: runs cases and studies; writes results.json, results.md and plots."""

import argparse
import gc
import importlib.metadata
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .case import MATMULS, OURS, Case, OpCase
from .cases import CASES, matching
from .measure import by_the_clock, by_the_profiler, run_once
from .present.plots import draw
from .present.tables import tables
from .rehearsal import rehearse, release
from .studies import STUDIES
from .timing import ceilings

PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "fla-core", "cut-cross-entropy")


def versions() -> dict[str, str]:
    found = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {name: found.get(name, "not installed") for name in PACKAGES}


def attempt(method: Callable[[Case, str], dict[str, Any]], case: Case, contender: str) -> dict[str, Any]:
    """A contender that fails gets its error in the results, and the others still run."""
    start = time.perf_counter()
    try:
        found = method(case, contender)
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {error}"}
    release()
    outcome = found.get("error") or f"{found.get('ms') or found['gpu_ms']:.3f} ms"
    print(f"{case.name}, {contender}: {outcome[:300]} (took {time.perf_counter() - start:.1f} s)")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names to run")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="contenders to skip")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark"))
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes that compile"
    )
    options = parser.parse_args()
    chosen = matching(options.pattern, CASES | STUDIES)
    cases = [case for name, case in CASES.items() if name in chosen]
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmark needs a GPU")
    options.output.mkdir(parents=True, exist_ok=True)

    pairs = [(case, name) for case in cases for name in case.contenders if name not in options.without]
    jobs = [(case.name, name) for case, name in reversed(pairs) if name not in ("eager", MATMULS)]
    rehearse(run_once, jobs, options.jobs)
    # Each measurement ends in a collection, which need not walk the libraries' own objects again.
    for library in ("transformers.modeling_utils", "torch._inductor.compile_fx", "peft"):
        importlib.import_module(library)
    gc.freeze()
    results: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "versions": versions(),
        "cases": {case.name: {"point": getattr(case, "point", None), "contenders": {}} for case in cases},
        "studies": {},
    }

    def save() -> None:
        # An interrupted run keeps what it has measured.
        (options.output / "results.json").write_text(json.dumps(results, indent=1))

    def record(method: Callable[[Case, str], dict[str, Any]], case: Case, contender: str) -> None:
        found = results["cases"][case.name]["contenders"].setdefault(contender, {})
        found.update(attempt(method, case, contender))
        save()

    # Once the profiler has run, it slows every launch in the process, so the clock goes first.
    for case, contender in pairs:
        if case.by_wall_time:
            record(by_the_clock, case, contender)
    results["copy_rate"], results["matmul_rate"] = rates = ceilings()
    for case in cases:
        results["cases"][case.name]["floor_ms"] = case.floor_ms(*rates)
    for case, contender in pairs:
        if not case.by_wall_time or (contender in (OURS, "eager") and not isinstance(case, OpCase)):
            record(by_the_profiler, case, contender)
    for name, study in STUDIES.items():
        if name in chosen:
            start = time.perf_counter()
            results["studies"][name] = study()
            print(f"{name} took {time.perf_counter() - start:.0f} s")
            save()

    text = "\n\n".join(tables(results).values())
    (options.output / "results.md").write_text(f"{text}\n")
    print(f"\n{text}")
    draw(results, options.output)
    if any("error" in case["contenders"].get(OURS, ()) for case in results["cases"].values()):
        raise SystemExit("error: a case failed with our kernels; results.json has the message")


if __name__ == "__main__":
    main()
