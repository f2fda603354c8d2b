"""How a norm's rows are shared out among programs. Every layer asks again, so the answers are cached."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.device import Device
from ...runtime.plan import Tuning, ceil_div, plan_tiles
from ...runtime.rows import as_rows


class Layout(NamedTuple):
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
    device: Device, tuning: Tuning, shape: torch.Size, count: int, groups: int, loaded_bytes: int = 0
) -> Layout:
    """The sums over each of a row's `groups` are divided by `count`. For `loaded_bytes`, see `plan_tiles`."""
    n_rows, width = math.prod(shape[:-1]), shape[-1]
    plan = plan_tiles(device, tuning, width // groups, loaded_bytes)
    blocks = ceil_div(width // groups, plan.block)
    return Layout(
        programs=plan.programs(plan.row_tiles(n_rows)),
        warps=plan.warps,
        stages=plan.stages,
        n_rows=n_rows,
        wide=blocks > 1,
        sizes={
            "COUNT": count,
            "WIDTH": width,
            "GROUPS": groups,
            "BLOCKS": blocks,
            "ROWS": plan.rows,
            "BLOCK": plan.block,
        },
    )


def with_row_strides(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Each tensor and then its row stride, as `as_rows` gives them. The usual cases cost no further call."""
    arguments: list[Tensor | int | None] = []
    for tensor in tensors:
        if tensor is None:
            arguments += None, 0
        else:
            arguments += (tensor, tensor.shape[-1]) if tensor.is_contiguous() else as_rows(tensor)
    return arguments
