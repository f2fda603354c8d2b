"""The results as Markdown, in named blocks. A block with no results is left out."""

import statistics
from collections.abc import Iterator

from ..case import MATMULS, OURS, RESIDUALS
from ..measure import PARTS
from ..studies import CURVES, FIRST_STEP, GROWTH, LONGEST, VERIFY
from ..studies.curves import LAST
from . import Results, Row, figure, models_in, table, timed
from .jobs import job_tables

PEERS = ("eager", "compile", "Liger")


def _cell(found: Results | None, whole_model: bool) -> str:
    if found is None:
        return ""
    if "error" in found:
        return "failed"
    memory = f"{found['peak_mib'] / 1024:.1f}" if whole_model else f"{found['extra_mib']:.0f}"
    return f"{figure(found['ms'])} / {memory}"


def _races(cases: Results, whole_model: bool) -> str:
    shared, rows = (OURS, *PEERS), []
    for name, case in cases.items():
        found, ours = case["contenders"], timed(case).get(OURS, {}).get("ms")
        best = min(
            (f["ms"] for c, f in timed(case).items() if c not in (OURS, MATMULS, RESIDUALS)), default=None
        )
        row = [name, *(_cell(found.get(c), whole_model) for c in shared)]
        if not whole_model:
            row.append("; ".join(f"{c} {_cell(found[c], False)}" for c in found if c not in shared))
        row.append(f"{best / ours:.2f}" if ours and best else "")
        if not whole_model:
            # Wall time is the host's, and has no floor in bytes.
            row.append(f"{ours / case['floor_ms']:.2f}" if "forward_ms" in found.get(OURS, ()) else "")
        rows.append(row)
    last = ["Best peer / ours"] if whole_model else ["Others", "Best peer / ours", "Ours / floor"]
    return table(["Case", *shared, *last], rows)


def _profiles(models: Results) -> Iterator[Row]:
    for name, case in models.items():
        ours, eager = (case["contenders"].get(contender, {}) for contender in (OURS, "eager"))
        if "ms" in ours and "parts_ms" in ours and "parts_ms" in eager:
            floor = eager["parts_ms"]["matmul"] + eager["parts_ms"]["attention"]
            times = (*(ours["parts_ms"][part] for part in PARTS), max(ours["ms"] - ours["gpu_ms"], 0), floor)
            yield [name, *(f"{ms:.1f}" for ms in times), f"{ours['ms'] / floor:.2f}"]


def _mhc_cost(models: Results) -> Iterator[Row]:
    for name, case in models.items():
        ms = {contender: found["ms"] for contender, found in timed(case).items()}
        if ms.keys() >= {RESIDUALS, OURS, "eager"}:
            yield [
                name,
                *(figure(ms[c]) for c in (RESIDUALS, OURS, "eager")),
                f"{ms[OURS] / ms[RESIDUALS] - 1:.1%}",
            ]


def _growth(study: Results) -> Iterator[Row]:
    for name, sizes in study.items():
        for size in sizes:
            row, thousands = (
                [name.removeprefix("model "), "{} x {}".format(*size["batch"])],
                size["batch"][0] * size["batch"][1] / 1000,
            )
            if "error" in size:
                yield [*row, size["error"], "", "", ""]
            else:
                attention = size["parts_ms"]["attention"]
                rest = sum(size["parts_ms"].values()) - attention
                yield [
                    *row,
                    figure(attention),
                    figure(rest),
                    f"{rest / thousands:.1f}",
                    f"{size['peak_mib'] / 1024:.1f}",
                ]


def _mean_and_error(values: list[float]) -> str:
    return f"{statistics.mean(values):+.4f} ± {statistics.stdev(values) / len(values) ** 0.5:.4f}"


def _curves(study: Results) -> Iterator[Row]:
    for name, seeds in study.items():
        ends = {side: [statistics.mean(runs[side][-LAST:]) for runs in seeds] for side in seeds[0]}
        gaps = (
            [a - b for a, b in zip(ends[side], ends["unpatched"], strict=True)] for side in (OURS, "nudged")
        )
        yield [name, f"{statistics.mean(ends['unpatched']):.3f}", *map(_mean_and_error, gaps)]


def _verify(study: Results) -> Iterator[Row]:
    for name, found in study.items():
        limits = (
            f"{100 * found[key]:.2g}%" if found[key] < 0.1 else f"{found[key]:.0%}"
            for key in ("usual", "worst", "whole")
        )
        yield [
            name,
            "match" if found["ok"] else "MISMATCH",
            *limits,
            ""
            if "planted" not in found
            else f"{found['planted'] - len(found['missed'])} of {found['planted']}",
            f"{found['seconds']:.0f}",
            f"{found['reserved_mib'] / 1024:.1f} / {found['training_mib'] / 1024:.1f}",
        ]


def _machine(results: Results) -> str:
    if not results["cases"]:
        return ""
    versions = ", ".join(" ".join(pair) for pair in results["versions"].items())
    return (
        f"One {results['gpu']} (copy {results['copy_rate'] / 1e12:.1f} TB/s, "
        f"bf16 matmul {results['matmul_rate'] / 1e12:.0f} TFLOP/s), with {versions}."
    )


def tables(results: Results) -> dict[str, str]:
    studies = results["studies"]
    models = {name: case for name, case in models_in(results).items() if RESIDUALS not in case["contenders"]}
    ops = {name: case for name, case in results["cases"].items() if not name.startswith("model ")}
    by_clock = {name: case for name, case in ops.items() if " time" in name}
    first_steps = studies.get(FIRST_STEP, {}).items()
    blocks = {
        **job_tables(results),
        "machine": _machine(results),
        "models": _races(models, True),
        "profiles": table(
            [
                "Case",
                *map(str.capitalize, PARTS),
                "Idle GPU",
                "Eager's matmul + attention",
                "Our step / that",
            ],
            _profiles(models),
        ),
        "mhc cost": table(
            ["Model", "Plain residuals", "mHC on our kernels", "mHC in PyTorch", "Our cost"],
            _mhc_cost(models_in(results)),
        ),
        "ops": _races({name: case for name, case in ops.items() if name not in by_clock}, False),
        "host": _races(by_clock, False),
        "first step": table(
            ["Case", OURS, "compile"],
            (
                [n.removeprefix("model "), *(f"{s[c]:.1f}" if c in s else "" for c in (OURS, "compile"))]
                for n, s in first_steps
            ),
        ),
        "growth": table(
            ["Case", "Batch", "Attention, ms", "The rest, ms", "The rest per 1,000 tokens", "Peak GiB"],
            _growth(studies.get(GROWTH, {})),
        ),
        "longest": table(
            ["Contender", "Tokens"], ([c, f"{n:,}"] for c, n in studies.get(LONGEST, {}).items())
        ),
        "curves": table(
            ["Model", "Unpatched", "Patched, less that", "Nudged, less that"],
            _curves(studies.get(CURVES, {})),
        ),
        "verify": table(
            [
                "Model",
                "Verdict",
                "A part's scale, usually",
                "at worst",
                "The whole model",
                "2% faults caught",
                "Seconds",
                "Reserved GiB, verify / training",
            ],
            _verify(studies.get(VERIFY, {})),
        ),
    }
    return {name: text for name, text in blocks.items() if text}
