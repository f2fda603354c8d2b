"""Find out which keys each query sees, from the mask that Transformers gives a layer.

The decoder's forward gets a config that names our mask interface. Transformers hands that interface the mask
as a function, which can mostly be read without building the mask. One that is built elsewhere, as by a
multimodal model around the decoder, is read as it is.
"""

import functools
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.code import homes_of, is_stock
from ...graft.fallbacks import Code, quiet
from ...graft.guard import Reader
from ...graft.libraries import transformers
from ...graft.libraries.transformers import Implementation
from ...graft.proxy import Proxy
from ...swaps.packed_batch import CannotPack
from . import intervals
from .tokens import Tokens, as_tensor

INTERFACE = "kernelgraft"


def check_is_stock(config: Any, reader: Reader) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name, kind = transformers.attention_of(config), transformers.implementation_of(config)
    registered: Any = reader.result(functools.partial(ALL_MASK_ATTENTION_FUNCTIONS.get, name))
    # Some releases wrap it to deprecate an argument.
    is_upstream = all(home.startswith("transformers.") for home in homes_of(registered))
    if not is_upstream or kind is None or registered.__name__ != f"{kind.value}_mask":
        raise quiet(Code.MASK, "someone has replaced the function that builds its attention mask")


class _Unbuilt(Tensor):
    """Takes a mask's place between the interface and the layers. Whoever computes with it is found out."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wholly = slice(None), slice(0, None)
        if func is Tensor.__getitem__ and type(args[1]) is tuple and all(x in wholly for x in args[1]):
            return args[0]
        raise CannotPack(Code.MASK, "its attention mask is changed after Transformers has built it")


def read_built(mask: Any, tokens: Tokens, kind: Implementation | None) -> numpy.ndarray:
    """The intervals of a mask for all queries and keys, as that implementation takes it."""
    is_additive = isinstance(mask, Tensor) and mask.is_floating_point()
    if isinstance(mask, Tensor):
        is_known = is_additive or (kind is Implementation.SDPA and mask.dtype == torch.bool)
    else:
        is_known = kind is Implementation.FLEX and is_stock(
            getattr(mask, "mask_mod", None), intervals.MASKING
        )
    if not is_known or kind is Implementation.FLASH:
        raise CannotPack(Code.MASK, "its attention mask is of another type than Transformers would build")
    return intervals.of_dense(as_tensor(mask), tokens)


class Masks:
    """The masks of one forward pass. With `builds`, they are also built, for a model's own attention.

    `known` has the intervals of the call's own masks, by their identity.
    """

    def __init__(self, config: Any, tokens: Tokens, builds: bool, known: dict[int, numpy.ndarray]) -> None:
        _register()
        self.real_config, self.tokens, self.builds = config, tokens, builds
        self.kind, self._known = transformers.implementation_of(config), dict(known)
        # The call's mask, in the dtype in which Transformers hands it on unchanged.
        self.padding: Tensor | None = None
        # Each holds its mask too, so that no other takes its identity.
        self._requests: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._held: list[Any] = []

    def config(self) -> Any:
        """The flash attentions' mask only says where the padding is."""
        if self.kind is Implementation.FLASH:
            return self.real_config
        return Proxy(self.real_config, _attn_implementation=INTERFACE, kernelgraft_masks=self)

    def request(self, **request: Any) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        request["config"] = self.real_config
        may_skip = request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip")
        is_whole = request["kv_length"] < (request.get("local_size") or numpy.inf)
        if self.builds:
            mask = ALL_MASK_ATTENTION_FUNCTIONS[transformers.attention_of(self.real_config)](**request)
        elif self.kind is Implementation.SDPA and may_skip and is_whole and self.tokens.real.all():
            mask = None if self._is_padding(request["attention_mask"]) else _unbuilt()
        else:
            mask = _unbuilt()
        if mask is not None:
            self._requests[id(mask)] = mask, request
        return mask

    def _is_padding(self, mask: Tensor | None) -> bool:
        if mask is None:
            return bool(self.tokens.real.all())
        return mask is self.padding or numpy.array_equal(mask.bool().cpu().numpy(), self.tokens.real)

    def _of_request(self, request: dict[str, Any]) -> numpy.ndarray:
        from transformers.masking_utils import sdpa_mask

        if not self._is_padding(request["attention_mask"]):
            raise CannotPack(Code.MASK, "its attention mask is not built from the call's")
        found = intervals.of_function(request["mask_function"], self.tokens)
        if found is not None:
            return found
        request = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return intervals.of_dense(as_tensor(sdpa_mask(**request)), self.tokens)

    def _without_mask(self, padding: Tensor | None, is_causal: bool) -> numpy.ndarray:
        """SDPA and the flash attentions then go by the module's `is_causal`."""
        tokens = self.tokens
        if not self._is_padding(padding):
            raise CannotPack(Code.MASK, "its attention mask does not hide the padding")
        conditions: list[Any] = []
        if is_causal and self.kind in (Implementation.SDPA, Implementation.FLASH):
            conditions.append((numpy.arange(tokens.real.shape[1]), tokens.real.shape[1]))
        if self.kind is Implementation.FLASH:
            # A padded query gets zeros.
            conditions.append((tokens.real.argmax(1)[:, None], tokens.real.shape[1]))
            if tokens.starts is not None:
                conditions.append(intervals.of_runs(tokens.starts.cumsum(1)))
        return intervals.common(tokens, *conditions)

    def is_for_attention(self, mask: Any) -> bool:
        """A recurrence's own mask says only where the padding was."""
        return id(mask) in self._requests or len(getattr(mask, "shape", ())) == 4

    def read(self, mask: Any, is_causal: bool) -> numpy.ndarray:
        """The intervals of a layer's mask. Raises `CannotPack` if it has none."""
        if not self.is_for_attention(mask):
            if mask is not None and self.kind is not Implementation.FLASH:
                raise CannotPack(Code.MASK, "its attention mask is not built by Transformers' own functions")
            found = self._without_mask(mask, is_causal)
        elif id(mask) in self._known:
            return self._known[id(mask)]
        else:
            self._held.append(mask)
            _, request = self._requests.get(id(mask), (None, None))
            found = read_built(mask, self.tokens, self.kind) if request is None else self._of_request(request)
            self._known[id(mask)] = found
        if self.tokens.has_documents:
            assert self.tokens.starts is not None
            if (found[1] > intervals.of_runs(self.tokens.starts.cumsum(1))[1]).any():
                raise CannotPack(Code.MASK, "its attention reads across documents")
        return found


def _unbuilt() -> Tensor:
    return torch.empty(0).as_subclass(_Unbuilt)


@functools.cache
def _register() -> None:
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(INTERFACE, _interface)


def _interface(*, config: Any, **request: Any) -> Any:
    return config.kernelgraft_masks.request(**request)
