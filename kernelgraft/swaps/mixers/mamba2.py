"""The swap for a Mamba-2 layer, and what runs in place of its scan's helpers."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.fallbacks import unsupported_tensor
from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.records import note_fallback
from ...kernels.ops.mamba2.api import MAX_STATE_SIZE, mamba2_scan
from ...kernels.ops.mamba2.reference import reference
from ...kernels.runtime.torch_private import children_of, parameters_of
from .conv import CONVOLUTIONS, KERNEL
from .documents import starts_among
from .mixer import PROBE_TAPS, MixerSwap, ProbeNorm, small_filters


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    """The chunked scan, in the dtype of `x`. Upstream's is float32, and is rounded after the norm."""
    tensors, starts = (x, dt, A, B, C, D, dt_bias, initial_states), starts_among(kwargs, x)
    fallback = unsupported_tensor(*tensors)
    if fallback is None:
        y, state = mamba2_scan(*tensors, dt_softplus=dt_softplus, dt_limit=dt_limit, document_starts=starts)
    else:
        note_fallback(KERNEL, fallback)
        y, state = reference(*tensors, starts, dt_softplus, dt_limit)
    # Some forwards take a view of it.
    y = y.contiguous()
    return (y, state) if return_final_states else y


def scan_next(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The scan of one token while decoding, which updates `state`. Upstream does not clamp its `dt`.

    Upstream expands each head's values along the head's channels, so the first channel has them all.
    """
    y, moved = scan(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None],
        D=D[:, 0], dt_bias=dt_bias[:, 0], initial_states=state,
        dt_softplus=dt_softplus, dt_limit=(-math.inf, math.inf), return_final_states=True,
    )  # fmt: skip
    state.copy_(moved)
    return (y[:, 0] if z is None else y[:, 0] * F.silu(z)).to(x.dtype)


def _decline(*args: Any, **kwargs: Any) -> None:
    """Replaces the helper for the whole layer. On None, the forward calls the other helpers in turn."""


def is_mamba2(module: nn.Module) -> bool:
    return {*children_of(module), *parameters_of(module)} >= {"in_proj", "conv1d", "A_log", "dt_bias", "D"}


@dataclass(frozen=True)
class Mamba2Swap(MixerSwap):
    name = "causal_conv1d, mamba2_scan"
    helpers = CONVOLUTIONS | {
        "mamba2_chunk_scan": scan,
        "mamba2_selective_state_update": scan_next,
        "mamba2_split_conv1d_scan_combined": _decline,
    }
    size_limit = "ssm_state_size", MAX_STATE_SIZE

    def small_copy(self, module: nn.Module) -> nn.Module:
        heads, size, groups, state = 4, 3, 2, 5
        width = heads * size
        channels = width + 2 * groups * state
        projected = width + channels + heads
        children = {"in_proj": small_linear(WIDTH, projected), "out_proj": small_linear(width, WIDTH)}
        children["conv1d"] = small_filters(channels, bias=True)
        if "norm" in children_of(module):
            children["norm"] = ProbeNorm()
        small = probe_copy(
            module, {"dt_bias": noise(heads), "A_log": noise(heads) - 1, "D": noise(heads)}, children
        )
        vars(small).update(
            num_heads=heads, head_dim=size, n_groups=groups, ssm_state_size=state, chunk_size=4
        )
        vars(small).update(intermediate_size=width, conv_dim=channels, conv_kernel_size=PROBE_TAPS)
        # Falcon-H1 has these too: a factor for each of the projection's outputs, and the width of B.
        vars(small).update(mup_vector=1 + noise(projected) / 10, groups_time_state_size=groups * state)
        return small
