"""An ordinary run of a layer before it is captured: to warm its kernels up, and to compare a replay with."""

import torch
from torch import Tensor

from ...graft.fallbacks import Code, quiet, warning
from ...graft.probe import agree
from ...kernels.runtime.device import autocast_dtype
from ..memory.footprint import trial_run
from .capture import Pool
from .layer import DetachedRun, LayerGraphs, Tree
from .survey import Replayable

HOST_SYNC = "a layer forces a host sync, as most experts do that are left to Transformers"


def warm_up(found: Replayable, tree: Tree, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
    """Gradients for the outputs, and then the outputs and the gradients that those give."""
    with trial_run(inputs[0].device):
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        run = DetachedRun(found, tree, leaves, recompute=False)
        incoming = [y.sin() for y, has in zip(run.outputs, run.differentiable, strict=True) if has]
        return incoming, [*run.outputs, *(run.gradients(incoming) if run.has_backward else ())]


def _worst(expected: list[Tensor | None], actual: list[Tensor | None]) -> str:
    """Which of the outputs and gradients differs most."""
    gaps = [
        (float((got.float() - want.float()).norm() / want.float().norm()), place, list(want.shape))
        for place, (want, got) in enumerate(zip(expected, actual, strict=True))
        if want is not None and got is not None and want.any()
    ]
    return "by {:.1e} in result {}, of shape {}".format(*max(gaps)) if gaps else "in which results it has"


def check_replay(
    pool: Pool, found: Replayable, tree: Tree, inputs: list[Tensor], recompute: bool, scratch: int
) -> None:
    """Raise unless a replay gives the outputs and gradients of an ordinary run."""
    with pool.watching_for_syncs() as syncs:
        incoming, expected = warm_up(found, tree, inputs)
    if syncs:
        raise quiet(Code.HOST_SYNC, HOST_SYNC)
    with trial_run(inputs[0].device):
        graphs = LayerGraphs(pool, found, tree, inputs, recompute, scratch)
        graphs.capture_backward()
        state = pool.generator.get_state()
        with torch.no_grad():
            actual: list[Tensor | None] = [*graphs.forward(inputs)]
            if graphs.has_backward:
                actual += graphs.backward(inputs, incoming, state, intact=True)
    dtype = autocast_dtype(inputs[0]) or inputs[0].dtype
    # Both runs launch the same kernels, but SDPA's backward pass adds in any order.
    if not agree(expected, actual, torch.finfo(dtype).eps):
        how = _worst(expected, actual)
        raise warning(
            Code.CAPTURE_FAILED,
            f"a replay of a layer differs from an ordinary run ({how}); please report that",
        )
