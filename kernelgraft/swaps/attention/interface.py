"""Our own copy of the table in which an attention's forward looks up its implementation."""

import copy
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.libraries import transformers
from ...graft.proxy import real_module
from ...graft.rebind import helpers_in, rebind
from ...graft.swap import Forward
from ...kernels.runtime.device import FLASH_DTYPES, autocast_dtype
from ...kernels.runtime.torch_private import flash_attention
from ..packed_batch import CannotPack, PackedBatch

INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
    length = q.shape[2]
    if window is None or length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    band = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    return F.scaled_dot_product_attention(q, k, v, band, **options)


def _attend_by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: PackedBatch,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attention within each document, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    options = {"dropout_p": dropout, "scale": scaling}
    cu_seqlens, lengths, window = attention_mask.cu_seqlens, attention_mask.lengths, attention_mask.window
    for name, value in others.items():
        if value is not None and value is not (name == "is_causal") and name in transformers.read_by_sdpa():
            raise CannotPack(f"its attention function is given {name}")
    if cu_seqlens is not None:
        dtype, size, value_size = autocast_dtype(q) or q.dtype, q.shape[3], v.shape[3]
        if dtype in FLASH_DTYPES and value_size <= size:
            q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (q, k, v))
            # Latent attention has narrower values, and the kernel takes one size.
            v = v if value_size == size else F.pad(v, (0, size - value_size))
            y = flash_attention(q, k, v, cu_seqlens, attention_mask.max_seqlen, window, **options)[None]
            return y if value_size == size else y[..., :value_size].contiguous(), None
        # This layer's dtype or values are wider than those by which the kernel was chosen.
        lengths = tuple(filter(None, cu_seqlens.diff().tolist()))
    # With grouped heads, PyTorch would fall to its slowest kernel.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    pieces = zip(*(x.split(list(lengths), 2) for x in (q, k, v)), strict=True)
    outputs = [_attend_plainly(q, k, v, window, **options).transpose(1, 2) for q, k, v in pieces]
    return torch.cat(outputs, 1), None


def interface_in(forward: Forward) -> Any:
    return helpers_in(forward, INTERFACE.__eq__).get(INTERFACE)


def with_own_interface(forward: Forward) -> Forward:
    """A clone that takes a `PackedBatch` for a mask. Anyone's implementation gets the module, not a proxy."""
    shared = interface_in(forward)
    if not hasattr(shared, "get_interface") or isinstance(vars(shared).get("get_interface"), FunctionType):
        return forward

    def get_interface(*args: Any, **kwargs: Any) -> Forward:
        theirs = shared.get_interface(*args, **kwargs)

        def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
            if type(args[3] if len(args) > 3 else kwargs.get("attention_mask")) is PackedBatch:
                return _attend_by_document(*args, **kwargs)
            return theirs(real_module(module), *args, **kwargs)

        return attend

    own = copy.copy(shared)
    own.get_interface = get_interface
    return rebind(forward, {INTERFACE: own})
