"""The cases' results as rows of Markdown tables."""

from ..case import MATMULS, OURS, RESIDUALS
from . import Results, Row, figure, setups, table, timed

COLUMNS = (OURS, "eager", "compile", "Liger")
HEADERS = {
    "ops": ["Case", *COLUMNS, "Others", "Best peer / ours", "Ours / floor"],
    "host": ["Case", *COLUMNS, "Others", "Best peer / ours"],
    "mhc cost": ["Model", "Plain residuals", "mHC on our kernels", "mHC in PyTorch", "Our cost"],
}


def _cell(found: Results | None) -> str:
    if found is None:
        return ""
    return f"{figure(found['ms'])} / {found['extra_mib']:.0f}" if "ms" in found else "failed"


def row_of(name: str, case: Results) -> tuple[str, Row]:
    """The table to which a case belongs, and its row there."""
    found, ms = case["contenders"], {contender: each["ms"] for contender, each in timed(case).items()}
    if RESIDUALS in found:
        times = (figure(ms[c]) if c in ms else "" for c in (RESIDUALS, OURS, "eager"))
        cost = f"{ms[OURS] / ms[RESIDUALS] - 1:.1%}" if ms.keys() >= {OURS, RESIDUALS} else ""
        return "mhc cost", [name, *times, cost]
    ours, best = ms.get(OURS), min((ms[c] for c in ms if c not in (OURS, MATMULS)), default=None)
    row = [
        name,
        *(_cell(found.get(c)) for c in COLUMNS),
        "; ".join(f"{c} {_cell(found[c])}" for c in found if c not in COLUMNS),
        f"{best / ours:.2f}" if ours and best else "",
    ]
    # Wall time is the host's, and has no floor in bytes.
    if case["by_wall_time"]:
        return "host", row
    return "ops", [*row, f"{ours / case['floor_ms']:.2f}" if ours else ""]


def case_tables(cases: Results) -> dict[str, str]:
    blocks = {
        name: table(header, (case["row"] for case in cases.values() if case.get("table") == name))
        for name, header in HEADERS.items()
    }
    return blocks | {"case setups": setups(cases)}
