"""The swap for RoPE. Upstream's attention keeps running, and only its helpers are rebound."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import forward_parameters, upstream_class
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.rebind import helper_of, helpers_in, rebind
from ...graft.swap import Forward, KernelSwap, Part, Recognition, Swap
from ..children import SHARDING, interception, linear_children
from .rope_convention import KERNEL, NOTHING_ROTATED, Convention, RopeHelper

# One that rotates several axes calls the plain helper for each.
_HELPER = re.compile(r"apply_(?!multidim)\w*(rotary|rope)\w*")


def rope_helpers(forward: Forward) -> list[str]:
    """The names under which `forward` calls a RoPE. Its config may choose between two."""
    found = helpers_in(forward, _HELPER.fullmatch)
    return sorted(name for name, helper in found.items() if callable(helper))


@dataclass(frozen=True)
class RopeSwap(KernelSwap):
    switch = "rope"
    kernel = KERNEL

    conventions: tuple[tuple[str, Convention], ...] = ()

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        forward = upstream_class(module).forward
        names = rope_helpers(forward) or ["apply_rotary_pos_emb"]
        yield type(self)(tuple((name, RopeHelper(helper_of(forward, name)).convention()) for name in names))

    def rebound(self, forward: Forward) -> Forward:
        ours = {
            name: RopeHelper(helper_of(forward, name)).replacement(convention)
            for name, convention in self.conventions
        }
        return rebind(forward, ours)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """Raise if the layer has no RoPE. `variants` has compared the helpers already."""
        settings = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
        if settings.get("partial_rotary_factor") == 0 or self._never_rotates(module, upstream):
            raise quiet(Code.MODULE, NOTHING_ROTATED)

    def _never_rotates(self, attention: nn.Module, upstream: Forward) -> bool:
        """Whether the forward skips its helpers, as in a NoPE layer. It runs on `meta` tensors, if it can."""
        if "position_embeddings" not in forward_parameters(attention):
            return False
        small = probe_copy(
            attention, children={name: nn.Identity() for name, _ in attention.named_children()}
        )
        layers: dict[str, Any] = {
            name: functools.partial(_shape_only, outputs)
            for name, outputs in linear_children(attention).items()
        }
        stopping = rebind(upstream, {name: _stop for name, _ in self.conventions})
        x = torch.empty(1, 4, WIDTH, device="meta")
        try:
            stopping(Proxy(small, **layers), x, position_embeddings=(x, x), attention_mask=None)
        except Exception:
            # It has reached a helper, or needs more than shapes. Either way, the swap does no harm.
            return False
        return True


def _without_gradients(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class IndexerRopeSwap(RopeSwap):
    """For an indexer that pools its tables together with its keys, so that they seem to need a gradient.

    It returns only indices, so it runs without gradients, unless a hook may want them.
    """

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        yield from super().variants(module)
        yield from RopeSwap().variants(module)

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        hooked = any(interception(child, found.reader, SHARDING) for child in [*module.modules()][1:])
        return None if hooked else _without_gradients

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        children: dict[str, nn.Module] = {name: nn.Identity() for name, _ in module.named_children()}
        children |= {name: small_linear(WIDTH, outputs) for name, outputs in linear_children(module).items()}
        tables, counts = (noise(1, 8, 2), noise(1, 8, 2)), torch.arange(9)[None]
        picked = upstream(probe_copy(module, children=children), noise(1, 8, WIDTH), tables, counts)
        if picked.requires_grad:
            raise Unsupported(Code.FORMULA, "its output has a gradient")


def _stop(*args: Any, **kwargs: Any) -> None:
    raise InterruptedError


def _shape_only(outputs: int, x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))
