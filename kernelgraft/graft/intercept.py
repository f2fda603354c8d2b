"""Change a forward by interception: a linear layer is called with another function in place of its matmul.

The call makes sharding and offloading hooks fire, so the function gets the whole weight on the right device.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.runtime.torch_private import STOCK_LINEAR
from .fallbacks import Unsupported, unsupported_tensor

# Takes the input, the weight and the bias.
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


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
