"""The cache that a call returns only because its config says so. It is filled if it is read."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache


class LazyCache(DynamicCache):
    def __init__(self, config: Any, fill: Callable[[], DynamicCache]) -> None:
        super().__init__(config=config)
        del self.layers
        self._fill = fill

    @functools.cached_property
    def layers(self) -> list[Any]:  # type: ignore[override]
        layers = self._fill().layers
        del self._fill
        return layers

    def __repr__(self) -> str:
        return super().__repr__() if "layers" in vars(self) else "LazyCache(not filled yet)"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is a plain cache."""
        layers = self.layers
        return DynamicCache, (), vars(self) | {"layers": layers}
