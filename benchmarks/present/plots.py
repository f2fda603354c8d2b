"""The results as plots. A plot with no results is left out."""

from pathlib import Path
from typing import Any

import numpy

from ..case import MATMULS, OURS
from ..studies import CURVES, GROWTH
from . import Results, timed

COLOURS = {OURS: "#14467a", "eager": "#a8a8a8", "compile": "#e08a2e", "Liger": "#4aa36b", "FLA": "#b05aa8"}
COLOURS["Unsloth"] = "#b05aa8"
OTHERS = "#c9b458"
# The last job has no padding to drop, and so gains least.
HEADLINE = {
    "chat-1b": "LoRA on chats,\nLlama 1B",
    "chat-8b": "LoRA on chats,\nLlama 8B",
    "qlora-8b": "QLoRA on chats,\nLlama 8B",
    "trl-dpo-1b": "TRL's DPO with LoRA,\nLlama 1B",
    "dense-1b": "All weights, full rows,\nLlama 1B",
}
HEADLINE_CONTENDERS = {
    OURS: OURS,
    "Unsloth": "Unsloth",
    "compile": "torch.compile",
    "Liger": "Liger",
    "eager": "unpatched",
}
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


def _save(figure: Any, file: Path) -> None:
    figure.savefig(file, dpi=90, bbox_inches="tight")


def draw_headline(jobs: Results, folder: Path) -> None:
    """The README's plot: a few jobs' speed over the unpatched model, and their memory."""
    shown = {name: timed(jobs[name]) for name in HEADLINE if name in jobs}
    shown = {name: found for name, found in shown.items() if "eager" in found}
    if not shown:
        return
    figure, (panels,) = _grid(1, 3, (11, 0.72 * len(shown) + 0.9), sharey=True)
    titles = {
        "gpu_ms": "Speed over unpatched, in GPU time",
        "ms": "The same in wall time",
        "reserved_mib": "Peak memory, GiB",
    }
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        is_memory = key == "reserved_mib"
        for contender, label in HEADLINE_CONTENDERS.items():
            values = {}
            for row, found in enumerate(shown.values()):
                present = [c for c in HEADLINE_CONTENDERS if c in found]
                if key in found.get(contender, {}) and key in found["eager"]:
                    place = row + 0.17 * (present.index(contender) - (len(present) - 1) / 2)
                    own = found[contender][key]
                    values[place] = own / 1024 if is_memory else found["eager"][key] / own
            bars = axes.barh(list(values), list(values.values()), 0.16, color=COLOURS[contender], label=label)
            axes.bar_label(bars, fmt="{:.1f}" if is_memory else "{:.1f}x", padding=2, fontsize=7)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(shown)), [HEADLINE[name] for name in shown], fontsize=9)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    _save(figure, folder / "headline.png")


def draw_ops(cases: Results, folder: Path) -> None:
    series: dict[str, dict[int, Results]] = {}
    for case in cases.values():
        if case["point"]:
            series.setdefault(case["point"][0], {})[case["point"][1]] = timed(case)
    if not series:
        return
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
    _save(figure, folder / "ops.png")


def _growth(study: Results) -> Any:
    figure, ((time, memory),) = _grid(1, 2, (10, 3.2))
    for name, sizes in study.items():
        fitting = [size for size in sizes if "error" not in size]
        tokens = [size["batch"][0] * size["batch"][1] for size in fitting]
        rest = [sum(size["parts_ms"].values()) - size["parts_ms"]["attention"] for size in fitting]
        time.plot(tokens, rest, "o-", label=name)
        memory.plot(tokens, [size["peak_mib"] / 1024 for size in fitting], "o-")
    for axes, title in ((time, "GPU ms outside attention"), (memory, "Peak GiB")):
        axes.set(title=title, xlabel="tokens", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    time.legend(frameon=False)
    return figure


def _curves(runs: Results) -> Any:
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


def draw_studies(studies: Results, folder: Path) -> None:
    for name, plot, file in ((GROWTH, _growth, "growth.png"), (CURVES, _curves, "curves.png")):
        if name in studies:
            _save(plot(studies[name]), folder / file)
