"""Where fp8 gains. The matmuls must outweigh the casts of the rows, and those of the weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, quiet
from ...kernels.ops.linear.casts import MULTIPLE
from ...kernels.runtime.device import has_fp8_matmul
from ...kernels.runtime.rows import row_count

FP8 = "fp8 matmuls"
NO_HARDWARE = quiet(Code.HARDWARE, "fp8 needs an NVIDIA GPU of sm_89 or later")


@dataclass(frozen=True)
class Limits:
    # A module's weights, over the sum of its layers' input and output widths.
    weights_per_width: int = 700
    # A narrower layer follows only as one of a group.
    width: int = 256
    rows: int = 2048
    needs_hardware: bool = True


LIMITS = Limits()
# For measuring fp8's accuracy on any model, anywhere. Set it before patching.
NO_LIMITS = Limits(0, 0, 0, needs_hardware=False)


def has_hardware(device: torch.device) -> bool:
    return not LIMITS.needs_hardware or has_fp8_matmul(device)


def has_enough_rows(x: Tensor) -> bool:
    return row_count(x) >= LIMITS.rows


def may_be_cast(x: Tensor) -> bool:
    """Whether a norm's output may be cast to fp8. One with four dimensions holds attention's heads."""
    return (
        1 < x.ndim < 4
        and x.shape[-1] >= LIMITS.width
        and x.numel() > 0
        and has_enough_rows(x)
        and has_hardware(x.device)
    )


def _widths_of(child: nn.Module) -> tuple[Any, Any]:
    return getattr(child, "in_features", None), getattr(child, "out_features", None)


def is_aligned(layer: nn.Module) -> bool:
    return not any(width % MULTIPLE for width in _widths_of(layer))


def candidates_in(module: nn.Module) -> dict[str, nn.Module]:
    """The linear children, but for a router, whose choice a rounding would change."""
    children = module.named_children()
    return {name: child for name, child in children if all(_widths_of(child)) and "router" not in name}


def chosen_layers(module: nn.Module) -> tuple[str, ...]:
    """The names of the children that gain. Raises `Unsupported` if there is none."""
    sizes = {name: _widths_of(child) for name, child in candidates_in(module).items() if is_aligned(child)}
    if not sizes:
        raise quiet(Code.SIZE, f"fp8 takes only widths that {MULTIPLE} divides")
    sizes = {name: widths for name, widths in sizes.items() if min(widths) >= LIMITS.width}
    weights = sum(inputs * outputs for inputs, outputs in sizes.values())
    if not sizes or weights < LIMITS.weights_per_width * sum(map(sum, sizes.values())):
        raise quiet(Code.SIZE, "its layers are too small to gain from fp8")
    return tuple(sizes)
