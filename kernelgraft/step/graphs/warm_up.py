"""An ordinary run of a layer before it is captured: to warm its kernels up, and to compare a replay with."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...kernels.runtime.device import autocast_dtype
from ..memory.footprint import trial_run
from .capture import Pool
from .layer import DetachedRun, LayerGraphs, Tree
from .survey import Replayable

WAITS = "its layers wait for the GPU, as most experts do that are left to Transformers"
# Both runs launch the same kernels, but attention's backward pass adds in any order.
FLOAT32_TOLERANCE = 1e-4


def warm_up(found: Replayable, tree: Tree, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
    """Gradients for the outputs, and then the outputs and the gradients that those give."""
    with trial_run(inputs[0].device):
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        run = DetachedRun(found, tree, leaves, recompute=False)
        incoming = [y.sin() for y, has in zip(run.outputs, run.differentiable, strict=True) if has]
        return incoming, [*run.outputs, *run.gradients(incoming)]


def _agree(expected: Sequence[Tensor | None], actual: Sequence[Tensor | None], tolerance: float) -> bool:
    if [x is None for x in expected] != [x is None for x in actual]:
        return False
    sizes, gaps = [], []
    for want, got in zip(expected, actual, strict=True):
        if want is not None and got is not None:
            want, got = (x.float().nan_to_num(0, 0, 0) for x in (want, got))
            sizes.append(float(want.norm()))
            gaps.append(float((got - want).norm()))
    # A gradient that cancels to nearly nothing is all rounding.
    floor = statistics.median(sizes) * tolerance
    return all(gap <= tolerance * max(size, floor) for gap, size in zip(gaps, sizes, strict=True))


def check_replay(
    pool: Pool, found: Replayable, tree: Tree, inputs: list[Tensor], recompute: bool, scratch: int
) -> None:
    """Raise unless a replay gives the outputs and gradients of an ordinary run."""
    with pool.watching_for_waits() as waits:
        incoming, expected = warm_up(found, tree, inputs)
    if waits:
        raise quiet(Code.HOST_SYNC, WAITS)
    with trial_run(inputs[0].device):
        graphs = LayerGraphs(pool, found, tree, inputs, recompute, scratch)
        graphs.capture_backward()
        with torch.no_grad():
            state = pool.generator.get_state()
            actual = [*graphs.forward(inputs), *graphs.backward(inputs, incoming, state, intact=True)]
    dtype = autocast_dtype(inputs[0]) or inputs[0].dtype
    if not _agree(expected, actual, max(FLOAT32_TOLERANCE, torch.finfo(dtype).eps)):
        raise Unsupported(
            Code.FORMULA,
            "a replay of a layer differs from an ordinary run; please report that",
            Severity.WARNING,
        )
