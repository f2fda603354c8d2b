"""Attention with sinks in plain PyTorch."""

import torch
from torch import Tensor

from ...runtime.device import without_autocast
from ...runtime.function import REFERENCE_BLOCK, checkpointed
from ...runtime.rows import upcast


def reference(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    with without_autocast(q):
        scores = torch.einsum("bthd,bsd->bths", upcast(q), upcast(kv)) * scale + mask[:, :, None]
        logits = torch.cat((scores, sinks.to(scores.dtype).expand(q.shape[:3])[..., None]), -1)
        return torch.einsum("bths,bsd->bthd", logits.softmax(-1)[..., :-1], upcast(kv)).to(q.dtype)


def reference_in_blocks(q: Tensor, kv: Tensor, sinks: Tensor, mask: Tensor, scale: float) -> Tensor:
    blocks = zip(q.split(REFERENCE_BLOCK, 1), mask.split(REFERENCE_BLOCK, 1), strict=True)
    return torch.cat([checkpointed(reference, rows, kv, sinks, own, scale) for rows, own in blocks], 1)
