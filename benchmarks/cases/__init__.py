"""Every case, by name."""

import re

from ..case import Case
from . import layers, linear_attention, loss, mhc, models, serving

CASES: dict[str, Case] = {
    case.name: case
    for module in (layers, linear_attention, loss, mhc, models, serving)
    for case in module.CASES
}


def matching(pattern: str) -> list[Case]:
    found = [case for name, case in CASES.items() if re.search(pattern, name)]
    if not found:
        raise SystemExit(f"error: no case matches {pattern!r}. The cases are:\n  " + "\n  ".join(CASES))
    return found
