"""How a norm's rows are shared out among programs. Every layer asks again, so the answers are cached."""

import functools
import math
from typing import NamedTuple

import torch

from ...runtime.device import Device
from ...runtime.plan import Tuning, ceil_div, plan_tiles
from .reference import Kind


class NormLayout(NamedTuple):
    programs: int
    warps: int
    stages: int
    n_rows: int
    # Whether a group takes several blocks, so that its sums need a kernel of their own.
    wide: bool
    # What all the kernels take at compile time.
    sizes: dict[str, int]


@functools.lru_cache(maxsize=1024)
def layout_of(
    device: Device, tuning: Tuning, shape: torch.Size, kind: Kind, loaded_bytes: int = 0
) -> NormLayout:
    """The launch for a tensor of `shape`. For `loaded_bytes`, see `plan_tiles`."""
    n_rows, width, groups = math.prod(shape[:-1]), shape[-1], kind.groups
    plan = plan_tiles(device, tuning, width // groups, loaded_bytes)
    blocks = ceil_div(width // groups, plan.block)
    return NormLayout(
        programs=plan.programs_for_rows(n_rows),
        warps=plan.warps,
        stages=plan.stages,
        n_rows=n_rows,
        wide=blocks > 1,
        sizes={
            "SILU": kind.silu,
            "GATE_FIRST": kind.gate_first,
            # What the sums over each group are divided by.
            "COUNT": width // groups if kind.averages else 1,
            "WIDTH": width,
            "GROUPS": groups,
            "BLOCKS": blocks,
            "ROWS": plan.rows,
            "BLOCK": plan.block,
        },
    )
