"""Attention's forward and backward passes: the loop over chunks, and the launches in it."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.dot import DEPTH_OF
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


class _Chunk:
    """Launches kernels on a run of token tiles."""

    def __init__(self, layout: Layout, run: range, mask: Tensor, dtype: torch.dtype) -> None:
        self.layout, self.run, self.depth = layout, run, DEPTH_OF[dtype]
        self.n_tiles = len(run) * layout.head_tiles
        self.place = (
            run.start * layout.head_tiles,
            self.n_tiles,
            layout.n_tokens,
            layout.n_keys,
            int(len(mask) > 1),
        )

    def _launch(self, kernel: Any, items: int, warps: int, lists: Tensor, *more: Any, **named: int) -> None:
        layout, device = self.layout, self.layout.device
        launch(
            kernel, min(items, device.max_dot_programs), min(warps, device.max_threads // device.warp_size),
            lists, *self.place, *more,
            HEADS=layout.heads, ROWS=layout.rows, TOKENS=layout.tokens, KEYS=layout.keys, **named,
        )  # fmt: skip

    def scores(self, lists: Tensor, q: Tensor, dout: Tensor | None, *more: Any) -> None:
        layout = self.layout
        shares = min(
            ceil_div(layout.device.cores * SCORES.programs_per_core, self.n_tiles), layout.key_blocks
        )
        warps = min(SCORES.warps, max(layout.rows // 16, 4))
        columns = layout.columns(SCORES, layout.keys + layout.rows * (1 if dout is None else 2))
        self._launch(
            kernels.attention_scores_kernel, self.n_tiles * shares, warps,
            lists, q, dout, *more, shares, DEPTH=self.depth, **columns,
        )  # fmt: skip

    def softmax(self, lists: Tensor, *more: Tensor | None) -> None:
        plan = plan_tiles(self.layout.device, SOFTMAX, self.layout.keys, max_rows=self.layout.rows)
        items = self.n_tiles * (self.layout.rows // plan.rows)
        self._launch(kernels.attention_softmax_kernel, items, plan.warps, lists, *more, SLICE_ROWS=plan.rows)

    def over_keys(self, lists: Tensor, *more: Any) -> None:
        columns = self.layout.columns(OVER_KEYS, self.layout.keys, self.layout.rows * self.layout.keys)
        items = self.n_tiles * ceil_div(self.layout.size, columns["BLOCK"])
        self._launch(
            kernels.attention_over_keys_kernel,
            items,
            OVER_KEYS.warps,
            lists,
            *more,
            DEPTH=self.depth,
            **columns,
        )

    def over_queries(self, lists: Tensor, shares: int, *more: Any) -> None:
        layout = self.layout
        columns = layout.columns(OVER_QUERIES, layout.rows, layout.rows * layout.keys)
        batches = self.run[-1] // layout.token_tiles - self.run[0] // layout.token_tiles + 1
        items = layout.key_blocks * batches * shares * ceil_div(layout.size, columns["BLOCK"])
        self._launch(
            kernels.attention_over_queries_kernel, items, OVER_QUERIES.warps, lists, *more, shares, batches,
            DEPTH=self.depth, **columns,
        )  # fmt: skip


def _scratch(layout: Layout, run: range, like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(
        (len(run) * layout.head_tiles, layout.key_blocks, layout.rows, layout.keys), dtype=dtype
    )


@opaque("out")
def attention_forward(q: Tensor, kv: Tensor, mask: Tensor, sinks: Tensor, out: Tensor, scale: float) -> None:
    if q.numel() == 0:
        return
    q, kv, mask, sinks = (x.contiguous() for x in (q, kv, mask, sinks))
    layout = layout_of(q, kv)
    lists, runs = open_blocks(layout, mask, by_key=False), layout.chunks(4 + q.element_size())
    scores, p = (_scratch(layout, runs[0], q, dtype) for dtype in (torch.float32, q.dtype))
    for run in runs:
        chunk = _Chunk(layout, run, mask, q.dtype)
        chunk.scores(lists, q, None, kv, mask, scores, None, scale)
        chunk.softmax(lists, scores, None, sinks, p, None, None)
        chunk.over_keys(lists, p, kv, out, 1.0)


@opaque("dq", "dkv", "dsinks")
def attention_backward(
    q: Tensor, kv: Tensor, mask: Tensor, sinks: Tensor, dout: Tensor,
    dq: Tensor | None, dkv: Tensor | None, dsinks: Tensor | None, scale: float,
) -> None:  # fmt: skip
    """`dsinks` is float32, with a value for each query."""
    if q.numel() == 0:
        if dkv is not None:
            dkv.zero_()
        return
    q, kv, mask, sinks, dout = (x.contiguous() for x in (q, kv, mask, sinks, dout))
    layout = layout_of(q, kv)
    lists, runs = open_blocks(layout, mask, by_key=False), layout.chunks(8 + 2 * q.element_size())
    scores, dp, p, ds = (
        _scratch(layout, runs[0], q, t) for t in (torch.float32, torch.float32, q.dtype, q.dtype)
    )
    if dkv is not None:
        lists_by_key = open_blocks(layout, mask, by_key=True)
        blocks = max(layout.key_blocks * ceil_div(len(runs[0]), layout.token_tiles), 1)
        shares = layout.device.cores * OVER_QUERIES.programs_per_core // (2 * blocks)
        shares = min(max(shares, MIN_SHARES), MAX_SHARES, layout.token_tiles * layout.head_tiles)
        partials = kv.new_zeros((layout.batch, shares, *kv.shape[1:]), dtype=torch.float32)
    for run in runs:
        chunk = _Chunk(layout, run, mask, q.dtype)
        chunk.scores(lists, q, dout, kv, mask, scores, dp, scale)
        chunk.softmax(lists, scores, dp, sinks, p, ds, dsinks)
        if dq is not None:
            chunk.over_keys(lists, ds, kv, dq, scale)
        if dkv is not None:
            chunk.over_queries(lists_by_key, shares, ds, q, p, dout, partials, scale)
    if dkv is not None:
        dkv.copy_(partials.sum(1))
