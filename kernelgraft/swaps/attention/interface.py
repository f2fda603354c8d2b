"""Our own copy of the table in which an attention's forward looks up its implementation."""

import copy
import itertools
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graft.code import is_stock
from ...graft.fallbacks import Code
from ...graft.proxy import real_module
from ...graft.rebind import helpers_in, rebind
from ...graft.swap import Forward
from ...kernels.ops.attention.api import MAX_HEAD_SIZE, has_attention_kernel, packed_attention
from ...kernels.ops.attention.paged import paged_attention, widest_head
from ...kernels.runtime import device as hardware
from ...kernels.runtime.device import autocast_dtype
from ..decoding import DecodingStep, running
from ..packed_batch import CannotPack, PackedBatch
from .head_groups import by_groups, count_groups
from .implementations import options_of

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_SDPA_HOME = "transformers.integrations.sdpa_attention"
_OF_SDPA = {"dropout", "scale"}


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: Any = None) -> Tensor:
    """On [rows, tokens, heads, size]. Without a mask it is causal."""
    # Only SDPA's 16-bit kernels for tensor cores take grouped heads.
    if (
        mask is not None
        or q.element_size() > 2
        or hardware.lacks_fast_dots(q.device, q.dtype)
        or q.shape[3] > 256
    ):
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    options = {"is_causal": mask is None, "scale": scale, "enable_gqa": q.shape[2] != k.shape[2]}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, **options).transpose(1, 2)

    return by_groups(attend, count_groups(*k.shape[1:3]), *(x.transpose(1, 2) for x in (q, k, v)))


def _by_document(
    q: Tensor, k: Tensor, v: Tensor, seen_by: Tensor, batch: PackedBatch, **options: Any
) -> Tensor:
    """For a device on which the op has no fast kernels."""
    outputs = []
    for start, end in itertools.pairwise(itertools.accumulate(batch.lengths, initial=0)):
        own, intervals = slice(start, end), seen_by[:, start:end] - start
        if options.keys() - _OF_SDPA:
            outputs.append(packed_attention(q[own], k[own], v[own], intervals, **options))
        else:
            queries = torch.arange(end - start, device=q.device)[:, None]
            mask = None if batch.is_triangular else (intervals[0] <= queries) & (queries < intervals[1])
            outputs.append(_sdpa(q[None, own], k[None, own], v[None, own], mask, **options)[0])
    return torch.cat(outputs)


def _attend(
    theirs: Forward, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: PackedBatch, **given: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
    batch, dtype, size = attention_mask, autocast_dtype(q) or q.dtype, q.shape[3]
    assert batch.seen_by is not None
    if {(len(x), x.shape[2]) for x in (q, k, v)} != {(1, batch.seen_by.shape[1])}:
        raise CannotPack(Code.MODULE, "its attention has other queries or keys than one for each token")
    loops = batch.lengths and hardware.lacks_fast_dots(q.device, dtype)
    if size > MAX_HEAD_SIZE or (
        not loops and hardware.has_kernels(q.device) and not has_attention_kernel(q.device, dtype, size)
    ):
        raise CannotPack(Code.SIZE, "its attention's heads are too wide for the kernel on this device")
    options, seen_by = options_of(theirs, module, (q, k, v), batch, given), batch.seen_by.to(q.device)
    if batch.positions is not None and (window := options.get("window", batch.window)):
        options |= {"window": window, "positions": batch.positions.to(q.device)}
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (q, k, v))
    is_plain = batch.is_triangular and options.keys() <= _OF_SDPA
    if is_plain and len(set(batch.lengths)) == 1 and v.shape[2] == size:
        q, k, v = (x.unflatten(0, (len(batch.lengths), -1)) for x in (q, k, v))
        return _sdpa(q, k, v, None, **options).flatten(0, 1)[None].contiguous(), None
    outputs = [
        _by_document(q, k, part, seen_by, batch, **options)
        if loops
        else packed_attention(q, k, part, seen_by, **options)
        # Differential attention has wider values than keys.
        for part in (v.split(size, 2) if v.shape[2] > size else (v,))
    ]
    return (torch.cat(outputs, 2) if outputs[1:] else outputs[0])[None], None


def _attend_next(
    step: DecodingStep,
    theirs: Forward,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **given: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, 1, size] to [rows, 1, heads, size]."""
    pages = next((pages for keys, values, pages in step.updates if keys is k and values is v), None)
    if pages is None or attention_mask is not step.mask:
        raise CannotPack(Code.MODULE, "its attention is not given its mask and its cache's keys as they are")
    options = options_of(theirs, module, (q, k, v), PackedBatch(), given)
    options.pop("window", None)
    if options.pop("dropout"):
        raise CannotPack(Code.DROPOUT, "its attention has dropout")
    if max(q.shape[3], v.shape[3]) > widest_head(q.device):
        raise CannotPack(Code.SIZE, "its attention's heads are too wide for the kernel")
    pages.dtype = autocast_dtype(q) or q.dtype
    q, k, v = (x[:, :, 0].to(pages.dtype) for x in (q, k, v))
    return paged_attention(q, k, v, pages, step.cursor, **options)[:, None], None


def interface_in(forward: Forward) -> Any:
    return helpers_in(forward, INTERFACE.__eq__).get(INTERFACE)


def redirected(forward: Forward, attend: Forward) -> Forward:
    """A clone that calls `attend` with its attention function, the module, and that function's arguments."""
    shared = interface_in(forward)

    def get_interface(*args: Any, **kwargs: Any) -> Forward:
        theirs = shared.get_interface(*args, **kwargs)
        # Anyone's implementation gets the module, not a proxy.
        return lambda module, *args, **kwargs: attend(theirs, real_module(module), *args, **kwargs)

    own = copy.copy(shared)
    own.get_interface = get_interface
    return rebind(forward, {INTERFACE: own})


def _attend_if_packed(theirs: Forward, *args: Any, **kwargs: Any) -> Any:
    if (step := running.step) is not None:
        return _attend_next(step, theirs, *args, **kwargs)
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    if type(mask) is PackedBatch:
        return _attend(theirs, *args, **kwargs)
    count = count_groups(args[1].shape[2], args[2].shape[1]) if len(args) > 3 else 1
    # A mask or a bias may differ by head.
    if (
        count == 1
        or mask is not None
        or kwargs.get("position_bias") is not None
        or not is_stock(theirs, _SDPA_HOME)
    ):
        return theirs(*args, **kwargs)
    return by_groups(lambda *group: theirs(args[0], *group, *args[4:], **kwargs)[0], count, *args[1:4]), None


def with_own_interface(forward: Forward) -> Forward:
    """A clone that takes a `PackedBatch` for a mask, and reads a paged cache in a decoding step."""
    shared = interface_in(forward)
    if not hasattr(shared, "get_interface") or isinstance(vars(shared).get("get_interface"), FunctionType):
        return forward
    return redirected(forward, _attend_if_packed)
