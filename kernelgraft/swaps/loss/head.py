"""A model's head, which is called as a module with another function in place of its matmul."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import instance_forward, own_class, upstream_class
from ...graft.code import has_stock_forward
from ...graft.fallbacks import Code, Unsupported, unsupported_tensor, warning
from ...graft.guard import Reader
from ...graft.intercept import InterceptedLinear, Matmul
from ...graft.libraries import deepspeed, fsdp, peft, tensor_parallel
from ...graft.proxy import Proxy
from ...graft.swap import Forward
from ...kernels.runtime.torch_private import children_of
from ..children import SHARDING, has_stock_linear, interception

# BERT's is the deepest: `cls.predictions.decoder`.
MOST_STEPS_TO_HEAD = 3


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
    # The names from the model to `module`, and the modules in between.
    path: tuple[str, ...]
    holders: tuple[nn.Module, ...]

    def replaced_by(self, call: Forward) -> dict[str, Proxy]:
        """What a proxy for the model needs, so that its forward reaches `call` in place of the head."""
        own = {self.path[-1]: Proxy(self.module, call)}
        for depth in reversed(range(len(self.holders))):
            holder = self.holders[depth]
            forward = partial(upstream_class(holder).forward, Proxy(holder, **own))
            own = {self.path[depth]: Proxy(holder, forward, **own)}
        return own

    def is_readable(self) -> bool:
        """Whether its weight can be read without a call of the module."""
        weight = self.linear.weight
        return not (self.sharded or unsupported_tensor(weight) or weight.is_meta)

    def call(self, hidden: Tensor, matmul: Matmul) -> tuple[Tensor, Unsupported | None]:
        """The result of `matmul` and None, or else the logits and why `matmul` could not run."""
        mode = InterceptedLinear(matmul)
        under_zero = deepspeed.would_call_its_linear(self.linear)
        with deepspeed.on_stock_linear(self.linear) if under_zero else contextlib.nullcontext(), mode:
            returned = self.module(hidden)
        if mode.result is None:
            return returned, mode.fallback or Unsupported(Code.HEAD, "the head did not call F.linear")
        if returned.dtype != mode.result.dtype:
            returned = keeping_precision(mode.result, returned)
        return returned, None


def path_to_head(model: Any) -> tuple[str, ...] | None:
    """The names of the children that lead to the layer which makes the logits."""
    if hasattr(children_of(model).get("lm_head"), "out_features"):
        return ("lm_head",)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    level: list[tuple[tuple[str, ...], nn.Module]] = [((), model)]
    for _ in range(0 if head is None else MOST_STEPS_TO_HEAD):
        level = [
            ((*path, name), child)
            for path, holder in level
            for name, child in children_of(holder).items()
            if child is not None and not isinstance(child, nn.ModuleList)
        ]
        for path, child in level:
            if child is head:
                return path
    if "lm_head" in children_of(model):
        return ("lm_head",)
    for name, child in children_of(model).items():
        below = path_to_head(child) if hasattr(child, "get_output_embeddings") else None
        if below is not None:
            return name, *below
    return None


def recognise_head(model: nn.Module, reader: Reader) -> Head:
    """Raises `Unsupported` if the head's result may be more than one matmul's."""
    path = path_to_head(model)
    if path is None:
        reader.children(model)
        raise Unsupported(Code.HEAD, "it has no language head")
    holders, head = [], reader.child(model, path[0])
    for depth in range(1, len(path)):
        # Its forward runs on a proxy, so nobody would see the call.
        if interception(head, reader):
            raise Unsupported(
                Code.HOOK,
                f"its head lies inside {'.'.join(path[:depth])}, which has a hook or a forward of its own",
            )
        holders.append(head)
        head = reader.child(head, path[depth])
    linear = peft.called_copy(head, reader)
    if is_unit := fsdp.is_wrapper(linear):
        linear = reader.child(linear, fsdp.WRAPPED)
    if reader.attribute(linear, "__class__") is not nn.Linear and own_class(linear) is not nn.Linear:
        cls = own_class(linear)
        raise Unsupported(Code.HEAD, f"its head is a {cls.__module__}.{cls.__name__}, not a plain Linear")
    for module in (head, linear):
        code = interception(module, reader, SHARDING)
        if code is Code.HOOK:
            raise Unsupported(Code.HOOK, "its head has a hook")
        if code is Code.REPLACED:
            if tensor_parallel.has_wrapped(instance_forward(module)):
                raise Unsupported(Code.SHARDED, "its head is split by tensor parallelism")
            raise Unsupported(Code.REPLACED, "its head's forward has been replaced")
    if reader.child(linear, "parametrizations") is not None:
        raise warning(Code.WEIGHT_FORMAT, "its head's weight is computed at each call, by a parametrisation")
    if not (has_stock_linear(reader) and has_stock_forward(nn.Linear, reader)):
        raise warning(Code.REPLACED, "F.linear or Linear.forward has been replaced, and the replacement runs")
    sharded = is_unit or reader.is_hooked(head) or reader.is_hooked(linear)
    kind, _ = reader.parameter_kind(linear, "weight")
    # A sharded weight is whole only during a call, which checks it then.
    fallback = None if sharded or fsdp.is_sharded(kind) else unsupported_tensor(linear.weight)
    if fallback is not None:
        raise fallback
    return Head(head, linear, sharded, path, tuple(holders))
