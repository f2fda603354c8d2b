"""Packed attention's forward and backward passes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import describe
from ...runtime.dot import depth_on, terms_of
from ...runtime.launch import launch, opaque
from ...runtime.plan import MIN_DOT, ceil_div
from ...runtime.rows import dense
from .kernels import attention_by_key_kernel, attention_by_query_kernel
from .layout import Tiles, plan_attention
from .reference import Options, dropout_terms
from .schedule import padded, schedule

# A tile of queries takes several heads of a group, down to so many tokens: less of it then lies off the mask.
FEWEST_TOKENS = 32
# With fewer warps than this, the kernel for dk and dv splits each group of heads.
WARPS_PER_CORE = 8


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    seen_by: Tensor
    positions: Tensor | None
    seed: Tensor | None


class _Pass:
    """The arguments that both kernels take, and their launches. Only the backward pass has `dout`."""

    def __init__(self, inputs: Inputs, options: Options, dout: Tensor | None = None) -> None:
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in inputs[:3])
        (n_tokens, heads, size), (_, key_heads, v_size) = q.shape, v.shape
        self.n_tokens, self.heads, self.key_heads, self.device = (
            n_tokens,
            heads,
            key_heads,
            describe(q.device),
        )
        self.seen_by, self.sinks = inputs.seen_by.contiguous(), dense(inputs.sinks)
        layout = plan_attention(self.device, size, q.element_size())
        assert layout is not None
        self.layout, lse_delta = layout, None
        if dout is not None:
            dout = dout if dout.stride(2) == 1 else dout.contiguous()
            lse_delta = q.new_empty((heads, padded(n_tokens), 2), dtype=torch.float32)
        by_token, by_head, _ = zip(
            *[(0, 0, 1) if x is None else x.stride() for x in (q, k, v, dout)], strict=True
        )
        align, (scale, softcap, dropout, window) = math.gcd(8, size, v_size, *by_head), options
        threshold, boost = dropout_terms(dropout)
        # A window over the tokens' indices narrows the intervals.
        self.reach = min(window, n_tokens) if window and inputs.positions is None else n_tokens
        self.arguments = (
            q, k, v, dout, *[stride // align for stride in by_head], dense(inputs.positions), inputs.seed,
            lse_delta, n_tokens, padded(n_tokens), window or 0, threshold,
            scale, softcap and scale / softcap, (softcap or scale) / math.log(2), boost,
        )  # fmt: skip
        self.named = {
            "Q_TOKEN": by_token[0], "K_TOKEN": by_token[1], "V_TOKEN": by_token[2], "DOUT_TOKEN": by_token[3],
            "ALIGN": align, "HEADS": heads, "GROUP": heads // key_heads, "SIZE": size, "V_SIZE": v_size,
            "BLOCK": layout.block, "DEPTH": depth_on(q.device, terms_of(q)),
            "LOOPS": self.device.max_dot_programs < 2**31 - 1,
        }  # fmt: skip

    def _launch(self, kernel: Any, items: int, tiles: Tiles, *arguments: Any, **named: int) -> None:
        # The rows that a program's threads cover with a load of 8 elements each.
        sweep = tiles.warps * self.device.warp_size * 8 // self.layout.block
        launch(
            kernel, min(items, self.device.max_dot_programs), tiles.warps, *self.arguments, *arguments,
            **self.named, **named, SWEEP=sweep, num_stages=tiles.stages,
        )  # fmt: skip

    def by_query(
        self, tiles: Tiles, out: Tensor, lse: Tensor, dq: Tensor | None, dsinks: Tensor | None, *, walks: bool
    ) -> None:
        heads = math.gcd(max(tiles.own // FEWEST_TOKENS, 1), self.heads // self.key_heads)
        tokens = tiles.own // heads
        lists = schedule(self.seen_by, self.reach, tokens, tiles.step) if walks else (None, None)
        # Small tiles keep the retry from raising the kernel's registers. The widest heads pass their weights
        # through shared memory, where ptxas 12.8 miscompiles so narrow a tile.
        self._launch(
            attention_by_query_kernel, padded(self.n_tokens) // tokens * self.heads // heads, tiles, *lists,
            self.sinks, out, lse, dq, dsinks,
            ROWS=tiles.own, KEYS=tiles.step, TOKENS=tokens,
            RETRY_KEYS=tiles.step if self.layout.block > 256 else MIN_DOT,
        )  # fmt: skip

    def by_key(self, tiles: Tiles, dk: Tensor | None, dv: Tensor | None) -> None:
        n_tiles, shares = ceil_div(self.n_tokens, tiles.own), self.key_heads
        fewest = WARPS_PER_CORE * self.device.cores // tiles.warps
        while shares < self.heads and (self.heads % shares or n_tiles * shares < fewest):
            shares += self.key_heads
        parts = [dk, dv]
        if shares > self.key_heads:
            parts = [x if x is None else x.new_empty((self.n_tokens, shares, x.shape[2])) for x in parts]
        self._launch(
            attention_by_key_kernel, n_tiles * shares, tiles, self.seen_by, self.reach, *parts, shares,
            ROWS=tiles.step, KEYS=tiles.own,
        )  # fmt: skip
        for part, total in zip(parts, (dk, dv), strict=True):
            if part is not None and part is not total:
                torch.sum(part.unflatten(1, (self.key_heads, -1)), 2, out=total)


@opaque("out", "lse")
def packed_attention_forward(inputs: Inputs, options: Options, out: Tensor, lse: Tensor) -> None:
    stages = _Pass(inputs, options)
    stages.by_query(stages.layout.forward, out, lse, None, None, walks=True)


@opaque("dq", "dk", "dv", "dsinks")
def packed_attention_backward(
    inputs: Inputs, options: Options, out: Tensor, lse: Tensor, dout: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dsinks: Tensor | None,
) -> None:  # fmt: skip
    """Fill the gradients that are given. `dsinks` is like `lse`, with a value for each query."""
    stages = _Pass(inputs, options, dout)
    stages.by_query(stages.layout.dq, out, lse, dq, dsinks, walks=dq is not None)
    for own_dk, own_dv in ((dk, None), (None, dv)) if stages.layout.apart else ((dk, dv),):
        if own_dk is not None or own_dv is not None:
            stages.by_key(stages.layout.dkv, own_dk, own_dv)
