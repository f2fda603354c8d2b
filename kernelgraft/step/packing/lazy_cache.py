"""The cache that a training step returns only because its config says so. It is filled if it is read."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache

from ...graft.fallbacks import Code, Severity, Unsupported
from ...graft.libraries import transformers
from ..call import LATE_CACHE, Call, stop

WAS_READ = (
    "it was read, and the decoder had to run again to fill it. From now on it is filled at once, and the "
    "padding stays; pass use_cache=True to have that from the start"
)


class LateCache(DynamicCache):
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
        return super().__repr__() if "layers" in vars(self) else "LateCache(not filled yet)"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is a plain cache."""
        layers = self.layers
        return DynamicCache, (), vars(self) | {"layers": layers}


def with_late_cache(output: Any, call: Call, parameters: tuple[str, ...]) -> Any:
    name = next((name for name in transformers.CACHE if name in parameters), None)
    if name is None:
        # Older Mamba models have a name of their own for it, and in training make none unasked.
        return output

    def fill() -> DynamicCache:
        stop(
            call.decoder,
            LATE_CACHE,
            "putting off a training step's cache",
            Unsupported(Code.CACHE, WAS_READ, Severity.WARNING),
        )
        return call.decoder(**call.given | {"use_cache": True, "return_dict": True})[name]

    return type(output)(**output, **{name: LateCache(call.decoder.config, fill)})
