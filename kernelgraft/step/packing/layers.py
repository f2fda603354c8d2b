"""Give a decoder's forward, and each of its layers, their arguments for a packed batch."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from ...graft.fallbacks import Code
from ...graft.libraries import transformers
from ...graft.swap import Forward
from ...kernels.runtime.torch_private import tree_leaves, tree_map_only
from ...swaps.packed_batch import BATCH, CannotPack, PackedBatch
from ..call import IMAGE_POSITIONS
from . import intervals, prefixes
from .masks import Masks
from .survey import Attention, Packable
from .tokens import FLASH_BOUNDARIES
from .unpad import WIDENED, Packing

# They describe the padded batch.
BOUNDARIES = (*FLASH_BOUNDARIES, "seq_idx", BATCH)
_BY_TOKEN = ("input_ids", "per_layer_input", "position_embeddings", "position_ids")


class _Running(threading.local):
    packing: Packing | None = None


# For `verify`, which gives a packed batch the routing of the padded one.
running = _Running()


def _widened(name: str, x: Tensor, width: int) -> Tensor:
    """With further padding, which repeats the last column."""
    dim = -1 if name == "position_ids" else 1
    last = x.narrow(dim, x.shape[dim] - 1, 1)
    last = torch.zeros_like(last) if name == "attention_mask" else last
    return torch.cat((x, last.repeat_interleave(width - x.shape[dim], dim)), dim)


class PackedPass:
    """One forward pass. `given` is what the decoder's forward gets."""

    def __init__(self, packing: Packing, config: Any, given: dict[str, Any]) -> None:
        self.packing, self.given, self.batch, self.first = packing, dict(given), packing.batch, None
        self.device = given["inputs_embeds" if given.get("input_ids") is None else "input_ids"].device
        self.is_causal, tokens = transformers.setting("is_causal", given, config), packing.tokens
        if packing.batch is not None and packing.is_bucket and packing.pads_attention:
            tokens = tokens.widened(packing.width)
            # Every token counts as real, and so those that fill the bucket need places of their own.
            places = numpy.argsort(~tokens.real, None, kind="stable")[: packing.batch.size]
            indices = self._on_device(places)
            self.batch = packing.batch._replace(indices=indices, real=len(places), width=packing.width)
            for name in WIDENED:
                if given.get(name) is not None:
                    self.given[name] = _widened(name, given[name], packing.width)
        self.masks = Masks(config, tokens, not packing.packs or packing.pads_attention, packing.masks)
        if getattr(given.get("attention_mask"), "ndim", 0) == 2:
            self.given["attention_mask"] = self.masks.padding = (
                self.given["attention_mask"].to(self.device).bool()
            )
        if self.batch is not None and given.get(IMAGE_POSITIONS) is not None:
            self.given[IMAGE_POSITIONS] = self._packed_flags(given[IMAGE_POSITIONS])
        # By the identity of a padded tensor, which is held so that no other takes it.
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}
        self._for_masks: dict[tuple[int, bool], tuple[Any, PackedBatch]] = {}

    def _on_device(self, values: numpy.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def _packed_flags(self, flags: Tensor) -> Tensor:
        assert self.batch is not None
        packed = self.batch.pack(flags)
        packed[:, self.batch.real :] = False
        if packed.sum() != flags.sum():
            raise CannotPack(Code.MASK, "its attention mask hides some of an image's tokens")
        return packed

    def pack(self, x: Tensor) -> Tensor:
        assert self.batch is not None
        if id(x) not in self._packed:
            # M-RoPE's positions have their axes first.
            has_axes = x.ndim == 3 and not x.is_floating_point() and not x.is_complex()
            packed = torch.stack(list(map(self.batch.pack, x))) if has_axes else self.batch.pack(x)
            self._packed[id(x)] = x, packed
        return self._packed[id(x)][1]

    def _for_tree(self, tree: prefixes.Tree, found: numpy.ndarray) -> PackedBatch:
        """All layers of a model with a window get one, so that their launch does not depend on the batch."""
        assert self.batch is not None and self.batch.indices is not None
        tokens, window = self.masks.tokens, prefixes.window_of(self.masks.real_config)
        has_window = prefixes.has_window(found, tokens, window)
        seen_by = self._on_device(
            prefixes.intervals_in(tree, tokens, window if has_window else None, self.batch.size)
        )
        columns = (self.batch.indices % self.batch.width).int()
        # A flash attention's window is among its own arguments.
        if self.masks.kind is transformers.Implementation.FLASH:
            return PackedBatch(seen_by=seen_by, positions=columns)
        return PackedBatch(seen_by=seen_by, window=window, positions=columns * has_window)

    def _for_mask(self, mask: Any, needs: Packable) -> PackedBatch:
        """What our attention gets in the mask's place."""
        assert self.batch is not None and self.batch.indices is not None
        is_causal = needs.is_causal if self.is_causal is None else bool(self.is_causal)
        if (id(mask), is_causal) not in self._for_masks:
            tokens, packing = self.masks.tokens, self.packing
            found = self.masks.read(mask, is_causal)
            if packing.tree is not None:
                batch = self._for_tree(packing.tree, found)
            else:
                seen_by = intervals.packed(found, tokens, self.batch.size)
                batch = PackedBatch(seen_by=self._on_device(seen_by))
                # Full causal rows are SDPA's, unless the launch must not depend on them.
                if packing.by_document or not (packing.is_bucket or tokens.padding or tokens.has_documents):
                    lengths, is_triangular = intervals.documents_in(seen_by)
                    batch = batch._replace(lengths=lengths, is_triangular=is_triangular)
            if any(layer.counts_positions for layer in packing.layers):
                batch = batch._replace(columns=self.batch.indices % self.batch.width)
            batch = batch._replace(is_causal=is_causal, documents_by=tokens.documents_by)
            self._for_masks[id(mask), is_causal] = mask, batch
        return self._for_masks[id(mask), is_causal][1]

    def _check_masks(self, named: Mapping[str, Any], needs: Packable) -> None:
        """For a layer that keeps its masks: no token may see the padding."""
        masks = [named[needs.mask]] if needs.attention is Attention.PACKED else []
        masks += filter(self.masks.is_for_attention, tree_leaves(named.get("attention_mask")))
        try:
            for mask in masks:
                self.masks.read(mask, needs.is_causal)
        except CannotPack as cause:
            if self.batch is not None:
                raise
            # A pass that only watches can go on with any mask.
            self.packing.refuse(cause)

    def _argument(self, needs: Packable, name: str, value: Any, is_positional: bool) -> Any:
        if name.endswith("mask"):
            return self._for_mask(value, needs) if name == needs.mask else None
        if name in _BY_TOKEN or (is_positional and isinstance(value, Tensor) and value.is_floating_point()):
            return tree_map_only(Tensor, self.pack, value)
        return value

    def call_layer(self, layer: Forward, index: int, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        batch, needs = self.batch, self.packing.layers[index]
        named = dict(zip(needs.parameters[1:], args, strict=False)) | kwargs
        if needs.attention is Attention.PACKED and needs.mask not in named:
            raise CannotPack(Code.MASK, "its layers are given no attention mask")
        if batch is None:
            self._check_masks(named, needs)
            return layer(hidden, *args, **kwargs)
        if self.first is None:
            self.first, hidden = hidden, self.pack(hidden)  # type: ignore[assignment]
        if self.packing.fills_cache and needs.has_recurrence:
            output = layer(batch.unpack(hidden), *args, **kwargs)
            return batch.pack(output) if isinstance(output, Tensor) else (batch.pack(output[0]), *output[1:])
        if self.packing.pads_attention and needs.attention is not Attention.PACKED:
            # The model's own attention keeps its mask and positions.
            self._check_masks(named, needs)
            kwargs[BATCH] = batch
            if kwargs.get("input_ids") is not None:
                kwargs["input_ids"] = self.pack(kwargs["input_ids"])
        else:
            argument = functools.partial(self._argument, needs)
            args = tuple(argument(*each, True) for each in zip(needs.parameters[1:], args, strict=False))
            kwargs = {name: argument(name, x, False) for name, x in kwargs.items() if name not in BOUNDARIES}
            if self.masks.tokens.documents_by in BOUNDARIES:
                # It shows whether the documents' boundaries would have reached the attention function.
                kwargs[self.masks.tokens.documents_by] = 0
            if needs.has_recurrence:
                kwargs[BATCH] = PackedBatch(starts=batch.starts, is_real=batch.is_real)
        before, running.packing = running.packing, self.packing
        try:
            return layer(hidden, *args, **kwargs)
        finally:
            running.packing = before
