"""Attention's forward and backward passes: the loop over chunks, and the launches in it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.dot import DEPTH_OF, depth_on
from ...runtime.launch import launch, opaque
from ...runtime.plan import DotTuning, Tuning, ceil_div, plan_tiles
from . import kernels
from .layout import Layout, layout_of, open_blocks

# `programs_per_core` is how finely the work is shared out.
SCORES = DotTuning(block=64, warps=8, stages=4, programs_per_core=4)
SOFTMAX = Tuning(tile_elements=1024, per_thread=8)
OVER_KEYS = DotTuning(block=128, warps=4, stages=3)
OVER_QUERIES = DotTuning(block=128, warps=4, stages=3, programs_per_core=4)
# A few keys have far more queries than the rest, so a key block is always shared. A share costs a copy of kv.
MIN_SHARES, MAX_SHARES = 2, 16


class _Inputs(NamedTuple):
    """All contiguous. Only the backward pass has `dout`."""

    q: Tensor
    kv: Tensor
    mask: Tensor
    sinks: Tensor
    scale: float
    dout: Tensor | None = None


class _Scratch(NamedTuple):
    """One chunk's blocks of scores and probabilities and, in the backward pass, of their gradients."""

    scores: Tensor
    p: Tensor
    dp: Tensor | None = None
    ds: Tensor | None = None


class _Chunk(NamedTuple):
    """A run of tiles, as every kernel takes it after its lists."""

    first: int
    n_tiles: int
    n_tokens: int
    n_keys: int
    mask_step: int


def _depth(operand: Tensor) -> int:
    return depth_on(operand.device, DEPTH_OF[operand.dtype])


def _chunks(layout: Layout, mask: Tensor, bytes_per_score: int) -> list[_Chunk]:
    """The first is the longest."""
    head_tiles, mask_step = layout.head_tiles, int(len(mask) > 1)
    return [
        _Chunk(run.start * head_tiles, len(run) * head_tiles, layout.n_tokens, layout.n_keys, mask_step)
        for run in layout.chunks(bytes_per_score)
    ]


