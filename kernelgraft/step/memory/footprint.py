"""How much memory a layer holds for its backward pass, measured on a trial run."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...graft.libraries import bitsandbytes, transformers
from ...kernels.runtime.device import autocast_dtype
from ...kernels.runtime.launch import uncounted
from ...kernels.runtime.torch_private import DispatchMode, tree_leaves
from ..packing.unpad import bucket


def _has_storage(x: Any) -> bool:
    return (type(x) in (Tensor, nn.Parameter) or bitsandbytes.is_4bit_weight(x)) and not x.is_meta


def _storages(tree: Any) -> dict[StorageWeakRef, int]:
    storages = [x.untyped_storage() for x in tree_leaves(tree) if _has_storage(x)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


class Allocations(DispatchMode):
    """Counts the memory of the tensors that a block of code makes, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        self.sizes |= {storage: size for storage, size in _storages(result).items() if storage not in given}
        return result

    def still_held(self) -> int:
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def without_cached_casts(device: torch.device) -> torch.autocast:
    """Autocast as it is now, but keeping no cast of a weight for later calls."""
    enabled, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    return torch.autocast(device.type, dtype, enabled, cache_enabled=False)


@contextlib.contextmanager
def trial_run(device: torch.device) -> Iterator[None]:
    """A run that the step does not need. The random state and the counts of launches stay as they were."""
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        uncounted(),
    ):
        yield


def _measure(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    device = args[0].device
    with trial_run(device), without_cached_casts(device), transformers.without_checkpointing(layer):
        with Allocations() as allocations:
            output = layer(*args, **kwargs)
        # Without a backward pass nothing is held, and all that was made bounds what the layer needs.
        has_backward = any(getattr(y, "requires_grad", False) for y in tree_leaves(output))
        held = allocations.still_held() if has_backward else sum(allocations.sizes.values())
        del output
    return held


def measure(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    # Transformers' hooks record outputs for the call in the current context.
    return contextvars.Context().run(_measure, layer, args, kwargs)


class Footprints:
    """Each kind of layer is measured once for inputs of about one shape."""

    def __init__(self) -> None:
        self._per_element: dict[Hashable, float] = {}

    def of(self, layer: nn.Module, kind: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        inputs = [(x.dtype, x.requires_grad, *(bucket(size, 1) for size in x.shape)) for x in tensors]
        key = kind, autocast_dtype(args[0]), *inputs
        if key not in self._per_element:
            self._per_element[key] = measure(layer, args, kwargs) / args[0].numel()
        return round(self._per_element[key] * args[0].numel())
