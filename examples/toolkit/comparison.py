"""Sets a patched run beside an unpatched one: a summary, a plot and the numbers as JSON."""

import json
from pathlib import Path

import numpy as np

from .monitoring import Meter


def report_comparison(patched: Meter, unpatched: Meter, folder: Path) -> None:
    from matplotlib.figure import Figure  # Only --compare needs Matplotlib.

    runs = {"patched": vars(patched), "unpatched": vars(unpatched)}
    numbers = {name: {key: x for key, x in run.items() if key[0] != "_"} for name, run in runs.items()}
    (folder / "losses.json").write_text(json.dumps(numbers, indent=2) + "\n")

    steps, gaps = range(1, len(patched.losses) + 1), np.abs(np.subtract(patched.losses, unpatched.losses))
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    # The curves should coincide, so one is drawn wide and pale beneath the other.
    curves.plot(steps, unpatched.losses, "o-", color="#f0b070", linewidth=5, label="unpatched")
    curves.plot(steps, patched.losses, ".-", color="#14467a", linewidth=1.2, label="kernelgraft")
    curves.set(ylabel="training loss", title="Same weights, seed and data order")
    curves.legend()
    gap.plot(steps, gaps, ".-", color="#555555", linewidth=1)
    gap.set(xlabel="step", ylabel="|difference|", ylim=(0, None))
    figure.savefig(folder / "losses.png", dpi=130)

    print(f"\nPatched:   {patched}\nUnpatched: {unpatched}")
    if unpatched.memory_kind == "process":
        print("A process's peak cannot fall, so the second figure covers both runs.")
    print(f"Largest loss difference: {gaps.max():.2e}, at step {gaps.argmax() + 1}")
    print(f"Wrote losses.png and losses.json to {folder}")
