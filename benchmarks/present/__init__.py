"""Results as Markdown tables and as plots."""

from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]
Row = Sequence[str]


def table(header: Row, rows: Iterable[Row]) -> str:
    body = list(rows)
    return (
        "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)) if body else ""
    )


def timed(case: Results) -> Results:
    return {name: found for name, found in case["contenders"].items() if "ms" in found}


def models_in(results: Results) -> Results:
    prefix = "model "
    return {
        name.removeprefix(prefix): case for name, case in results["cases"].items() if name.startswith(prefix)
    }


def figure(ms: float) -> str:
    return f"{ms:.{1 if ms >= 10 else 2 if ms >= 1 else 3}f}"
