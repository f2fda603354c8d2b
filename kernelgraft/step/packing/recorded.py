"""Hidden states and router logits that are copies, and whose hooks must see the originals' gradients."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...kernels.runtime.torch_private import without_subclass_dispatch
from ...swaps.children import is_sharding_hook
from ...tracking.tensor import Tracked, exact_values


class Observers:
    """Whoever waits for the gradient of one output."""

    def __init__(self, original: Tensor, anchor: Tensor) -> None:
        """A pass that is to show them their gradient must go as far as both tensors."""
        self.original, self.anchor = original, anchor
        self.hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] = OrderedDict()
        self.retains_grad, self.grad = False, None
        # For `torch.autograd.grad`, while it runs.
        self.captured: list[Tensor] | None = None

    def __bool__(self) -> bool:
        return bool(self.hooks) or self.retains_grad or self.captured is not None

    def show(self, gradient: Tensor) -> Tensor:
        """The gradient as the hooks leave it."""
        for hook in list(self.hooks.values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else exact_values(changed)
        if self.retains_grad:
            self.grad = gradient.clone() if self.grad is None else self.grad + gradient  # type: ignore[assignment]
        if self.captured is not None:
            self.captured.append(gradient)
        return gradient


def _grad(outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    """`torch.autograd.grad`, which runs as far as the originals."""
    recorded = {i: x.observers for i, x in enumerate(inputs) if isinstance(x, Recorded)}
    targets = [recorded[i].original if i in recorded else x for i, x in enumerate(inputs)]
    targets += [observers.anchor for observers in recorded.values()]
    for observers in recorded.values():
        observers.captured = []
    try:
        lenient: dict[str, Any] = options | {"allow_unused": True}
        gradients: list[Any] = list(torch.autograd.grad(outputs, targets, *args, **lenient))[: len(inputs)]
        for i, observers in recorded.items():
            gradients[i] = observers.captured[-1] if observers.captured else None  # type: ignore[call-overload]
    finally:
        for observers in recorded.values():
            observers.captured = None
    if options.get("materialize_grads"):
        return tuple(torch.zeros_like(x) if y is None else y for x, y in zip(inputs, gradients, strict=True))
    if not options.get("allow_unused") and any(y is None for y in gradients):
        raise RuntimeError(
            "one of the differentiated tensors was not used in the graph; set allow_unused=True"
        )
    return tuple(gradients)


class Recorded(Tracked):
    observers: Observers

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and any(isinstance(x, cls) for x in args[1]):
            return _grad(*args, **kwargs or {})
        x = args[0] if args else None
        if isinstance(x, cls) and x.observers.original.requires_grad:
            observers = x.observers
            if func is Tensor.register_hook and not is_sharding_hook(args[1]):
                handle = RemovableHandle(observers.hooks)
                observers.hooks[handle.id] = args[1]
                return handle
            if func is Tensor.retain_grad:
                observers.retains_grad = True
                return None
            if func == Tensor.grad.__get__:  # type: ignore[attr-defined, union-attr]
                with without_subclass_dispatch():
                    if x.retains_grad and not observers.retains_grad:
                        raise RuntimeError(
                            "kernelgraft cannot follow backward(inputs=...) to this output. Call its "
                            "retain_grad() first, or patch the model with unpad=False and cuda_graphs=False."
                        )
                if observers.retains_grad:
                    return observers.grad
        return super().__torch_function__(func, types, args, kwargs)
