"""What a fused call returns as its logits under `torch.compile`, or from a sharded or offloaded head."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.torch_private import tree_map_only
from ...tracking.snapshot import ValueUnavailable
from .deferred import DeferredHead, logits_unavailable
from .transform import Transform

_NOT_AT_HAND = "the head is sharded"
_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv pow neg matmul lt le gt ge getitem setitem iter len array"
)


class _MissingAttribute(ValueUnavailable, AttributeError):
    """Also an AttributeError, so that libraries can look through a model's outputs with `hasattr`."""


class ProxyLogits:
    """Any use but a cast, a scale or a cap makes them. It is no tensor: Dynamo cannot build a subclass."""

    def __init__(
        self, head: DeferredHead, transform: Transform, dtype: torch.dtype, device: torch.device,
        has_graph: bool = True,
    ) -> None:  # fmt: skip
        self.head, self.transform, self.dtype, self.device = head, transform, dtype, device
        # The mode in which they would have been computed counts, and not that of their first use.
        self.has_graph = has_graph and torch.is_grad_enabled()
        self.made: Tensor | None = None

    def __repr__(self) -> str:
        return f"<logits of shape {self.shape}, not made yet>" if self.made is None else repr(self.made)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.head.hidden.shape[:-1], self.transform.width(self.head.entries)))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def make(self, op: str) -> Tensor:
        head = self.head
        if self.made is None:
            if head.head is None and not head.snapshots:
                raise logits_unavailable(_NOT_AT_HAND)
            head.note_read(op)
            head.check_unchanged()
            with torch.set_grad_enabled(self.has_graph):
                if head.head is None:
                    made = head.logits_of(head.hidden, self.transform, self.dtype, differentiable=True)
                else:
                    with head.autocast():
                        made = self.transform.of(head.head.module(head.hidden).to(self.dtype))
                self.made = made.to(self.device)
        return self.made

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        follows = self.head.is_running and self.made is None and not kwargs
        transform = self.transform.then(method, args) if follows else None
        if transform is not None:
            return ProxyLogits(self.head, transform, self.dtype, self.device, self.has_graph)
        return getattr(self.make(method), method)(*args, **kwargs)

    # Upstream and Accelerate cast and move every output.

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if self.made is not None:
            return self.made.to(*args, **kwargs)
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        return ProxyLogits(self.head, self.transform, like.dtype, like.device, self.has_graph)

    def float(self) -> Any:
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        return self if self.made is None else self.made.contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name) or name in ("dtype", "shape", "device"):
            raise AttributeError(name)
        if name in ("register_hook", "retain_grad"):
            raise _MissingAttribute("the logits' gradient", "the loss did not come from them", "fused_loss")
        if self.head.head is None and not self.head.snapshots:
            raise _MissingAttribute("the logits", _NOT_AT_HAND, "fused_loss")
        return getattr(self.make(name), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if args and isinstance(args[0], cls) and not kwargs and args[0].transform.then(name, args[1:]):
            return args[0].call(name, *args[1:])
        args, kwargs = tree_map_only(cls, lambda x: x.make(name), (args, kwargs or {}))
        return func(*args, **kwargs)


def _method(name: str) -> Any:
    def call(self: ProxyLogits, *args: Any) -> Any:
        return self.call(name, *args)

    return call


for _name in ("tanh", "mul", "div", *(f"__{name}__" for name in _OPERATORS.split())):
    setattr(ProxyLogits, _name, _method(_name))
