"""What runs in place of upstream's two helpers for the delta rule, with a decay by head or by channel."""

from typing import Any

from torch import Tensor

from ...graft.fallbacks import Code, Unsupported, unsupported_tensor
from ...graft.records import note_fallback
from ...kernels import gated_delta_rule
from ...kernels.ops.recurrence.layout import MAX_KEY_SIZE
from ...kernels.ops.recurrence.reference import reference
from .conv import KERNEL
from .documents import STARTS, starts_among

NAME = "causal_conv1d, gated_delta_rule"


def check_key_size(size: int) -> None:
    if size > MAX_KEY_SIZE:
        raise Unsupported(Code.SIZE, f"its keys have more than {MAX_KEY_SIZE} elements")


def apply_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    tensors = q, k, v, g, beta, initial_state
    starts, normalize = starts_among(kwargs, v), use_qk_l2norm_in_kernel
    fallback = unsupported_tensor(*tensors)
    if fallback is None:
        output, state = gated_delta_rule(*tensors, normalize=normalize, document_starts=starts)
    else:
        note_fallback(KERNEL, fallback)
        scale = k.shape[3] ** -0.5
        output, state = reference(q, k, v, g, beta, None, initial_state, starts, scale, normalize, True)
    return output, state if output_final_state else None


def apply_rule_next(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    kwargs.pop(STARTS, None)
    return apply_rule(*args, **kwargs)
