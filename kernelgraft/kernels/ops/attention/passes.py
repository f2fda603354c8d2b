"""Packed attention's forward and backward passes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import terms_of, terms_on
from ...runtime.launch import launch, opaque
from ...runtime.plan import MIN_DOT, ceil_div
from ...runtime.rows import dense
from .kernels import attention_by_key_kernel, attention_by_query_kernel
from .layout import Tiles, plan_attention
from .reference import Options, dropout_terms
from .schedule import BUFFERED_CHUNK_KEYS, CHUNK_KEYS, LONGEST_TILE, attention_lists_kernel, padded

# With fewer programs than this, the kernel for dk and dv splits each group of heads.
PROGRAMS_PER_CORE = 2


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    positions: Tensor | None
    seed: Tensor | None


class Results(NamedTuple):
    out: Tensor
    # Float32, [heads, padded tokens].
    lse: Tensor
    schedule: Tensor


class _Pass:
    """The arguments that both kernels take, and their launches. Only the backward pass has `dout`."""

    def __init__(
        self, inputs: Inputs, options: Options, results: Results, dout: Tensor | None = None
    ) -> None:
        q, k, v, dout = [x if x is None or x.stride(2) == 1 else x.contiguous() for x in (*inputs[:3], dout)]
        (self.n_tokens, self.heads, size), (_, self.key_heads, v_size) = inputs.q.shape, inputs.v.shape
        device, group = inputs.q.device, self.heads // self.key_heads
        layout = plan_attention(device, inputs.q.dtype, size, group)
        assert layout is not None
        self.layout, self.device, self.n_padded = layout, describe(device), padded(self.n_tokens)
        self.results, self.sinks = results, dense(inputs.sinks)
        lse_delta = None if dout is None else results.lse.new_empty((self.heads, self.n_padded, 2))
        strides = [(0, 0, 1) if x is None else x.stride() for x in (q, k, v, dout)]
        by_token, by_head, _ = zip(*strides, strict=True)
        align, (scale, softcap, dropout, window) = math.gcd(8, size, v_size, *by_head), options
        threshold, boost = dropout_terms(dropout)
        self.arguments = (
            q, k, v, dout, *[stride // align for stride in by_head], results.schedule,
            dense(inputs.positions), inputs.seed, lse_delta, self.n_tokens, self.n_padded,
            None if inputs.positions is None else window, threshold if dropout else None,
            scale, softcap and scale / softcap, (softcap or scale) / math.log(2), boost,
        )  # fmt: skip
        self.named = {
            "Q_TOKEN": by_token[0], "K_TOKEN": by_token[1], "V_TOKEN": by_token[2], "DOUT_TOKEN": by_token[3],
            "ALIGN": align, "HEADS": self.heads, "GROUP": group, "SIZE": size, "V_SIZE": v_size,
            "BLOCK": layout.block, "TERMS": terms_on(device, terms_of(inputs.q)),
            "LOOPS": self.device.max_dot_programs < 2**31 - 1,
        }  # fmt: skip

    def _launch(self, kernel: Any, items: int, tiles: Tiles, *arguments: Any, **named: int) -> None:
        # The rows that a program's threads cover with a load of 8 elements each.
        sweep = tiles.warps * self.device.warp_size * 8 // self.layout.block
        programs = min(items, self.device.max_dot_programs)
        launch(kernel, programs, tiles.warps, *self.arguments, *arguments, **self.named, **named, SWEEP=sweep)

    def by_query(self, dq: Tensor | None, dsinks: Tensor | None, more_stages: int = 0) -> None:
        tiles, (out, lse, _) = self.layout.by_query, self.results
        # Small tiles keep the retry from raising the kernel's registers. The widest heads pass their weights
        # through shared memory, where ptxas 12.8 miscompiles so narrow a tile.
        retry_keys = tiles.step if self.layout.block > 256 else MIN_DOT
        self._launch(
            attention_by_query_kernel, self.n_padded * self.heads // tiles.own, tiles, self.sinks, out, lse,
            dq, dsinks, ROWS=tiles.own, KEYS=tiles.step, TOKENS=self.layout.tokens, RETRY_KEYS=retry_keys,
            num_stages=tiles.stages + more_stages,
        )  # fmt: skip

    def by_key(self, dk: Tensor | None, dv: Tensor | None) -> None:
        tiles, shares, parts = self.layout.by_key, self.key_heads, [dk, dv]
        n_tiles, fewest = ceil_div(self.n_tokens, tiles.own), PROGRAMS_PER_CORE * self.device.cores
        while shares < self.heads and (self.heads % shares or n_tiles * shares < fewest):
            shares += self.key_heads
        if shares > self.key_heads:
            shape = self.n_tokens, self.key_heads, shares // self.key_heads
            parts = [x if x is None else x.new_empty((*shape, x.shape[2])) for x in parts]
        self._launch(
            attention_by_key_kernel, n_tiles * shares, tiles, *parts, shares,
            ROWS=tiles.step, KEYS=tiles.own, num_stages=tiles.stages,
        )  # fmt: skip
        for part, total in zip(parts, (dk, dv), strict=True):
            if part is not None and part is not total:
                torch.sum(part, 2, out=total)


@opaque("results")
def packed_attention_forward(inputs: Inputs, seen_by: Tensor, options: Options, results: Results) -> None:
    stages = _Pass(inputs, options, results)
    n_tokens, n_padded, keys = stages.n_tokens, stages.n_padded, stages.layout.by_query.step
    # A window over the tokens' indices narrows the intervals.
    reach = min(options.window, n_tokens) if options.window and inputs.positions is None else n_tokens
    chunk = CHUNK_KEYS if stages.device.buffer_bytes is None else BUFFERED_CHUNK_KEYS
    launch(
        attention_lists_kernel, min(n_padded // LONGEST_TILE, stages.device.max_programs), 8,
        seen_by.contiguous(), results.schedule, n_tokens, n_padded, reach,
        TOKENS=stages.layout.tokens, KEYS=keys, SPAN=LONGEST_TILE, CHUNK=chunk // keys,
    )  # fmt: skip
    stages.by_query(None, None, stages.layout.more_stages)


@opaque("dq", "dk", "dv", "dsinks")
def packed_attention_backward(
    inputs: Inputs, options: Options, results: Results, dout: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dsinks: Tensor | None,
) -> None:  # fmt: skip
    """Fill the gradients that are given. `dsinks` is like `lse`, with a value for each query."""
    stages = _Pass(inputs, options, results, dout)
    stages.by_query(dq, dsinks)
    for own_dk, own_dv in ((dk, None), (None, dv)) if stages.layout.apart else ((dk, dv),):
        if own_dk is not None or own_dv is not None:
            stages.by_key(own_dk, own_dv)
