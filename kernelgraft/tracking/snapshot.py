"""Tensors that are kept for a later computation, and what happens when someone is about to change them."""

import functools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..kernels.runtime.torch_private import base_of, version_of


class ValueUnavailable(RuntimeError):
    """A value that was put off can no longer be computed."""

    def __init__(self, what: str, why: str, switch: str) -> None:
        super().__init__(
            f"kernelgraft did not compute {what}, and cannot now, because {why}. "
            f"Read it earlier, or patch the model with {switch}=False."
        )


def padding_unavailable(why: str) -> ValueUnavailable:
    return ValueUnavailable("this output at the padded positions", why, "unpad")


class Deferred(Protocol):
    def before_optimizer_step(self) -> None:
        """Keep what a later read needs."""


_deferred: weakref.WeakSet[Deferred] = weakref.WeakSet()


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        while _deferred:
            _deferred.pop().before_optimizer_step()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def tell_before_optimizer_step(deferred: Deferred) -> None:
    """Only if it is still alive then, and only once."""
    _watch_optimizers()
    _deferred.add(deferred)


def _sample_of(weight: Tensor) -> Tensor:
    return weight if weight.ndim < 2 else weight[..., 0]


class Snapshot:
    """A tensor's present values, with no copy of them unless an optimizer is about to step."""

    def __init__(self, tensor: Tensor, outlives_step: bool = True) -> None:
        self.original, self.values = tensor, tensor.detach()
        self.version: int | None = None
        # Fused optimizers and writes to `.data` leave the version as it is.
        self.sample: Tensor | None = None
        if torch.compiler.is_compiling() or isinstance(base_of(tensor), nn.Parameter):
            self.sample = _sample_of(self.values).clone()
        if torch.compiler.is_compiling():
            return
        if not tensor.is_inference():
            self.version = version_of(tensor)
        elif self.sample is None:
            self.values = tensor.clone()
        if outlives_step:
            self.outlive_step()

    def outlive_step(self) -> None:
        if self.sample is not None and self.version is not None and base_of(self.original).requires_grad:
            tell_before_optimizer_step(self)

    def has_changed(self) -> bool:
        if self.version is not None and self.version != version_of(self.original):
            return True
        if self.sample is None or torch.compiler.is_compiling():
            return False
        # FSDP frees a weight's storage when it shards it again.
        if self.values.numel() > 0 and self.values.untyped_storage().size() == 0:
            return True
        now = _sample_of(self.values)
        # `allclose` takes ten launches, and is needed only for a NaN.
        return not (torch.equal(now, self.sample) or torch.allclose(now, self.sample, 0, 0, equal_nan=True))

    def is_current(self) -> bool:
        """Whether the original still has these values' memory, and so can stand for them in autograd."""
        return self.original.data_ptr() == self.values.data_ptr()

    def before_optimizer_step(self) -> None:
        if self.version == version_of(self.original):
            # Against the sample, an earlier change will still show.
            self.values, self.version = self.values.clone(), None

    def get(self) -> Tensor:
        if self.has_changed():
            raise padding_unavailable("a tensor that it was computed from has changed")
        return self.values
