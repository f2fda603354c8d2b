"""Let a layer save a recipe for its input in place of the input, where making it again is cheap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .device import has_kernels
from .launch import saved_tensors_are_hooked


class recomputed:
    """`with recomputed(op, *inputs) as result`: whoever saves `result` inside gets it from `op` again.

    `op` must be one of our kernels, which return a fresh tensor and the same bits every time.
    """

    def __init__(self, op: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> None:
        self.result = op(*inputs, **options)
        self.hooks: Any = None
        if (
            not torch.compiler.is_compiling()
            and self.result.requires_grad
            and has_kernels(self.result.device)
        ):
            kept = [_kept(tensor) for tensor in inputs]
            self.hooks = _hooks(self.result, lambda: op(*(restore().detach() for restore in kept), **options))

    def __enter__(self) -> Tensor:
        if self.hooks is not None:
            self.hooks.__enter__()
        return self.result

    def __exit__(self, *exception: Any) -> None:
        if self.hooks is not None:
            self.hooks.__exit__(*exception)


def _hooks(tensor: Tensor, recipe: Callable[[], Tensor]) -> Any:
    if tensor.numel() == 0:
        return None
    # Only the innermost hooks apply, so ours would defeat checkpointing's or an offloader's.
    if saved_tensors_are_hooked():
        return None
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return None
    storage, version, dtype = tensor.untyped_storage()._cdata, tensor._version, tensor.dtype

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        plain = type(saved) is Tensor and saved.layout == torch.strided and saved.dtype == dtype
        if plain and saved.untyped_storage()._cdata == storage and saved._version == version:
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: recipe().as_strided(*view)
        return _kept(saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())


def _kept(saved: Tensor) -> Callable[[], Tensor]:
    # A leaf stays the same object, since sharding swaps its data. Detaching the others avoids a cycle.
    kept, version = saved if saved.is_leaf else saved.detach(), saved._version

    def restore() -> Tensor:
        # Autograd skips its own check when hooks are set.
        if kept._version != version:
            raise RuntimeError("a tensor needed for the backward pass was modified by an in-place operation")
        return kept

    return restore
