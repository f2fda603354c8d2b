"""python -m benchmarks.publish [RESULTS.json ...]: puts a run's figures into the manual.

Each job, case and study in the files replaces the one of its name in `benchmarks/published/`, and keeps the
commit, card and versions of its own run. All others keep their figures. The tables under `docs/reference/`
are then rewritten, each between the lines `<!-- measured: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import re
from pathlib import Path

from .case import OURS
from .cases import CASES
from .jobs import JOBS
from .present import Results, timed
from .present.entries import entries_of, tables
from .present.jobs import untimed_jobs
from .present.plots import draw_headline, draw_ops, draw_studies
from .studies import STUDIES

ROOT = Path(__file__).parents[1]
STORE, PAGES, PLOTS = "benchmarks/published", "docs/reference", "docs/plots"
# The plot needs all its cases from one run, so it can be older than the table's rows.
OPS_PLOT = "the plot"
NAMES = {"jobs": [job.name for job in JOBS.values()], "cases": [*CASES, OPS_PLOT], "studies": list(STUDIES)}
PLOTTED = [name for name, case in CASES.items() if getattr(case, "point", None)]
BLOCK = re.compile(r"(<!-- measured: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_tables(page: str, blocks: dict[str, str]) -> str:
    return BLOCK.sub(
        lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0], page
    )


def published() -> Results:
    return {kind: json.loads((ROOT / STORE / f"{kind}.json").read_text()) for kind in NAMES}


def blocks_of(entries: Results) -> dict[str, str]:
    return tables(entries) | {"untimed jobs": untimed_jobs(entries["jobs"])}


def _read(file: Path, commit: str | None) -> Results:
    """A run's results, if they are fit to publish."""
    try:
        results = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {file} cannot be read: {error}") from error
    if results["tiny"]:
        raise SystemExit(f"error: {file} is from --tiny, whose figures mean nothing")
    if commit and results["commit"] and not results["commit"].startswith(commit[:7]):
        raise SystemExit(f"error: {file} was measured at {results['commit']}, and not at {commit}")
    results["commit"] = results["commit"] or commit
    if not results["commit"]:
        raise SystemExit(
            f"error: {file} was not measured in a clean git checkout. Name its code with --commit"
        )
    for kind, names in NAMES.items():
        if unknown := results[kind].keys() - names:
            raise SystemExit(f"error: {file} has {kind} that do not exist: {', '.join(sorted(unknown))}")
    raced = results["jobs"] | results["cases"]
    if failed := [name for name, found in raced.items() if OURS not in timed(found)]:
        raise SystemExit(f"error: {file} has no time of {OURS} for {', '.join(failed)}")
    return results


def _add(results: Results, entries: Results) -> None:
    """Replaces entries with a run's, and redraws the plots that the run covers."""
    new = entries_of(results)
    for name in new["jobs"].keys() & entries["jobs"].keys():
        # Hosts differ in speed, so an older run's peers cannot stand beside this one.
        if lost := entries["jobs"][name]["contenders"].keys() - new["jobs"][name]["contenders"].keys():
            print(f"{name} loses the figures of {', '.join(sorted(lost))}, which this run lacks")
    if results["cases"].keys() >= set(PLOTTED):
        draw_ops(results["cases"], ROOT / PLOTS)
        new["cases"][OPS_PLOT] = {"setup": new["cases"][PLOTTED[0]]["setup"]}
    draw_studies(results["studies"], ROOT / PLOTS)
    for kind in NAMES:
        entries[kind] |= new[kind]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="RESULTS.json")
    parser.add_argument("--commit", help="the commit that was measured, for a run outside a git checkout")
    options = parser.parse_args(words)
    runs = [_read(file, options.commit) for file in options.files]
    entries = published()
    for results in runs:
        _add(results, entries)
    for kind, names in NAMES.items():
        entries[kind] = {name: entries[kind][name] for name in names if name in entries[kind]}
        # One line for each entry, so that a diff shows which were republished.
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries[kind].items())
        (ROOT / STORE / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draw_headline(entries["jobs"], ROOT / PLOTS)
    for page in (ROOT / PAGES).glob("*.md"):
        page.write_text(with_tables(page.read_text(), blocks_of(entries)))


if __name__ == "__main__":
    main()
