"""Attention's forward and backward passes: the loop over chunks, and the launches in it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.dot import TERMS_OF, terms_on
from ...runtime.launch import launch, opaque
from ...runtime.plan import DotTuning, Tuning, ceil_div, plan_tiles
from ...runtime.rows import dense
from . import kernels
from .layout import AttentionLayout, open_blocks

# `programs_per_core` is how finely the work is shared out.
SCORES = DotTuning(block=64, warps=8, stages=4, programs_per_core=4)
SOFTMAX = Tuning(tile_elements=1024, per_thread=8)
OVER_KEYS = DotTuning(block=128, warps=4, stages=3)
OVER_QUERIES = DotTuning(block=128, warps=4, stages=3, programs_per_core=4)
# A few keys have far more queries than the rest, so a key block is always shared. A share costs a copy of kv.
MIN_SHARES, MAX_SHARES = 2, 16


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    sinks: Tensor
    mask: Tensor


class _Pass:
    """The stages of one pass, each of which takes a chunk of tiles. Only the backward pass has `dout`."""

    def __init__(self, inputs: Inputs, scale: float, dout: Tensor | None = None) -> None:
        self.q, self.kv, self.sinks, self.mask = (tensor.contiguous() for tensor in inputs)
        q, self.scale, self.dout = self.q, scale, dense(dout)
        self.layout = layout = AttentionLayout(q, self.kv)
        self.terms = terms_on(q.device, TERMS_OF[q.dtype])
        self.lists = open_blocks(layout, self.mask, by_key=False)
        self.chunks = layout.chunks(bytes_per_score=(4 + q.element_size()) * (1 if dout is None else 2))
        # The scratch buffers, for the first chunk, which is the longest.
        shape = len(self.chunks[0]), layout.key_blocks, layout.rows, layout.keys
        self.scores, self.p = q.new_empty(shape, dtype=torch.float32), q.new_empty(shape)
        self.dp, self.ds = (None if dout is None else torch.empty_like(x) for x in (self.scores, self.p))

    def _launch(
        self, kernel: Any, items: int, warps: int, lists: Tensor, chunk: range, *arguments: Any, **named: int
    ) -> None:
        layout, device = self.layout, self.layout.device
        launch(
            kernel, min(items, device.max_dot_programs), min(warps, device.max_threads // device.warp_size),
            lists, chunk.start, len(chunk), layout.n_tokens, layout.n_keys, int(len(self.mask) > 1),
            *arguments, **layout.named, **named,
        )  # fmt: skip

    def softmax(self, chunk: range, dsinks: Tensor | None = None) -> None:
        """Fill `scores` and `p`; in the backward pass also `dp`, `ds` and the chunk's part of `dsinks`."""
        layout, tiles = self.layout, len(chunk)
        shares = min(ceil_div(layout.device.cores * SCORES.programs_per_core, tiles), layout.key_blocks)
        warps = min(SCORES.warps, max(layout.rows // 16, 4))
        columns = layout.columns(SCORES, layout.keys + layout.rows * (1 if self.dout is None else 2))
        self._launch(
            kernels.attention_scores_kernel, tiles * shares, warps, self.lists, chunk, self.q, self.dout,
            self.kv, self.mask, self.scores, self.dp, self.scale, shares, TERMS=self.terms, **columns,
        )  # fmt: skip
        plan = plan_tiles(layout.device, SOFTMAX, layout.keys, max_rows=layout.rows)
        self._launch(
            kernels.attention_softmax_kernel, tiles * (layout.rows // plan.rows), plan.warps, self.lists,
            chunk, self.scores, self.dp, self.sinks, self.p, self.ds, dsinks, SLICE_ROWS=plan.rows,
        )  # fmt: skip

    def sum_over_keys(self, chunk: range, weights: Any, *, out: Tensor, factor: float) -> None:
        """The chunk's rows of `out` = `factor` · `weights` · kv."""
        layout = self.layout
        columns = layout.columns(OVER_KEYS, layout.keys, layout.rows * layout.keys)
        items = len(chunk) * ceil_div(layout.size, columns["BLOCK"])
        self._launch(
            kernels.attention_over_keys_kernel, items, OVER_KEYS.warps, self.lists, chunk,
            weights, self.kv, out, factor, TERMS=self.terms, **columns,
        )  # fmt: skip

    def dkv_partials(self) -> Tensor:
        """Zeros of shape [batch, shares, keys, size], where a share is one program's part of the queries."""
        layout = self.layout
        sequences = ceil_div(len(self.chunks[0]) // layout.head_tiles, layout.token_tiles)
        blocks = max(layout.key_blocks * sequences, 1)
        shares = layout.device.cores * OVER_QUERIES.programs_per_core // (2 * blocks)
        shares = min(max(shares, MIN_SHARES), MAX_SHARES, layout.token_tiles * layout.head_tiles)
        return self.kv.new_zeros((layout.batch, shares, *self.kv.shape[1:]), dtype=torch.float32)

    def sum_over_queries(self, chunk: range, lists_by_key: Tensor, partials: Tensor) -> None:
        """Add the chunk's part of dkv to `partials`."""
        layout = self.layout
        columns = layout.columns(OVER_QUERIES, layout.rows, layout.rows * layout.keys)
        shares, per_sequence = partials.shape[1], layout.token_tiles * layout.head_tiles
        sequences = chunk[-1] // per_sequence - chunk[0] // per_sequence + 1
        items = layout.key_blocks * sequences * shares * ceil_div(layout.size, columns["BLOCK"])
        self._launch(
            kernels.attention_over_queries_kernel, items, OVER_QUERIES.warps, lists_by_key, chunk, self.ds,
            self.q, self.p, self.dout, partials, self.scale, shares, sequences, TERMS=self.terms, **columns,
        )  # fmt: skip


@opaque("out")
def attention_forward(inputs: Inputs, out: Tensor, scale: float) -> None:
    if out.numel() == 0:
        return
    stages = _Pass(inputs, scale)
    for chunk in stages.chunks:
        stages.softmax(chunk)
        stages.sum_over_keys(chunk, stages.p, out=out, factor=1.0)


@opaque("dq", "dkv", "dsinks")
def attention_backward(
    inputs: Inputs, dout: Tensor, dq: Tensor | None, dkv: Tensor | None, dsinks: Tensor | None, scale: float
) -> None:
    """Fill the gradients that are given. `dsinks` is float32, with a value for each query."""
    if dout.numel() == 0:
        if dkv is not None:
            dkv.zero_()
        return
    stages = _Pass(inputs, scale, dout)
    if dkv is not None:
        lists_by_key, partials = open_blocks(stages.layout, stages.mask, by_key=True), stages.dkv_partials()
    for chunk in stages.chunks:
        stages.softmax(chunk, dsinks)
        if dq is not None:
            stages.sum_over_keys(chunk, stages.ds, out=dq, factor=scale)
        if dkv is not None:
            stages.sum_over_queries(chunk, lists_by_key, partials)
    if dkv is not None:
        dkv.copy_(partials.sum(1))
