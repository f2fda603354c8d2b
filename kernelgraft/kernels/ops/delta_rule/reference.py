"""The delta rule in plain PyTorch."""

from torch import Tensor

from ..recurrence import reference as chunked


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    starts: Tensor | None,
    scale: float,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    return chunked.reference(q, k, v, g, beta, None, state, starts, scale, normalize, True)
