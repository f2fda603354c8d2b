"""How the adapters' kernels share out the work of one group."""

from typing import Any, NamedTuple

from ...runtime.device import Device
from ...runtime.plan import (
    MIN_DOT,
    DotTuning,
    Plan,
    Tuning,
    ceil_div,
    plan_dot_tiles,
    plan_tiles,
    power_of_two,
)

DOWN = DotTuning(rows=64, block=128, warps=4, stages=3, programs_per_core=2, live_tiles=24)
UP = DotTuning(rows=64, block=128, warps=4, stages=1, live_tiles=24)
UP_GRADIENT = DotTuning(rows=64, block=256, warps=4, stages=2, programs_per_core=2, live_tiles=24)
INPUT_GRADIENT = DotTuning(rows=64, block=128, warps=4, stages=1, live_tiles=24)
DOWN_GRADIENT = DotTuning(rows=64, block=128, warps=4, stages=4, programs_per_core=2, live_tiles=24)
# With dropout, whose masks take registers.
DROPPING_DOWN = DotTuning(rows=64, block=128, warps=4, stages=4, programs_per_core=2, live_tiles=32)
DROPPING_INPUT_GRADIENT = DotTuning(rows=32, block=128, warps=4, stages=1, live_tiles=32)
DROPPING_DOWN_GRADIENT = DotTuning(rows=64, block=128, warps=4, stages=2, programs_per_core=2, live_tiles=32)
SUM = Tuning(tile_elements=2048, per_thread=16, max_block=256)
MOST_PARTS_AT_ONCE = 8


def tunings() -> tuple[Any, ...]:
    dropping = DROPPING_DOWN, DROPPING_INPUT_GRADIENT, DROPPING_DOWN_GRADIENT
    return DOWN, UP, UP_GRADIENT, INPUT_GRADIENT, DOWN_GRADIENT, SUM, *dropping


class Launch(NamedTuple):
    plan: Plan
    # The kernel's compile-time arguments.
    sizes: dict[str, Any]
    # Its blocks of columns.
    blocks: int = 1
    # As many programs as fill the device.
    enough: int = 1

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts each of so many programs' sums is split."""
        return max(min(self.enough // max(programs, 1), most), 1)


class LoRALayout(NamedTuple):
    down: Launch
    down_sum: Launch
    up: Launch
    up_gradient: Launch
    up_gradient_sum: Launch
    input_gradient: Launch
    down_gradient: Launch
    down_gradient_sum: Launch
    adapters: int
    rank: int
    # The elements of all the As, and of all the Bs.
    a_size: int
    b_size: int


def layout_of(
    device: Device, width: int, outputs: tuple[int, ...], ranks: tuple[int, ...], dropped: bool
) -> LoRALayout:
    rank, count = max(power_of_two(max(ranks)), MIN_DOT), len(ranks)

    def planned(tuning: DotTuning, widths: tuple[int, ...], *staged_bytes: int) -> Launch:
        """For the `staged_bytes`, see `plan_dot_tiles`."""
        # A higher rank takes the room of half a block.
        widest = max(widths) if rank == MIN_DOT else min(max(widths), max(tuning.block // 2, 64))
        plan = plan_dot_tiles(device, tuning, widest, *staged_bytes)
        sizes = {"WIDTH": width, "OUTPUTS": outputs, "RANKS": ranks, "RANK": rank}
        sizes |= {"ROWS": plan.rows, "BLOCK": plan.block, "STAGES": plan.stages}
        blocks = sum(ceil_div(each, plan.block) for each in widths)
        return Launch(plan, sizes, blocks, device.cores * tuning.programs_per_core)

    # A parameter's tile is staged in float32, and again once it is rounded.
    with_masks, of_one, of_all = 2 + dropped * count, 4 * rank, 4 * rank * count
    up_gradient = planned(UP_GRADIENT, outputs, 2, rank, 2 * rank)

    summing = plan_tiles(device, SUM, device.max_block, layers=MOST_PARTS_AT_ONCE)
    tile = {"ROWS": MOST_PARTS_AT_ONCE, "BLOCK": summing.block}
    parts = tuple(ceil_div(height, up_gradient.plan.block) for height in outputs)
    b_sizes = tuple(height * own for height, own in zip(outputs, ranks, strict=True))
    a_sizes = tuple(width * own for own in ranks)
    a_blocks, b_blocks = (sum(ceil_div(size, summing.block) for size in each) for each in (a_sizes, b_sizes))
    return LoRALayout(
        planned(DROPPING_DOWN if dropped else DOWN, (width,), with_masks, of_all),
        Launch(summing, tile | {"PER_ROW": count * rank}),
        planned(UP, outputs, 2, of_one),
        up_gradient,
        Launch(summing, tile | {"PARTS": parts, "SIZES": b_sizes, "RANK": rank}, b_blocks),
        planned(DROPPING_INPUT_GRADIENT if dropped else INPUT_GRADIENT, (width,), with_masks, of_one),
        planned(
            DROPPING_DOWN_GRADIENT if dropped else DOWN_GRADIENT, (width,), with_masks, rank, 2 * rank * count
        ),
        Launch(summing, tile | {"SIZES": a_sizes}, a_blocks),
        count,
        rank,
        sum(a_sizes),
        sum(b_sizes),
    )
