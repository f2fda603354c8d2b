"""DeepSpeed's ZeRO."""

import contextlib
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F

from ...kernels.runtime.recompute import REGATHERED
from ...kernels.runtime.torch_private import STOCK_LINEAR
from ..proxy import shadowed

# Its hooks gather and release parameters around a call, and do not look at what the module returns.
HOOKS = "deepspeed."


def is_its_linear(function: Any) -> bool:
    """Whether this is the autograd function by which ZeRO-3 replaces `F.linear` for the whole process."""
    return function is not STOCK_LINEAR and getattr(function, "__name__", "") == "zero3_linear_wrap"


def manages(parameter: Any) -> bool:
    return hasattr(parameter, REGATHERED)


def is_partitioned(parameter: Any) -> bool:
    return manages(parameter) and not parameter.numel()


def reduces_in_order_of_arrival(parameter: Any) -> bool:
    """Whether ZeRO-1 or ZeRO-2 has it on several ranks, whose gradients must then arrive in one order."""
    return hasattr(parameter, "param_idx_in_group") and dist.is_initialized() and dist.get_world_size() > 1


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """A parameter's unsharded shape. Between calls, its own is empty."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def would_call_its_linear(linear: Any) -> bool:
    return is_its_linear(F.linear) and "forward" not in vars(linear)


def on_stock_linear(linear: Any) -> contextlib.AbstractContextManager[None]:
    """Have the layer call PyTorch's own `linear`, since an autograd function cannot be intercepted."""
    return shadowed(linear, "forward", lambda hidden: STOCK_LINEAR(hidden, linear.weight, linear.bias))
