"""Read the attention masks that Transformers asks for, without building them.

The decoder's forward gets a config that names our mask interface. Transformers hands that interface the mask
as a function, and the function's parts say which keys each query sees.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...graft.code import is_stock
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.proxy import Proxy
from ...kernels.runtime.torch_private import tree_leaves
from ...swaps.attention.interface import UnknownMask

INTERFACE = "kernelgraft"
_HOME = "transformers.masking_utils"
CUSTOM = "its attention mask is not causal by document, with or without a window"


def check_is_stock(implementation: str, reader: Reader) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    registered: Any = reader.result(functools.partial(ALL_MASK_ATTENTION_FUNCTIONS.get, implementation))
    if not is_stock(registered, _HOME) or registered.__name__ != f"{implementation}_mask":
        raise quiet(Code.MASK, "someone has replaced the function that builds its attention mask")


def _conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the settings of each condition that a key must meet to be seen."""
    if not is_stock(function, _HOME):
        raise UnknownMask(CUSTOM)
    name, settings = function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        for part in settings["mask_functions"]:
            yield from _conditions(part)
    elif name == "remap_positions_for_packed_sequence":
        # Inside a document, positions differ as indices do.
        yield from _conditions(settings["mask_function"])
    else:
        yield name, settings


def _window_of(function: Any, has_documents: bool) -> int | None:
    conditions = list(_conditions(function))
    needed = {"causal_mask_function", *["packed_sequence_mask_function"] * has_documents}
    if {name for name, _ in conditions} - {"sliding_window_overlay"} != needed:
        raise UnknownMask(CUSTOM)
    return min(
        (found["sliding_window"] for _, found in conditions if "sliding_window" in found), default=None
    )


class _Unbuilt(Tensor):
    """Takes a mask's place between the interface and the layers. Whoever computes with it is found out."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UnknownMask("its attention mask is changed after Transformers has built it")


class Masks:
    """The masks of one forward pass. With `builds`, they are also built, for a model's own attention."""

    def __init__(self, config: Any, padding: Tensor | None, has_documents: bool, builds: bool) -> None:
        from transformers import AttentionMaskInterface

        AttentionMaskInterface.register(INTERFACE, _interface)
        # In this dtype, Transformers hands it on unchanged.
        self.padding = None if padding is None else padding.bool()
        self.real_config, self.has_documents, self.builds = config, has_documents, builds
        self._windows: dict[int, tuple[Any, int | None]] = {}

    def config(self) -> Any:
        return Proxy(self.real_config, _attn_implementation=INTERFACE, kernelgraft_masks=self)

    def read(self, **request: Any) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        window = _window_of(request["mask_function"], self.has_documents)
        if request["attention_mask"] is not self.padding:
            raise UnknownMask("its attention mask is not built from the call's")
        if self.builds:
            build = ALL_MASK_ATTENTION_FUNCTIONS[getattr(self.real_config, "_attn_implementation")]  # noqa: B009
            mask = build(**request | {"config": self.real_config})
        else:
            mask = torch.empty(0).as_subclass(_Unbuilt)
        self._windows[id(mask)] = mask, window
        return mask

    def was_read(self, mask: Any) -> bool:
        return id(mask) in self._windows

    def window_of(self, mask: Any) -> int | None:
        return self._windows[id(mask)][1]

    def check(self, arguments: Any, needs_one: bool) -> None:
        """Raise if a layer's arguments hold a mask that was not read, or none where it `needs_one`."""
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        others = [x for x in tensors if not self.was_read(x)]
        if any(x.ndim == 4 for x in others) or (needs_one and len(others) == len(tensors)):
            raise UnknownMask("its attention mask is not built by Transformers' own functions")


def _interface(*, config: Any, **request: Any) -> Any:
    return config.kernelgraft_masks.read(**request)
