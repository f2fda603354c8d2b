"""python -m benchmarks.publish RESULTS.json [MORE.json]: rewrites the docs' tables and plots.

A table stands between the lines `<!-- measured: NAME -->` and `<!-- end -->`. Several files are parts of one
benchmark. Together they must hold every case, or none. Any studies will do, and any jobs, which may come from
another GPU than the cases. Where two files hold the same contender on the same job, the later one counts.
A job that none of them holds keeps its figures, from `published_jobs.json`, unless the machine has changed.
"""

import json
import re
import sys
from pathlib import Path

from .cases import CASES
from .jobs import JOBS
from .present import Results
from .present.jobs import job_tables
from .present.plots import draw
from .present.tables import tables
from .studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/performance.md", "docs/verify.md")
PUBLISHED_JOBS = "benchmarks/published_jobs.json"
# What the tables read of a contender.
FIGURES = ("ms", "gpu_ms", "idle", "first_pass_ms", "first_pass_steps_ms", "reserved_mib", "losses")
FIGURES += ("parameters", "layers", "versions", "error")
FOR_CASES_ONLY = ("fla-core", "cut-cross-entropy")
BLOCK = re.compile(r"(<!-- measured: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _machine_of(parts: list[Results]) -> Results:
    if any((part["gpu"], part["versions"]) != (parts[0]["gpu"], parts[0]["versions"]) for part in parts):
        raise SystemExit("error: the results come from different GPUs or versions")
    return dict(parts[0])


def _machine_for_jobs(results: Results) -> Results:
    versions = {name: version for name, version in results["versions"].items() if name not in FOR_CASES_ONLY}
    return {"gpu": results["gpu"], "versions": versions, "tiny": results["tiny"]}


def merged_jobs(parts: list[Results]) -> Results:
    if any(part["tiny"] for part in parts):
        raise SystemExit("error: the figures of --tiny mean nothing")
    whole = _machine_of(list(map(_machine_for_jobs, parts)))
    jobs: Results = {}
    for name, job in (item for part in parts for item in part["jobs"].items()):
        before = jobs.get(name, job)
        if any(before["schedule"][key] != job["schedule"][key] for key in ("steps", "profiled")):
            raise SystemExit(f"error: the results for {name} differ in --steps or --profiled")
        jobs[name] = job | {"contenders": before["contenders"] | job["contenders"]}
    return whole | {"jobs": {job.name: jobs[job.name] for job in JOBS.values() if job.name in jobs}}


def with_published(results: Results, file: Path) -> Results:
    """Adds the jobs of `file` that `results` lack, and writes all of them back."""
    machine = _machine_for_jobs(results)
    before = json.loads(file.read_text()) if file.exists() else machine | {"jobs": {}}
    jobs = before["jobs"]
    if _machine_for_jobs(before) != machine:
        print(f"the GPU or a version has changed, so the figures of {', '.join(jobs)} are dropped")
        jobs = {}
    for name, job in results["jobs"].items():
        figures = {c: {k: f[k] for k in FIGURES if k in f} for c, f in job["contenders"].items()}
        jobs[name] = job | {"contenders": figures}
    whole = merged_jobs([machine | {"jobs": jobs}])
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(whole) + "\n")
    return whole


def merged(parts: list[Results]) -> Results:
    whole: Results = _machine_of(parts) | {"jobs": {}}
    for kind, names in (("cases", CASES), ("studies", STUDIES)):
        found = {name: value for part in parts for name, value in part[kind].items()}
        if kind == "cases" and found and (missing := [name for name in names if name not in found]):
            raise SystemExit(f"error: the results lack {', '.join(missing)}")
        whole[kind] = {name: found[name] for name in names if name in found}
    return whole


def with_tables(page: str, blocks: dict[str, str]) -> str:
    return BLOCK.sub(
        lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0], page
    )


def main(files: list[str]) -> None:
    if not files:
        raise SystemExit(__doc__)
    parts = [json.loads(Path(file).read_text()) for file in files]
    with_jobs = [part for part in parts if part.get("jobs")]
    blocks = job_tables(with_published(merged_jobs(with_jobs), ROOT / PUBLISHED_JOBS)) if with_jobs else {}
    if with_cases := [part for part in parts if part["cases"] or part["studies"]]:
        results = merged(with_cases)
        blocks |= tables(results)
        (ROOT / "docs/plots").mkdir(exist_ok=True)
        draw(results, ROOT / "docs/plots")
    for name in PAGES:
        page = (ROOT / name).read_text()
        (ROOT / name).write_text(with_tables(page, blocks))
        if kept := [match[2] for match in BLOCK.finditer(page) if match[2] not in blocks]:
            print(f"{name} keeps the tables that these results lack: {', '.join(kept)}")


if __name__ == "__main__":
    main(sys.argv[1:])