def _blocks(layout: Layout, chunk: _Chunk, like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty((chunk.n_tiles, layout.key_blocks, layout.rows, layout.keys), dtype=dtype)


def _scores(layout: Layout, chunk: _Chunk, lists: Tensor, inputs: _Inputs, scratch: _Scratch) -> None:
    """Fill `scratch.scores`, and in the backward pass `scratch.dp`."""
    shares = min(ceil_div(layout.device.cores * SCORES.programs_per_core, chunk.n_tiles), layout.key_blocks)
    warps = min(SCORES.warps, max(layout.rows // 16, 4))
    columns = layout.columns(SCORES, layout.keys + layout.rows * (1 if inputs.dout is None else 2))
    launch(
        kernels.attention_scores_kernel, *layout.grid(chunk.n_tiles * shares, warps), lists, *chunk,
        inputs.q, inputs.dout, inputs.kv, inputs.mask, scratch.scores, scratch.dp, inputs.scale, shares,
        DEPTH=_depth(inputs.q), **layout.named(), **columns,
    )  # fmt: skip


def _softmax(
    layout: Layout, chunk: _Chunk, lists: Tensor, sinks: Tensor, scratch: _Scratch, dsinks: Tensor | None
) -> None:
    """Fill `scratch.p`, and in the backward pass `scratch.ds` and the chunk's part of `dsinks`."""
    plan = plan_tiles(layout.device, SOFTMAX, layout.keys, max_rows=layout.rows)
    slices = chunk.n_tiles * (layout.rows // plan.rows)
    launch(
        kernels.attention_softmax_kernel, *layout.grid(slices, plan.warps), lists, *chunk,
        scratch.scores, scratch.dp, sinks, scratch.p, scratch.ds, dsinks,
        SLICE_ROWS=plan.rows, **layout.named(),
    )  # fmt: skip


def _sum_over_keys(
    layout: Layout, chunk: _Chunk, lists: Tensor, weights: Tensor, kv: Tensor, *, out: Tensor, factor: float
) -> None:
    """The chunk's rows of `out` = `factor` · `weights` · `kv`."""
    columns = layout.columns(OVER_KEYS, layout.keys, layout.rows * layout.keys)
    items = chunk.n_tiles * ceil_div(layout.size, columns["BLOCK"])
    launch(
        kernels.attention_over_keys_kernel, *layout.grid(items, OVER_KEYS.warps), lists, *chunk,
        weights, kv, out, factor, DEPTH=_depth(kv), **layout.named(), **columns,
    )  # fmt: skip


def _dkv_partials(layout: Layout, chunk: _Chunk, kv: Tensor) -> Tensor:
    """Zeros of shape [batch, shares, keys, size], where a share is one program's part of the queries."""
    sequences = ceil_div(chunk.n_tiles // layout.head_tiles, layout.token_tiles)
    blocks = max(layout.key_blocks * sequences, 1)
    shares = layout.device.cores * OVER_QUERIES.programs_per_core // (2 * blocks)
    shares = min(max(shares, MIN_SHARES), MAX_SHARES, layout.token_tiles * layout.head_tiles)
    return kv.new_zeros((layout.batch, shares, *kv.shape[1:]), dtype=torch.float32)


def _sum_over_queries(
    layout: Layout, chunk: _Chunk, lists_by_key: Tensor, inputs: _Inputs, scratch: _Scratch, partials: Tensor
) -> None:
    """Add the chunk's part of dkv to `partials`."""
    columns = layout.columns(OVER_QUERIES, layout.rows, layout.rows * layout.keys)
    shares, per_sequence = partials.shape[1], layout.token_tiles * layout.head_tiles
    sequences = (chunk.first + chunk.n_tiles - 1) // per_sequence - chunk.first // per_sequence + 1
    items = layout.key_blocks * sequences * shares * ceil_div(layout.size, columns["BLOCK"])
    launch(
        kernels.attention_over_queries_kernel, *layout.grid(items, OVER_QUERIES.warps), lists_by_key, *chunk,
        scratch.ds, inputs.q, scratch.p, inputs.dout, partials, inputs.scale, shares, sequences,
        DEPTH=_depth(inputs.q), **layout.named(), **columns,
    )  # fmt: skip


@opaque("out")
def attention_forward(q: Tensor, kv: Tensor, mask: Tensor, sinks: Tensor, out: Tensor, scale: float) -> None:
    if q.numel() == 0:
        return
    inputs = _Inputs(q.contiguous(), kv.contiguous(), mask.contiguous(), sinks.contiguous(), scale)
    layout = layout_of(q, kv)
    lists = open_blocks(layout, inputs.mask, by_key=False)
    chunks = _chunks(layout, mask, bytes_per_score=4 + q.element_size())
    scores, p = (_blocks(layout, chunks[0], q, dtype) for dtype in (torch.float32, q.dtype))
    scratch = _Scratch(scores, p)
    for chunk in chunks:
        _scores(layout, chunk, lists, inputs, scratch)
        _softmax(layout, chunk, lists, inputs.sinks, scratch, dsinks=None)
        _sum_over_keys(layout, chunk, lists, p, inputs.kv, out=out, factor=1.0)


@opaque("dq", "dkv", "dsinks")
def attention_backward(
    q: Tensor,
    kv: Tensor,
    mask: Tensor,
    sinks: Tensor,
    dout: Tensor,
    dq: Tensor | None,
    dkv: Tensor | None,
    dsinks: Tensor | None,
    scale: float,
) -> None:
    """`dsinks` is float32, with a value for each query."""
    if q.numel() == 0:
        if dkv is not None:
            dkv.zero_()
        return
    inputs = _Inputs(
        q.contiguous(), kv.contiguous(), mask.contiguous(), sinks.contiguous(), scale, dout.contiguous()
    )
    layout = layout_of(q, kv)
    lists = open_blocks(layout, inputs.mask, by_key=False)
    chunks = _chunks(layout, mask, bytes_per_score=2 * (4 + q.element_size()))
    scores, p, dp, ds = (_blocks(layout, chunks[0], q, dtype) for dtype in (torch.float32, q.dtype) * 2)
    scratch = _Scratch(scores, p, dp, ds)
    if dkv is not None:
        lists_by_key = open_blocks(layout, inputs.mask, by_key=True)
        partials = _dkv_partials(layout, chunks[0], kv)
    for chunk in chunks:
        _scores(layout, chunk, lists, inputs, scratch)
        _softmax(layout, chunk, lists, inputs.sinks, scratch, dsinks)
        if dq is not None:
            _sum_over_keys(layout, chunk, lists, ds, inputs.kv, out=dq, factor=scale)
        if dkv is not None:
            _sum_over_queries(layout, chunk, lists_by_key, inputs, scratch, partials)
    if dkv is not None:
        dkv.copy_(partials.sum(1))
