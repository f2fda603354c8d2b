"""The results as Markdown tables and as plots."""

from pathlib import Path
from typing import Any

from .case import MATMULS, OURS, RESIDUALS

Results = dict[str, Any]


def _timed(case: Results) -> Results:
    return {name: found for name, found in case["contenders"].items() if "ms" in found}


def _cell(found: Results | None, whole_model: bool) -> str:
    if found is None:
        return ""
    if "error" in found:
        return "failed"
    memory = f"{found['peak_mib'] / 1024:.1f}" if whole_model else f"{found['extra_mib']:.0f}"
    return f"{_figure(found['ms'])} / {memory}"


def _figure(ms: float) -> str:
    return f"{ms:.{1 if ms >= 10 else 2 if ms >= 1 else 3}f}"


def _table(cases: Results, whole_model: bool) -> list[str]:
    shared = [OURS, "eager", "compile", "Liger"]
    rows = [["Case", *shared, "Others", "Best peer / ours", *([] if whole_model else ["Ours / floor"])]]
    rows.append(["---"] * len(rows[0]))
    for name, case in cases.items():
        found, timed = case["contenders"], _timed(case)
        others = "; ".join(f"{c} {_cell(found[c], whole_model)}" for c in found if c not in shared)
        ours = timed.get(OURS, {}).get("ms")
        best = min((f["ms"] for c, f in timed.items() if c not in (OURS, MATMULS, RESIDUALS)), default=None)
        ratios = [f"{best / ours:.2f}" if ours and best else ""]
        if not whole_model:
            ratios.append(f"{ours / case['floor_ms']:.2f}" if ours else "")
        rows.append([name, *(_cell(found.get(c), whole_model) for c in shared), others, *ratios])
    return [f"| {' | '.join(row)} |" for row in rows]


def _groups(results: Results) -> dict[str, Results]:
    groups = {
        kind: {n: case for n, case in results["cases"].items() if (case["floor_ms"] is None) == whole_model}
        for kind, whole_model in (("models", True), ("ops", False))
    }
    return {kind: cases for kind, cases in groups.items() if cases}


def tables(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [
        f"{results['gpu']}: copy {results['copy_rate'] / 1e12:.2f} TB/s, "
        f"matmul {results['matmul_rate'] / 1e12:.0f} TFLOP/s. {versions}."
    ]
    for kind, cases in _groups(results).items():
        legend = "wall ms / peak GiB" if kind == "models" else "GPU ms (or wall ms, as named) / extra MiB"
        lines += ["", f"A cell is {legend}.", "", *_table(cases, kind == "models")]
    return "\n".join(lines) + "\n"


def plots(results: Results, folder: Path) -> None:
    from matplotlib.figure import Figure

    names = dict.fromkeys(name for case in results["cases"].values() for name in _timed(case))
    colours = {name: f"C{position}" for position, name in enumerate(names)}
    for kind, cases in _groups(results).items():
        figure = Figure(figsize=(10, 1.5 * len(cases) + 0.5), layout="constrained")
        memory = "peak_mib" if kind == "models" else "extra_mib"
        rows = figure.subplots(len(cases), 2, squeeze=False)
        for (name, case), (left, right) in zip(cases.items(), rows, strict=True):
            timed = _timed(case)
            for axes, key, unit in ((left, "ms", "ms"), (right, memory, memory.replace("_mib", " MiB"))):
                values = [found[key] for found in timed.values()]
                bars = axes.barh(list(timed), values, color=[colours[c] for c in timed])
                axes.bar_label(bars, fmt=_figure if key == "ms" else "{:.0f}", padding=2, fontsize=8)
                axes.invert_yaxis()
                axes.margins(x=0.15)
                axes.set_title(f"{name}: {unit}", fontsize=10, loc="left")
            if case["floor_ms"]:
                left.axvline(case["floor_ms"], color="black", linestyle=":")
        figure.savefig(folder / f"{kind}.png", dpi=100)
