"""The results as plots. A plot with no results is left out."""

from pathlib import Path
from typing import Any

import numpy

from ..case import MATMULS, OURS, RESIDUALS
from ..studies import CURVES, GROWTH
from . import Results, models_in, timed

COLOURS = {OURS: "#14467a", "eager": "#a8a8a8", "compile": "#e08a2e", "Liger": "#4aa36b", "FLA": "#b05aa8"}
OTHERS = "#c9b458"
PANELS = {
    "forward_ms": "forward, ms",
    "backward_ms": "backward, ms",
    "forward_mib": "forward, extra MiB",
    "extra_mib": "both passes, extra MiB",
}


def _grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _models(results: Results) -> Any:
    cases = {
        name: timed(case) for name, case in models_in(results).items() if RESIDUALS not in case["contenders"]
    }
    if not cases:
        return None
    figure, (panels,) = _grid(1, 2, (10.5, 0.62 * len(cases) + 1), sharey=True)
    for axes, key, unit, title in zip(
        panels, ("ms", "peak_mib"), (1, 1024), ("Step time, ms", "Peak memory, GiB"), strict=True
    ):
        for position, contender in enumerate((OURS, "compile", "Liger", "eager")):
            values = {
                row + 0.21 * (position - 1.5): found[contender][key] / unit
                for row, found in enumerate(cases.values())
                if contender in found
            }
            bars = axes.barh(
                list(values), list(values.values()), 0.2, color=COLOURS[contender], label=contender
            )
            axes.bar_label(bars, fmt="{:.0f}" if key == "ms" else "{:.1f}", padding=2, fontsize=7)
        axes.set_title(title, loc="left", fontsize=11)
        axes.margins(x=0.08, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), [name.replace(", ", ",\n", 1) for name in cases])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _ops(results: Results) -> Any:
    series: dict[str, dict[int, Results]] = {}
    for case in results["cases"].values():
        if case["point"]:
            series.setdefault(case["point"][0], {})[case["point"][1]] = timed(case)
    if not series:
        return None
    figure, rows = _grid(len(series), len(PANELS), (12, 2.1 * len(series)))
    for (name, sizes), row in zip(series.items(), rows, strict=True):
        contenders = [c for c in dict.fromkeys(c for found in sizes.values() for c in found) if c != MATMULS]
        for axes, (key, title) in zip(row, PANELS.items(), strict=True):
            for contender in reversed(contenders):
                points = {
                    size: found[contender][key]
                    for size, found in sorted(sizes.items())
                    if found.get(contender, {}).get(key)
                }
                if points:
                    colour = COLOURS.get(contender, OTHERS)
                    axes.loglog(list(points), list(points.values()), ".-", color=colour, label=contender)
            if not axes.lines:
                axes.set_axis_off()
                continue
            axes.set_title(f"{name}\n{title}", loc="left", fontsize=9)
            axes.set_xticks(list(sizes), [f"{size:,}" for size in sizes])
            axes.tick_params(labelsize=7)
            axes.tick_params(which="minor", bottom=False, labelbottom=False, labelleft=False)
            axes.grid(alpha=0.3)
        row[0].legend(fontsize=6, frameon=False)
    return figure


def _growth(results: Results) -> Any:
    if GROWTH not in results["studies"]:
        return None
    figure, ((time, memory),) = _grid(1, 2, (10, 3.2))
    for name, sizes in results["studies"][GROWTH].items():
        fitting = [size for size in sizes if "error" not in size]
        tokens = [size["batch"][0] * size["batch"][1] for size in fitting]
        rest = [sum(size["parts_ms"].values()) - size["parts_ms"]["attention"] for size in fitting]
        time.plot(tokens, rest, "o-", label=name.removeprefix("model "))
        memory.plot(tokens, [size["peak_mib"] / 1024 for size in fitting], "o-")
    for axes, title in ((time, "GPU ms outside attention"), (memory, "Peak GiB")):
        axes.set(title=title, xlabel="tokens", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    time.legend(frameon=False)
    return figure


def _curves(results: Results) -> Any:
    runs = results["studies"].get(CURVES)
    if not runs:
        return None
    n_rows = -(-len(runs) // 3)
    figure, rows = _grid(n_rows, 3, (11, 2.75 * n_rows))
    for axes in rows.flat[len(runs) :]:
        axes.set_axis_off()
    for axes, (name, seeds) in zip(rows.flat, runs.items(), strict=False):
        mean = {side: numpy.mean([run[side] for run in seeds], 0) for side in ("unpatched", OURS)}
        # The curves should coincide, so one is drawn wide and pale beneath the other.
        axes.plot(mean["unpatched"], color="#f0b070", linewidth=4, label="unpatched")
        axes.plot(mean[OURS], color=COLOURS[OURS], linewidth=0.9, label=OURS)
        axes.set(title=name, xlabel="step", ylabel="loss, mean of the seeds")
    rows[0][0].legend(frameon=False)
    return figure


def draw(results: Results, folder: Path) -> None:
    for name, plot in {"models": _models, "ops": _ops, "growth": _growth, "curves": _curves}.items():
        figure = plot(results)
        if figure is not None:
            figure.savefig(folder / f"{name}.png", dpi=90, bbox_inches="tight")
