"""A model's head, which is called as a module with another function in place of its matmul."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import instance_forward, own_class
from ...graft.code import is_stock
from ...graft.guard import Reader
from ...graft.intercept import InterceptedLinear, Matmul
from ...graft.libraries import deepspeed, fsdp, peft, tensor_parallel
from ...graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ...kernels.runtime.torch_private import STOCK_LINEAR
from ..children import SHARDING, has_own_forward
from .lazy_logits import UnreadableLogits, lazy_linear


def keeping_precision(exact: Tensor, returned: Tensor) -> Tensor:
    """The values of `exact`, which a module computed and FSDP may have rounded into `returned`.

    The backward pass still goes through `returned`, where the hooks of FSDP and DDP wait for it.
    """
    chosen = torch.ones((), dtype=torch.bool, device=returned.device)
    return torch.where(chosen, exact.to(returned.device), returned)


@dataclass(eq=False)
class Head:
    """A head whose result is one matmul's."""

    # What the model calls, and the stock linear layer that this reaches.
    module: nn.Module
    linear: nn.Linear
    # Whether hooks gather its weight for each call.
    sharded: bool

    def lazy_logits(self, hidden: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return UnreadableLogits("they cannot be made later under torch.compile")
        weight = self.linear.weight
        if self.sharded or tensor_obstacle(hidden, weight) or weight.is_meta:
            return UnreadableLogits("they cannot be made later from a sharded or offloaded head")
        return lazy_linear(hidden.to(weight.device), weight, self.linear.bias)

    def call(self, hidden: Tensor, matmul: Matmul) -> tuple[Tensor, Obstacle | None]:
        """The result of `matmul` and None, or else the logits and why `matmul` could not run."""
        mode = InterceptedLinear(matmul)
        under_zero = deepspeed.would_call_its_linear(self.linear)
        with deepspeed.on_stock_linear(self.linear) if under_zero else contextlib.nullcontext(), mode:
            returned = self.module(hidden)
        if mode.result is None:
            return returned, mode.obstacle or Obstacle("the head did not call F.linear")
        if returned.dtype != mode.result.dtype:
            returned = keeping_precision(mode.result, returned)
        return returned, None


def recognise_head(head: nn.Module, reader: Reader) -> Head:
    """Raises `Obstacle` if the head's result may be more than one matmul's."""
    linear = peft.called_copy(head, reader)
    if reader.attribute(linear, "__class__") is not nn.Linear and own_class(linear) is not nn.Linear:
        cls = own_class(linear)
        raise Obstacle(f"its head is a {cls.__module__}.{cls.__name__}, not a plain Linear")
    for module in (head, linear):
        if reader.is_hooked(module, besides=SHARDING):
            raise Obstacle("its head has a hook")
        if has_own_forward(module, reader):
            if tensor_parallel.has_wrapped(instance_forward(module)):
                raise Obstacle("its head is split by tensor parallelism")
            raise Obstacle("its head's forward has been replaced")
    if reader.child(linear, "parametrizations") is not None:
        raise Obstacle("its head's weight is computed at each call, by a parametrisation", Alarm.WARNING)
    function = reader.attribute(F, "linear")
    known = function is STOCK_LINEAR or deepspeed.is_its_linear(function)
    if not known or not is_stock(reader.attribute(nn.Linear, "forward"), nn.Linear.__module__):
        raise Obstacle(
            "F.linear or Linear.forward has been replaced, and the replacement runs", Alarm.WARNING
        )
    sharded = reader.is_hooked(head) or reader.is_hooked(linear)
    kind, _ = reader.parameter_kind(linear, "weight")
    # A sharded weight is whole only during a call, which checks it then.
    obstacle = None if sharded or fsdp.is_sharded(kind) else tensor_obstacle(linear.weight)
    if obstacle is not None:
        raise obstacle
    return Head(head, linear, sharded)
