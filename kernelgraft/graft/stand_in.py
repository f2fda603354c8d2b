"""Upstream's forward can run on a stand-in for `self`, which answers differently for a few names."""

from typing import Any

from torch import nn


class StandIn:
    """`module` as upstream's forward sees it during one call. A subclass adds the differences."""

    # Transformers looks here so as to checkpoint only the outermost forward, which is ours.
    forward = None

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
