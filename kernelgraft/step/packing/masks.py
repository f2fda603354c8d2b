"""Read the attention masks that Transformers asks for, without building them.

The decoder's forward gets a config that names our mask interface. Transformers hands that interface the mask
as a function, and the function's parts say which keys each query sees.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...graft.code import homes_of, is_stock
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import transformers
from ...graft.proxy import Proxy
from ...kernels.runtime.torch_private import tree_leaves
from ...swaps.packed_batch import CannotPack

INTERFACE = "kernelgraft"
_HOME = "transformers.masking_utils"


def check_is_stock(implementation: str, reader: Reader) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    registered: Any = reader.result(functools.partial(ALL_MASK_ATTENTION_FUNCTIONS.get, implementation))
    # Some releases wrap it to deprecate an argument.
    is_upstream = all(home.startswith("transformers.") for home in homes_of(registered))
    if not is_upstream or registered.__name__ != f"{implementation}_mask":
        raise quiet(Code.MASK, "someone has replaced the function that builds its attention mask")


def _conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the settings of each condition that a key must meet to be seen."""
    if not is_stock(function, _HOME):
        yield "someone's own", {}
        return
    name = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    settings = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        for part in settings["mask_functions"]:
            yield from _conditions(part)
    elif name == "remap_positions_for_packed_sequence":
        # Inside a document, positions differ as indices do.
        yield from _conditions(settings["mask_function"])
    else:
        yield name, settings


class _Unbuilt(Tensor):
    """Takes a mask's place between the interface and the layers. Whoever computes with it is found out."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise CannotPack("its attention mask is changed after Transformers has built it")


class Masks:
    """The masks of one forward pass. With `builds`, they are also built, for a model's own attention.

    `refuse` gets the reason for each that a packed batch cannot hold.
    """

    def __init__(
        self,
        config: Any,
        padding: Tensor | None,
        has_documents: bool,
        builds: bool,
        refuse: Callable[[str], None],
    ) -> None:
        _register()
        # In this dtype, Transformers hands it on unchanged.
        self.padding = None if padding is None else padding.bool()
        self.real_config, self.has_documents, self.builds, self.refuse = config, has_documents, builds, refuse
        self._windows: dict[int, tuple[Any, int | None]] = {}

    def config(self) -> Any:
        return Proxy(self.real_config, _attn_implementation=INTERFACE, kernelgraft_masks=self)

    def read(self, **request: Any) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        conditions = list(_conditions(request["mask_function"]))
        needed = {"causal_mask_function", *["packed_sequence_mask_function"] * self.has_documents}
        if {name for name, _ in conditions} - {"sliding_window_overlay"} != needed:
            self.refuse("its attention mask is not causal by document, with or without a window")
        if request["attention_mask"] is not self.padding:
            self.refuse("its attention mask is not built from the call's")
        if self.builds:
            build = ALL_MASK_ATTENTION_FUNCTIONS[transformers.attention_of(self.real_config)]
            mask = build(**request | {"config": self.real_config})
        else:
            mask = torch.empty(0).as_subclass(_Unbuilt)
        windows = [settings["sliding_window"] for _, settings in conditions if "sliding_window" in settings]
        self._windows[id(mask)] = mask, min(windows, default=None)
        return mask

    def was_read(self, mask: Any) -> bool:
        return id(mask) in self._windows

    def window_of(self, mask: Any) -> int | None:
        return self._windows[id(mask)][1]

    def check(self, arguments: Any, needs_one: bool) -> None:
        """Refuse a layer's arguments if they hold a mask that was not read, or none where it `needs_one`."""
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        others = [x for x in tensors if not self.was_read(x)]
        if any(x.ndim == 4 for x in others) or (needs_one and len(others) == len(tensors)):
            self.refuse("its attention mask is not built by Transformers' own functions")


@functools.cache
def _register() -> None:
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(INTERFACE, _interface)


def _interface(*, config: Any, **request: Any) -> Any:
    return config.kernelgraft_masks.read(**request)
