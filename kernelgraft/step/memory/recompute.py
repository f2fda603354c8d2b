"""Checkpoint a layer, whatever its own setting, and spare the recomputation its attention if asked."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ...graft.libraries import transformers
from ...graft.proxy import shadowed
from ...kernels.runtime.recompute import keeping_results
from ...kernels.runtime.torch_private import DispatchMode, is_fused_attention, tree_map_only
from .offload import Getter
from .tiles import Context, Tiles, checkpointed, run_in_tiles


class _Stored:
    def __init__(self, store: Callable[[Tensor], Getter], x: Tensor) -> None:
        self.get = store(x)


class _ThroughKeeper(DispatchMode):
    def __init__(self, keep: Callable[..., Any]) -> None:
        super().__init__()
        self.keep = keep

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = functools.partial(func, *args, **kwargs or {})
        return self.keep(compute) if is_fused_attention(func, args, kwargs or {}) else compute()


class KeptAttention:
    """Stores the results of SDPA and of our attention in a layer's first run, for the later ones."""

    def __init__(self, store: Callable[[Tensor], Getter]) -> None:
        self.store: Callable[[Tensor], Getter] | None = store
        self.results: list[Any] = []

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        store, self.store, stored = self.store, None, iter(self.results)

        def keep(compute: Callable[[], Any]) -> Any:
            if store is None:
                return tree_map_only(_Stored, lambda each: each.get(), next(stored))
            result = compute()
            self.results.append(tree_map_only(Tensor, functools.partial(_Stored, store), result))
            return result

        with keeping_results(keep), _ThroughKeeper(keep):
            yield


def call_checkpointed(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tiles: Tiles | None = None,
    restored: Context = contextlib.nullcontext, attention: Context = contextlib.nullcontext,
) -> Any:  # fmt: skip
    """The checkpoint is inside the layer's hooks, which so fire once. Every run is within `restored`."""
    forward = layer.forward

    @contextlib.contextmanager
    def as_at_first() -> Iterator[None]:
        with restored(), transformers.without_checkpointing(layer):
            yield

    def checkpointed_forward(hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        def run(x: Tensor) -> Any:
            with as_at_first():
                if tiles is not None:
                    return run_in_tiles(layer, forward, tiles, as_at_first, attention, x, *args, **kwargs)
                with attention():
                    return forward(x, *args, **kwargs)

        return checkpointed(run, hidden)

    with transformers.without_checkpointing(layer), shadowed(layer, "forward", checkpointed_forward):
        return layer(*args, **kwargs)
