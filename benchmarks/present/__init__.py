"""Results as Markdown tables and as plots."""

from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]
Row = Sequence[str]
MOST_NAMES = 40


def table(header: Row, rows: Iterable[Row]) -> str:
    body = list(rows)
    return (
        "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)) if body else ""
    )


def timed(case: Results) -> Results:
    return {name: found for name, found in case["contenders"].items() if "ms" in found}


def failure(found: Results) -> str:
    if "error" not in found:
        return "interrupted"
    return "out of memory" if "out of memory" in found["error"] else "failed"


def figure(ms: float) -> str:
    return f"{ms:.{1 if ms >= 10 else 2 if ms >= 1 else 3}f}"


def listed(versions: dict[str, str]) -> str:
    return ", ".join(" ".join(pair) for pair in sorted(versions.items()))


def setups(entries: Results) -> str:
    """A table of the commit, card and versions with which each entry was measured."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, entry in entries.items():
        key = tuple(entry["setup"][part] for part in ("commit", "gpu", "versions"))
        groups.setdefault(key, []).append(name)
    largest = max(groups.values(), key=len, default=[])
    rows = (
        [
            "all that no other row names"
            if names is largest and len(names) > MOST_NAMES
            else "; ".join(names),
            *key,
        ]
        for key, names in groups.items()
    )
    return table(["Figures", "Commit", "Card", "Versions"], rows)
