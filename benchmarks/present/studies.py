"""Each study's results as a Markdown table."""

import statistics
from collections.abc import Callable, Iterator

from ..case import OURS
from ..studies import CARDS, CURVES, DECODING_1B, DECODING_8B, FIRST_STEP, GROWTH, LONGEST, REWARDS, VERIFY
from ..studies.cards import CAPS
from ..studies.curves import LAST
from ..studies.rewards import STEPS, WINDOW
from . import Results, Row, failure, figure, table

WINDOWS = range(0, STEPS, WINDOW)


def _first_steps(study: Results) -> Iterator[Row]:
    for name, seconds in study.items():
        yield [name, *(f"{seconds[c]:.1f}" if c in seconds else "" for c in (OURS, "compile"))]


def _longest(study: Results) -> Iterator[Row]:
    for contender, tokens in study.items():
        yield [contender, f"{tokens:,}"]


def _cards(study: Results) -> Iterator[Row]:
    for name, found in study.items():
        if "error" in found:
            yield [name, failure(found), *[""] * len(CAPS)]
            continue
        lengths = (found["longest"].get(str(card), 0) for card in CAPS)
        cells = (f"{n:,}{'+' * (n == found['most_length'])}" if n else "none" for n in lengths)
        yield [name, f"{found['weights_gib']:.1f}", *cells]


def _growth(study: Results) -> Iterator[Row]:
    for name, sizes in study.items():
        for size in sizes:
            row = [name, "{} x {}".format(*size["batch"])]
            thousands = size["batch"][0] * size["batch"][1] / 1000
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


def _rewards(study: list[Results]) -> Iterator[Row]:
    for seed, sides in enumerate(study):
        for side, found in sides.items():
            if "error" in found:
                yield [str(seed), side, failure(found), *[""] * (len(WINDOWS) + 1)]
                continue
            parts = [found["rewards"][start : start + WINDOW] for start in WINDOWS]
            means = (f"{statistics.mean(part):.3f}" for part in (*parts, found["rewards"]))
            yield [str(seed), side, *means, f"{sum(map(bool, found['replays']))} of {len(found['replays'])}"]


def _decoding(study: Results) -> Iterator[Row]:
    for weights, contenders in study.items():
        for contender, found in contenders.items():
            for rows, times in sorted(found.get("rows", {}).items(), key=lambda item: int(item[0])):
                yield [
                    weights,
                    contender,
                    rows,
                    figure(times["ms"]),
                    figure(times["floor_ms"]),
                    f"{times['ms'] / times['floor_ms']:.2f}",
                    " / ".join(f"{ms:,.0f}" for ms in times["short_calls_ms"]),
                    " / ".join(f"{times[key]:,.0f}" for key in ("first_long_call_ms", "long_call_ms")),
                ]
            if "error" in found:
                yield [weights, contender, "", failure(found), *[""] * 4]


DECODING = [
    "Weights", "Contender", "Rows", "A token, ms", "Floor, ms", "Over the floor",
    "Short call, ms: first / second", "Long call, ms: first / later",
]  # fmt: skip
TABLES: dict[str, tuple[Row, Callable[[Results], Iterator[Row]]]] = {
    FIRST_STEP: (["Model", OURS, "compile"], _first_steps),
    LONGEST: (["Contender", "Tokens"], _longest),
    CARDS: (["Model", "Weights, GiB", *(f"{card} GB" for card in CAPS)], _cards),
    GROWTH: (
        ["Model", "Batch", "Attention, ms", "The rest, ms", "The rest per 1,000 tokens", "Peak GiB"],
        _growth,
    ),
    CURVES: (["Model", "Unpatched", "Patched, less that", "Nudged, less that"], _curves),
    VERIFY: (
        [
            "Model", "Verdict", "A part's scale, usually", "at worst", "The whole model", "2% faults caught",
            "Seconds", "Reserved GiB, verify / training",
        ],
        _verify,
    ),
    REWARDS: (
        [
            "Seed", "Side", *(f"Steps {start + 1} to {start + WINDOW}" for start in WINDOWS), "All steps",
            "Steps whose decoding was replayed",
        ],
        _rewards,
    ),
    DECODING_1B: (DECODING, _decoding),
    DECODING_8B: (DECODING, _decoding),
}  # fmt: skip


def study_table(name: str, study: Results) -> str:
    header, rows = TABLES[name]
    return table(header, rows(study))
