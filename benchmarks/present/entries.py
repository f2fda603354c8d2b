"""A run's results as entries: one for each job, case and study, with its figures and its set-up."""

from . import Results, listed, setups
from .cases import case_tables, row_of
from .jobs import FIGURES, job_tables, versions_of
from .studies import study_table


def entries_of(results: Results) -> Results:
    """What is kept of a run, by kind and name."""
    setup = {
        "commit": results["commit"] or "unknown",
        "gpu": results["gpu"],
        "versions": listed(results["versions"]),
    }
    entries: Results = {"jobs": {}, "cases": {}, "studies": {}}
    for name, job in results["jobs"].items():
        figures = {
            who: {k: found[k] for k in FIGURES if k in found} for who, found in job["contenders"].items()
        }
        entries["jobs"][name] = job | {"contenders": figures, "setup": setup | {"versions": versions_of(job)}}
    for name, case in results["cases"].items():
        table, row = row_of(name, case)
        entries["cases"][name] = {"table": table, "row": row, "setup": setup | {"gpu": _with_rates(results)}}
    for name, study in results["studies"].items():
        entries["studies"][name] = {"text": study_table(name, study), "setup": setup}
    return entries


def _with_rates(results: Results) -> str:
    if "copy_rate" not in results:
        return results["gpu"]
    copy, matmul = results["copy_rate"] / 1e12, results["matmul_rate"] / 1e12
    return f"{results['gpu']} (copy {copy:.1f} TB/s, bf16 matmul {matmul:.0f} TFLOP/s)"


def tables(entries: Results) -> dict[str, str]:
    """The entries as Markdown, in named blocks. A block with no figures is left out."""
    studies = entries["studies"]
    blocks = job_tables(entries["jobs"]) | case_tables(entries["cases"])
    blocks |= {name: study["text"] for name, study in studies.items()} | {"study setups": setups(studies)}
    return {name: text for name, text in blocks.items() if text}
