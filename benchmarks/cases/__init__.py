"""Every case, by name."""

import re
from collections.abc import Mapping
from typing import Any

from ..case import Case
from . import attention, experts, layers, linear, linear_attention, loss, mhc, serving

CASES: dict[str, Case] = {
    case.name: case
    for module in (layers, loss, serving, mhc, linear_attention, attention, linear, experts)
    for case in module.CASES
}


def matching(pattern: str, named: Mapping[str, Any] = CASES) -> dict[str, Any]:
    found = {name: item for name, item in named.items() if re.search(pattern, name)}
    if not found:
        raise SystemExit(f"error: nothing matches {pattern!r}. The names are:\n  " + "\n  ".join(named))
    return found
