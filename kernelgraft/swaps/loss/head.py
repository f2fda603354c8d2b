"""Call a model's head as a module, with another function in place of its matmul.

The call makes sharding and offloading hooks fire, so the function gets the whole weight on the right device.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...graft.classes import instance_forward, own_class
from ...graft.obstacles import has_user_hook, hooks_of, tensor_obstacle

# Takes the input, the weight and the bias.
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# `F.linear` itself, which DeepSpeed replaces for the whole process.
STOCK_LINEAR = torch._C._nn.linear


def linear_in(head: Any) -> Any:
    """The module that computes the logits: the head, or the copy that PEFT's `modules_to_save` calls now."""
    if type(head) is nn.Linear or own_class(head).__name__ != "ModulesToSaveWrapper":
        return head
    active = [] if head.disable_adapters else head.active_adapters
    if active and all(name in head.modules_to_save for name in active):
        return head.modules_to_save[active[0]]
    return head.original_module


def head_obstacle(head: nn.Module) -> str | None:
    """Why the head's result may be more than one matmul's, if it may."""
    linear = linear_in(head)
    if type(linear) is not nn.Linear and own_class(linear) is not nn.Linear:
        return (
            f"its head is a {own_class(linear).__module__}.{own_class(linear).__name__}, not a plain Linear"
        )
    for module in (head,) if linear is head else (head, linear):
        if has_user_hook(module):
            return "its head has a hook"
        forward = None if torch.compiler.is_compiling() else instance_forward(module)
        if forward is not None:
            if "tensor_parallel" in (getattr(forward, "__module__", None) or ""):
                return "its head is split by tensor parallelism"
            return "its head's forward has been replaced"
    # A sharded weight is whole only during a call, which checks it then.
    if hooks_of(linear) or type(linear.weight).__name__ == "DTensor":
        return None
    return tensor_obstacle(linear.weight)


def keeping_precision(exact: Tensor, returned: Tensor) -> Tensor:
    """The values of `exact`, which a module computed and FSDP may have rounded into `returned`.

    The backward pass still goes through `returned`, where the hooks of FSDP and DDP wait for it.
    """
    chosen = torch.ones((), dtype=torch.bool, device=returned.device)
    return torch.where(chosen, exact.to(returned.device), returned)


class _Replacing(TorchFunctionMode):
    def __init__(self, matmul: Matmul) -> None:
        super().__init__()
        self.matmul = matmul
        self.result: Tensor | None = None
        self.obstacle: str | None = "the head did not call F.linear"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is STOCK_LINEAR and len(args) == 3:
            self.obstacle = tensor_obstacle(*args)
            if self.obstacle is None:
                self.result = self.matmul(*args)
                return self.result
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _on_pytorchs_linear(linear: Any) -> Iterator[None]:
    """ZeRO-3's `F.linear` is an autograd function of the same formula, which a mode cannot intercept."""
    vars(linear)["forward"] = lambda hidden: STOCK_LINEAR(hidden, linear.weight, linear.bias)
    try:
        yield
    finally:
        del vars(linear)["forward"]


def call_head(head: nn.Module, hidden: Tensor, matmul: Matmul) -> tuple[Tensor, str | None]:
    """The result of `matmul` and None, or else the logits and why `matmul` could not run."""
    mode, linear = _Replacing(matmul), linear_in(head)
    under_zero = F.linear is not STOCK_LINEAR and F.linear.__name__ == "zero3_linear_wrap"
    if under_zero and "forward" not in vars(linear):
        with _on_pytorchs_linear(linear), mode:
            returned = head(hidden)
    else:
        with mode:
            returned = head(hidden)
    if mode.result is not None and returned.dtype != mode.result.dtype:
        returned = keeping_precision(mode.result, returned)
    return returned, mode.obstacle
