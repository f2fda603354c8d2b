"""Which of a call's positions are real, and where its packed documents begin."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.libraries import transformers
from ...graft.libraries.transformers import Implementation
from ...kernels.runtime.device import Later, may_synchronize
from ..call import Cache, Call

FLASH_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def as_tensor(mask: Any) -> Tensor:
    """The mask, or the dense form of FlexAttention's."""
    if isinstance(mask, Tensor):
        return mask
    from torch.nn.attention.flex_attention import create_mask

    rows, heads, queries, keys = mask.shape
    return create_mask(mask.mask_mod, rows, heads, queries, keys, mask.kv_indices.device)


def given_masks(call: Call) -> list[Any]:
    """A multimodal model gives its decoder a mask for each type of layer."""
    given = call.given.get("attention_mask")
    return [mask for mask in (given.values() if isinstance(given, dict) else (given,)) if mask is not None]


def _real_in(mask: Any, shape: tuple[int, int]) -> numpy.ndarray | None:
    """In a mask for all queries and keys, a real token sees itself."""
    rows, width = shape
    if getattr(mask, "shape", None) in ((rows, 1, width, width), (1, 1, width, width)):
        mask = as_tensor(mask)[:, 0].diagonal(0, 1, 2).expand(shape)
        mask = mask == 0 if mask.is_floating_point() else mask
    return mask.bool().cpu().numpy() if isinstance(mask, Tensor) and mask.shape == shape else None


def _ids_of(inputs: Tensor) -> Tensor:
    """The tokens, or a checksum of each embedding."""
    if inputs.ndim == 2:
        return inputs
    weights = torch.arange(inputs.shape[2], device=inputs.device).sin()
    return (inputs * weights).sum(2).float().view(torch.int32)


def _text_positions(call: Call) -> Tensor | None:
    """Those from which upstream tells packed documents. M-RoPE has them as the first of four axes."""
    positions = call.given.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


@dataclass
class Tokens:
    """On the host, in the batch's shape."""

    real: numpy.ndarray
    # Those that the layers get: the real ones, and padding that a loss is likely to read.
    kept: numpy.ndarray
    # None for a batch whose rows are one document each.
    starts: numpy.ndarray | None = None
    # The keyword that must reach a flash attention for it to tell the documents.
    documents_by: str = ""
    # Where rows may share prefixes: equal for equal tokens, and hardly ever for others.
    ids: numpy.ndarray | None = None

    @classmethod
    def of(cls, call: Call, with_ids: bool = False) -> "Tokens | None":
        """This is the step's one host sync. None unless the mask and the positions have a value a token."""
        masks, positions = given_masks(call), call.given.get("position_ids")
        if (call.cache is Cache.WANTED and not call.trains) or not call.has_plain_input:
            return None
        if not may_synchronize(call.inputs) or (
            positions is not None and positions.shape[-1] != call.shape[1]
        ):
            return None
        ids = Later(_ids_of(call.inputs.detach())) if with_ids and call.shape[0] > 1 else None
        real = _real_in(masks[0], call.shape) if masks else numpy.ones(call.shape, bool)
        if real is None:
            return None
        tokens, positions = cls(real, real), _text_positions(call)
        tokens.ids = None if ids is None else ids.get().numpy().astype(numpy.int64)
        if call.implementation is Implementation.FLASH:
            return tokens._with_flash_documents(call, positions)
        if not masks and positions is not None:
            tokens.starts = F.pad(positions.diff() != 1, (1, 0), value=True).expand(call.shape).cpu().numpy()
        return tokens

    def _with_flash_documents(self, call: Call, positions: Tensor | None) -> "Tokens | None":
        """The flash attentions drop a mask that hides nothing, and then look for documents."""
        has_bounds = all(call.given.get(name) is not None for name in FLASH_BOUNDARIES)
        if not has_bounds and (positions is None or call.shape[0] > 1):
            return self
        self.documents_by = "max_length_q" if has_bounds else "position_ids"
        if self.padding:
            return self
        bounds = call.given["cu_seq_lens_q"] if has_bounds else transformers.flash_boundaries(positions)
        starts = numpy.isin(numpy.arange(self.real.size + 1), bounds.cpu().numpy())
        self.starts = starts[:-1].reshape(call.shape)
        return self if self.starts[:, 0].all() and starts[-1] else None

    @property
    def padding(self) -> int:
        return self.real.size - int(self.real.sum())

    @property
    def dropped(self) -> int:
        return self.kept.size - int(self.kept.sum())

    @property
    def has_documents(self) -> bool:
        return self.starts is not None and bool(self.starts[:, 1:].any())

    @property
    def has_left_padding(self) -> bool:
        return bool((self.real[:, 1:] & ~self.real[:, :-1]).any())

    @property
    def has_gaps(self) -> bool:
        """Whether a row has padding between its tokens."""
        return bool(((self.real[:, 1:] & ~self.real[:, :-1]).sum(1) + self.real[:, 0] > 1).any())

    def with_last_left_padding(self) -> "Tokens":
        """Keep the padded position before each row's first token, from which that token is predicted."""
        columns = numpy.arange(self.real.shape[1])
        return dataclasses.replace(self, kept=self.real | (columns == self.real.argmax(1)[:, None] - 1))

    def widened(self, width: int) -> "Tokens":
        real = numpy.pad(self.real, ((0, 0), (0, width - self.real.shape[1])))
        return Tokens(real, real)
