"""Let a layer save a recipe for its input in place of the input, where making it again is cheap."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def recomputed(tensor: Tensor, recipe: Callable[[], Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Inside, whoever saves `tensor` or a view of it for backward gets it back from `recipe`.

    `tensor` must own its storage, and `recipe` must give the same values in the same layout.
    """
    if torch.compiler.is_compiling() or not tensor.requires_grad or tensor.numel() == 0:
        return contextlib.nullcontext()
    # Only the innermost hooks apply, so ours would defeat checkpointing's or an offloader's.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return contextlib.nullcontext()
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return contextlib.nullcontext()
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
