"""python -m benchmarks.publish RESULTS.json [MORE.json]: rewrites the docs' tables and plots.

A table stands between the lines `<!-- measured: NAME -->` and `<!-- end -->`. Several files are parts of one
benchmark, and together must hold every case and study.
"""

import json
import re
import sys
from pathlib import Path

from .cases import CASES
from .present import Results
from .present.plots import draw
from .present.tables import tables
from .studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/performance.md")
BLOCK = re.compile(r"(<!-- measured: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def merged(parts: list[Results]) -> Results:
    if any((part["gpu"], part["versions"]) != (parts[0]["gpu"], parts[0]["versions"]) for part in parts):
        raise SystemExit("error: the results come from different GPUs or versions")
    whole = dict(parts[0])
    for kind, names in (("cases", CASES), ("studies", STUDIES)):
        found = {name: value for part in parts for name, value in part[kind].items()}
        if missing := [name for name in names if name not in found]:
            raise SystemExit(f"error: the results lack {', '.join(missing)}")
        whole[kind] = {name: found[name] for name in names}
    return whole


def with_tables(page: str, blocks: dict[str, str]) -> str:
    return BLOCK.sub(lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}", page)


def main(files: list[str]) -> None:
    if not files:
        raise SystemExit(__doc__)
    results = merged([json.loads(Path(file).read_text()) for file in files])
    blocks = tables(results)
    pages = {ROOT / name: with_tables((ROOT / name).read_text(), blocks) for name in PAGES}
    for path, text in pages.items():
        path.write_text(text)
    (ROOT / "docs/plots").mkdir(exist_ok=True)
    draw(results, ROOT / "docs/plots")


if __name__ == "__main__":
    main(sys.argv[1:])
