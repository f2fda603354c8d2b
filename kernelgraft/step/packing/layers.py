"""Give each layer its arguments for a packed batch."""

import threading
from typing import Any

import torch
from torch import Tensor

from ...graft.swap import Forward
from ...kernels.runtime.torch_private import tree_map_only
from ...swaps.packed_batch import BATCH, CannotPack, PackedBatch
from .masks import Masks
from .survey import Attention
from .unpad import Packing

# They describe the padded batch.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", BATCH)
_BY_TOKEN = ("input_ids", "position_embeddings", "position_ids")


class _Running(threading.local):
    batch: PackedBatch | None = None


# For `verify`, which gives a packed batch the routing of the padded one.
running = _Running()


def _raise(reason: str) -> None:
    raise CannotPack(reason)


class PackedPass:
    """One forward pass. `given` is what the decoder's forward gets."""

    def __init__(self, packing: Packing, config: Any, given: dict[str, Any]) -> None:
        self.packing, self.begun = packing, False
        pads = not packing.packs or any(layer.attention is Attention.PADDED for layer in packing.layers)
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        mask = None if given.get("attention_mask") is None else given["attention_mask"].to(inputs.device)  # type: ignore[union-attr]
        # A pass that only watches can go on with any mask.
        refuse = _raise if packing.packs else packing.refuse
        self.masks = Masks(config, mask, packing.tokens.has_documents, pads, refuse)
        self.given = given if mask is None else given | {"attention_mask": self.masks.padding}
        # By the identity of a padded tensor, which is held so that no other takes it.
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}

    def _pack_once(self, batch: PackedBatch, x: Tensor) -> Tensor:
        if id(x) not in self._packed:
            # M-RoPE's positions have their axes first.
            has_axes = x.ndim == 3 and not x.is_floating_point() and not x.is_complex()
            self._packed[id(x)] = x, torch.stack(list(map(batch.pack, x))) if has_axes else batch.pack(x)
        return self._packed[id(x)][1]

    def _for_mask(self, batch: PackedBatch, mask: Any) -> PackedBatch | None:
        """A recurrence's own mask says only where the padding was."""
        return batch.for_attention(self.masks.window_of(mask)) if self.masks.was_read(mask) else None

    def _for_positional(self, batch: PackedBatch, x: Any) -> Any:
        """Zamba2's layers get their mask and the embeddings by position."""
        if not isinstance(x, Tensor):
            return x
        is_mask = self.masks.was_read(x) or not x.is_floating_point()
        return self._for_mask(batch, x) if is_mask else self._pack_once(batch, x)

    def call_layer(self, layer: Forward, index: int, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        batch, needs = self.packing.batch, self.packing.layers[index]
        masks = [name for name in kwargs if name.endswith("mask")]
        is_ours = batch is not None and needs.attention is Attention.PACKED
        self.masks.check((args, [kwargs[name] for name in masks]), needs_one=is_ours)
        if batch is None:
            return layer(hidden, *args, **kwargs)
        if not self.begun:
            self.begun, hidden = True, batch.pack(hidden)
        if self.masks.builds:
            # The model's own attention keeps its mask and positions.
            by_token: tuple[str, ...] = _BY_TOKEN[:1]
            kwargs[BATCH] = batch
        else:
            by_token = _BY_TOKEN
            kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDARIES}
            kwargs |= {name: self._for_mask(batch, kwargs[name]) for name in masks}
            args = tuple(self._for_positional(batch, x) for x in args)
            if needs.has_recurrence:
                kwargs[BATCH] = PackedBatch(starts=batch.starts)
        for name in by_token:
            if kwargs.get(name) is not None:
                kwargs[name] = tree_map_only(Tensor, lambda x: self._pack_once(batch, x), kwargs[name])
        before, running.batch = running.batch, batch
        try:
            return layer(hidden, *args, **kwargs)
        finally:
            running.batch = before
