"""Run the prompts of a generation: each distinct one once, and without their padding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.fallbacks import Unsupported, quiet
from ...graft.libraries import generation
from ...graft.swap import Forward
from ...kernels.runtime.torch_private import tree_map_only
from ...swaps.packed_batch import CannotPack
from ..call import IMAGE_FEATURES, IMAGE_POSITIONS, Call
from ..packing import prefixes
from ..packing.survey import Attention
from ..packing.tokens import Tokens, given_masks
from ..packing.unpad import Packing, Unpad
from ..run import run_pass
from ..state import UNPAD, History

# The attribute of a cache by which the decoder finds the prefill that fills it.
PREFILL = "_kernelgraft_prefill"


class _Prompts(Call):
    @property
    def history(self) -> History:
        """Nobody but the loop gets its outputs, and that reads the last column."""
        return History(ignored_padding=True)


def _by_row(call: Call, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The call's arguments, with `change` applied to each tensor that has rows. It gets those first."""
    given, rows = dict(call.given), call.shape[0]

    def changed(x: Tensor, dim: int = 0) -> Tensor:
        return change(x.movedim(dim, 0)).movedim(0, dim) if x.ndim > 1 and x.shape[dim] == rows else x

    features, positions = given.pop(IMAGE_FEATURES, None), given.pop("position_ids", None)
    given = tree_map_only(Tensor, changed, given)
    if positions is not None:
        given["position_ids"] = changed(positions, -2)
    if features is not None:
        flags = call.given[IMAGE_POSITIONS]
        spread = (x.new_zeros((*flags.shape, x.shape[1])).index_put_((flags,), x) for x in features)
        given[IMAGE_FEATURES] = [changed(x)[given[IMAGE_POSITIONS]] for x in spread]
    return given


def _distinct(call: Call, tokens: Tokens, fewest: int) -> tuple[Call, numpy.ndarray] | None:
    """The call of the distinct rows alone, and which of them each row is. None if all differ."""
    if tokens.ids is None or not all(isinstance(mask, Tensor) for mask in given_masks(call)):
        return None
    keys = numpy.where(tokens.real, tokens.ids, -(2**40))
    _, chosen, order = numpy.unique(keys, axis=0, return_index=True, return_inverse=True)
    if max(len(chosen), fewest) >= len(keys):
        return None
    order, agree = order.ravel(), []
    originals = torch.from_numpy(chosen[order]).to(call.inputs.device)
    kept = torch.from_numpy(numpy.resize(chosen, max(len(chosen), fewest))).to(call.inputs.device)

    def select(x: Tensor) -> Tensor:
        agree.append(torch.equal(x, x[originals.to(x.device)]))
        return x[kept.to(x.device)]

    given = _by_row(call, select)
    return (dataclasses.replace(call, given=given, inputs=call.inputs[kept]), order) if all(agree) else None


class Prefill:
    """It fills a cache of its own, like the empty `cache`, which keeps every token that the layers get."""

    def __init__(self, cache: Any, shares: bool) -> None:
        self.empty, self.shares, self.cache = cache, shares, generation.keeping_all(cache)
        setattr(self.cache, PREFILL, self)
        # For each row and column, the token in that cache, or −1; and for each row, that of its states.
        self.sources: numpy.ndarray | None = None
        self.order: numpy.ndarray | None = None
        self.tokens = 0
        # Why the prompts kept their padding.
        self.fallback: Unsupported | None = None

    def _plan(self, call: Call, unpad: Unpad | None, shares: bool) -> Packing | None:
        if unpad is None:
            return None
        call.state.check_enabled(UNPAD)
        packing = unpad.plan(call, Tokens.of(call, shares), 0, None)
        if packing is None or not packing.packs:
            return None
        packing.fills_cache = True
        is_hybrid = any(
            layer.has_recurrence and layer.attention is not Attention.NONE for layer in packing.layers
        )
        return None if is_hybrid else packing

    def __call__(self, whole: Call, unpad: Unpad | None, drops_out: bool, inner: Forward, module: Any) -> Any:
        """The decoder's output for the last column."""
        delattr(self.cache, PREFILL)
        cached = {name: x for name, x in whole.given.items() if x is self.cache} | {"use_cache": True}
        given = {name: x for name, x in whole.given.items() if name not in (*cached, "logits_to_keep")}
        call: Call = _Prompts(whole.decoder, given | {"use_cache": False}, whole.inputs, whole.cache_name)
        self.order, packing, output = numpy.arange(call.shape[0]), None, None
        try:
            call.check_is_ordinary()
            tokens = Tokens.of(call, not drops_out)
            # Some releases' recurrences do not mask the padding of a lone row.
            fewest = 1 + any(map(generation.has_states, self.cache.layers))
            if tokens is not None and (found := _distinct(call, tokens, fewest)):
                call, self.order = found
            for shares in (True, False)[not self.shares :]:
                packing = self._plan(call, unpad, shares)
                try:
                    output = (
                        None if packing is None else run_pass(inner, module, call.given | cached, packing)
                    )
                    break
                except CannotPack as cause:
                    self.cache.layers, packing = generation.keeping_all(self.empty).layers, None
                    if not isinstance(cause, prefixes.CannotShare):
                        raise quiet(cause.code, cause.reason) from None
        except Unsupported as fallback:
            self.fallback = quiet(fallback.code, f"its prompts kept their padding, since {fallback.reason}")
        if packing is None or output is None:
            output = inner(module, **whole.given | call.given | cached | {"return_dict": True})
            hidden, sources = output.last_hidden_state[:, -1], numpy.arange(call.shape[0] * call.shape[1])
        else:
            kept = packing.tokens.kept.ravel()
            sources = numpy.where(
                kept, kept.cumsum() - 1 if packing.tree is None else packing.tree.sources, -1
            )
            hidden = output.last_hidden_state[
                0, torch.from_numpy(sources[call.shape[1] - 1 :: call.shape[1]].copy())
            ]
        self.sources, self.tokens = sources.reshape(call.shape)[self.order], sources.max() + 1
        output["last_hidden_state"] = hidden[torch.from_numpy(self.order)][:, None]
        return output
