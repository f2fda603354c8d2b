"""A batch as one row of its real tokens: what the layers get, and how their outputs get their shape back."""

import threading
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.swap import Forward
from ...kernels.runtime.device import Later
from ...kernels.runtime.plan import power_of_two
from ...kernels.runtime.torch_private import after_backward_pass, tree_map_only
from ...swaps.attention.documents import LAYOUT, Layout
from ...swaps.attention.interface import Documents
from ...swaps.mixers.documents import STARTS
from .masks import Masks

# They describe the padded batch.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", STARTS)


class _Running(threading.local):
    layout: Layout | None = None


# For `verify`, which gives a flattened batch the routing of the padded one.
running = _Running()


def bucket(count: int, least_step: int = 64) -> int:
    """`count` rounded up to one of eight sizes in each doubling."""
    step = max(least_step, 1 << max(count.bit_length() - 4, 0))
    return -(-count // step) * step


def documents_for(
    lengths: list[int], size: int, device: torch.device, flash: bool, bucketed: bool
) -> Documents:
    """What is left of `size` is one more document."""
    if not flash:
        return Documents(None, 0, tuple(filter(None, (*lengths, size - sum(lengths)))))
    slots, longest = len(lengths), max(lengths)
    if bucketed:
        # Every batch of a bucket should launch alike. Programs beyond a document's end are cheap.
        slots = power_of_two(slots)
        longest = min(size, power_of_two(max(longest, 4 * size // slots, size - sum(lengths))))
    bounds = numpy.full(slots + 2, size, numpy.int32)
    bounds[: len(lengths) + 1] = numpy.cumsum([0, *lengths])
    return Documents(torch.from_numpy(bounds).to(device, non_blocking=True), longest)


def rearrange_outputs(
    output: Any, of_states: Callable[[Tensor], Tensor], of_logits: Callable[[Tensor], Tensor]
) -> None:
    """A decoder's hidden states are [batch, tokens, ...], and its routers' logits [batch · tokens, ...]."""
    last = output.last_hidden_state
    output.last_hidden_state = moved = of_states(last)
    if states := output.get("hidden_states"):
        output.hidden_states = tree_map_only(Tensor, lambda x: moved if x is last else of_states(x), states)
    if logits := output.get("router_logits"):
        output.router_logits = tree_map_only(Tensor, of_logits, logits)


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, on_stray: Callable[[], None]) -> Tensor:
        ctx.layout, ctx.on_stray = layout, on_stray
        # A view that a function returns may not be changed in place.
        return layout.pad(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        layout, on_stray = ctx.layout, ctx.on_stray
        if layout.real < layout.rows * layout.width:
            # A NaN from an overflow elsewhere compares as false.
            reached = torch.linalg.vector_norm(gradient.flatten(2), torch.inf, -1).flatten() > 0
            stray = Later(reached.index_fill_(0, layout.places.to(gradient.device), False).any())
            after_backward_pass(lambda: on_stray() if stray.get() else None)
        flat = layout.flatten(gradient)
        flat[:, layout.real :] = 0
        return flat, None, None


class FlatBatch:
    """Without `documents`, attention pads its rows again, and so keeps its mask and positions."""

    def __init__(
        self,
        layout: Layout,
        documents: Documents | None,
        starts: Tensor | None,
        on_stray: Callable[[], None],
        masks: Masks,
    ) -> None:
        self.layout, self.documents, self.starts, self.on_stray = layout, documents, starts, on_stray
        self.masks = masks
        self.begun = False
        # By the identity of a padded tensor, which is held so that no other takes it.
        self._flattened: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def size(self) -> int:
        return len(self.layout.places)

    def _flatten_once(self, x: Tensor) -> Tensor:
        if id(x) not in self._flattened:
            # M-RoPE's positions have their axes first.
            has_axes = x.ndim == 3 and not x.is_floating_point() and not x.is_complex()
            flat = torch.stack(list(map(self.layout.flatten, x))) if has_axes else self.layout.flatten(x)
            self._flattened[id(x)] = x, flat
        return self._flattened[id(x)][1]

    def _for_mask(self, mask: Any) -> Any:
        assert self.documents is not None
        if self.masks.was_read(mask):
            return self.documents._replace(window=self.masks.window_of(mask))
        # A recurrence's mask says only where the padding was.
        return None

    def _for_flat_layer(self, argument: Any) -> Any:
        """For what a layer gets by position, as Zamba2's get their mask and the embeddings."""
        if not isinstance(argument, Tensor):
            return argument
        is_mask = self.masks.was_read(argument) or not argument.is_floating_point()
        return self._for_mask(argument) if is_mask else self._flatten_once(argument)

    def call_layer(self, layer: Forward, attends: bool, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        names = [name for name in kwargs if name.endswith("mask")]
        self.masks.check((args, [kwargs[name] for name in names]), attends and self.documents is not None)
        if not self.begun:
            self.begun, hidden = True, self.layout.flatten(hidden)
        by_token = ["input_ids"]
        if self.documents is None:
            kwargs[LAYOUT] = self.layout
        else:
            by_token += ["position_embeddings", "position_ids"]
            kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDARIES}
            kwargs |= {name: self._for_mask(kwargs[name]) for name in names}
            args = tuple(map(self._for_flat_layer, args))
        if self.starts is not None:
            kwargs[STARTS] = self.starts
        for name in by_token:
            if kwargs.get(name) is not None:
                kwargs[name] = tree_map_only(Tensor, self._flatten_once, kwargs[name])
        before, running.layout = running.layout, self.layout
        try:
            return layer(hidden, *args, **kwargs)
        finally:
            running.layout = before

    def _pad(self, x: Tensor) -> Tensor:
        return _Pad.apply(x, self.layout, self.on_stray)

    def pad_outputs(self, output: Any) -> None:
        rearrange_outputs(output, self._pad, lambda x: self._pad(x[None]).flatten(0, 1))
