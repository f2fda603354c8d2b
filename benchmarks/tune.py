"""Times an op's kernels under other launch settings, to choose the constants in the source.

    python -m benchmarks.tune 'rms_norm' ops.norm.kernels.BACKWARD:per_thread=16,32:stages=1,3 [more pairs]

Each pair is a pattern for cases, and a constant under `kernelgraft.kernels` with the values to try. To count
only some kernels, put a pattern for their names after an `@`: `...BACKWARD@backward|sum:stages=1,3`.
"""

import contextlib
import dataclasses
import importlib
import itertools
import os
import re
import statistics
import sys
from ast import literal_eval
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

from .case import OURS, Case, Step
from .cases import matching
from .measure import run_once
from .rehearsal import rehearse, release
from .timing import kernel_times

REPEATS = 7
Settings = dict[str, Any]


@contextlib.contextmanager
def changed(constant: str, settings: Settings) -> Iterator[None]:
    path, name = f"kernelgraft.kernels.{constant}".rsplit(".", 1)
    module = importlib.import_module(path)
    with mock.patch.object(module, name, dataclasses.replace(getattr(module, name), **settings)):
        yield


def compile_one(name: str, constant: str, settings: Settings) -> None:
    with changed(constant, settings):
        run_once(name, OURS)


def parse(text: str) -> tuple[str, str, list[Settings]]:
    """The constant, the pattern for kernels, and every combination of the values, after the current one."""
    head, *fields = text.split(":")
    constant, _, kernels = head.partition("@")
    values = {name: literal_eval(f"[{listed}]") for name, listed in (field.split("=") for field in fields)}
    combinations = [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]
    return constant, kernels, [{}, *combinations]


def sweep(case: Case, constant: str, kernels: str, candidates: list[Settings]) -> None:
    def run(step: Step, settings: Settings) -> None:
        with changed(constant, settings):
            step()

    print(f"\n{case.name}, {constant}")
    with case.prepared(OURS) as step:
        working = []
        for settings in candidates:
            try:
                run(step, settings)
            except Exception as error:
                print(f"  failed {settings}: {type(error).__name__}")
            else:
                working.append(settings)
        # In turns, since a GPU slows as it warms.
        runs = kernel_times(partial(run, step, settings) for settings in working * REPEATS)
    totals = [sum(ms for name, ms in run.items() if re.search(kernels, name)) for run in runs]
    medians = [statistics.median(totals[i :: len(working)]) for i in range(len(working))]
    for ms, settings in sorted(zip(medians, working, strict=True), key=lambda pair: pair[0]):
        print(f"  {1e3 * ms:8.1f} us  {' '.join(f'{k}={v}' for k, v in settings.items()) or 'as it is'}")


def main(arguments: list[str]) -> None:
    if not arguments or len(arguments) % 2:
        raise SystemExit(__doc__)
    pairs = zip(arguments[::2], arguments[1::2], strict=True)
    sweeps = [(case, *parse(text)) for pattern, text in pairs for case in matching(pattern).values()]
    jobs = [(case.name, constant, s) for case, constant, _, candidates in sweeps for s in candidates]
    rehearse(compile_one, jobs, min(os.cpu_count() or 1, 16))
    for one in sweeps:
        sweep(*one)
        release()


if __name__ == "__main__":
    main(sys.argv[1:])
