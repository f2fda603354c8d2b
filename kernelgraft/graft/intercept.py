"""Change a forward by interception: a linear layer is called with another function in place of its matmul.

The call makes sharding and offloading hooks fire, so the function gets the whole weight on the right device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..kernels.runtime.torch_private import STOCK_LINEAR
from .fallbacks import Unsupported, unsupported_tensor

# Takes the input, the weight and the bias.
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def within_calls(modules: Sequence[nn.Module], function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`function(x)`, as the forward of nested calls of `modules`, so that all their hooks fire around it."""
    if not modules:
        return function(x)
    vars(modules[0])["forward"] = functools.partial(within_calls, modules[1:], function)
    try:
        return modules[0](x)
    finally:
        del vars(modules[0])["forward"]


class InterceptedLinear(TorchFunctionMode):
    """While active, `F.linear` runs `matmul`. Afterwards it has the `result`, or else the `fallback`."""

    def __init__(self, matmul: Matmul) -> None:
        super().__init__()
        self.matmul = matmul
        self.result: Tensor | None = None
        self.fallback: Unsupported | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is STOCK_LINEAR and len(args) == 3:
            self.fallback = unsupported_tensor(*args)
            if self.fallback is None:
                self.result = self.matmul(*args)
                return self.result
        return func(*args, **(kwargs or {}))
