"""Sets a patched run beside an unpatched one: a summary, a plot and the numbers as JSON."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from .monitoring import Measurements


def report_comparison(patched: Measurements, unpatched: Measurements, folder: Path) -> None:
    differences = np.abs(np.subtract(patched.losses, unpatched.losses))
    numbers_file, plot_file = folder / "losses.json", folder / "losses.png"
    numbers = {"patched": asdict(patched), "unpatched": asdict(unpatched)}
    numbers_file.write_text(json.dumps(numbers, indent=2) + "\n")
    _plot(patched.losses, unpatched.losses, differences, plot_file)

    print(f"\nPatched:   {patched}\nUnpatched: {unpatched}")
    if unpatched.memory_kind == "process":
        print("A process's peak cannot fall, so the second figure covers both runs.")
    print(f"Largest loss difference: {differences.max():.2e}, at step {differences.argmax() + 1}")
    print(f"Wrote {plot_file} and {numbers_file}")


def _plot(patched: list[float], unpatched: list[float], differences: np.ndarray, file: Path) -> None:
    # Only --compare needs Matplotlib.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    steps = range(1, len(patched) + 1)
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    # The curves should coincide, so one is drawn wide and pale beneath the other.
    curves.plot(steps, unpatched, "o-", color="#f0b070", linewidth=5, label="unpatched")
    curves.plot(steps, patched, ".-", color="#14467a", linewidth=1.2, label="kernelgraft")
    curves.set(ylabel="training loss", title="Same weights, seed and data order")
    curves.legend()
    gap.plot(steps, differences, ".-", color="#555555", linewidth=1)
    gap.set(xlabel="step", ylabel="|difference|", ylim=(0, None))
    gap.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (curves, gap):
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=130)
