"""How attention is cut into tiles of queries and blocks of keys, and which pairs the mask leaves open."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.device import Device, describe
from ...runtime.launch import launch
from ...runtime.plan import MIN_DOT, DotTuning, buffered_elements, ceil_div, power_of_two


@dataclass(frozen=True, eq=False)
class TileTuning:
    rows: int
    keys: int
    scratch_bytes: int = 2**31


TILE = TileTuning(rows=128, keys=64)
MASK_TILE = 4096
LIVE_TILES = 24


def _tile_limit(device: Device) -> int | None:
    """The elements of a tile, where the device and not the tuning decides."""
    if device.buffer_bytes is None:
        return device.tile_elements
    return buffered_elements(device.buffer_bytes, LIVE_TILES)


class AttentionLayout:
    """The sizes of one call, and of its tiles."""

    def __init__(self, q: Tensor, kv: Tensor) -> None:
        self.device, self.element_size = describe(q.device), q.element_size()
        (self.batch, self.n_tokens, heads, self.size), self.n_keys = q.shape, kv.shape[1]
        rows, keys, limit = TILE.rows, TILE.keys, _tile_limit(self.device)
        if limit is None and self.element_size == 4:
            # A float32 operand takes three bf16 terms.
            rows, keys = rows // 2, keys // 2
        while limit is not None and rows * keys > limit and rows > MIN_DOT:
            rows, keys = rows // 2, max(keys // 2, MIN_DOT)
        # A tile holds so many heads of each of its tokens.
        per_token = min(power_of_two(heads), rows)
        self.rows, self.keys, self.tokens = rows, keys, rows // per_token
        self.head_tiles, self.token_tiles = ceil_div(heads, per_token), ceil_div(self.n_tokens, self.tokens)
        self.key_blocks = ceil_div(self.n_keys, keys)
        # A tile's shape, as the kernels take it at compile time.
        self.named = {"HEADS": heads, "ROWS": rows, "TOKENS": self.tokens, "KEYS": keys}

    def chunks(self, bytes_per_score: int) -> list[range]:
        """Tiles, numbered through the whole batch, in even runs whose scores fit the scratch buffer."""
        total = self.batch * self.token_tiles
        tile_bytes = self.head_tiles * self.key_blocks * self.rows * self.keys * bytes_per_score
        step = ceil_div(total, ceil_div(total, max(TILE.scratch_bytes // max(tile_bytes, 1), 1)))
        tiles, step = total * self.head_tiles, step * self.head_tiles
        return [range(start, min(start + step, tiles)) for start in range(0, tiles, step)]

    def columns(self, tuning: DotTuning, loaded_rows: int, fixed: int = 0) -> dict[str, int]:
        """The block of columns, of which a stage loads `loaded_rows`, and `fixed` more values."""
        block, stages = tuning.block if self.element_size == 2 else 32, tuning.stages
        limit = _tile_limit(self.device)
        if limit is not None:
            block, stages = limit // max(self.rows, self.keys), 1
        block = max(min(block, power_of_two(self.size), self.device.max_block), MIN_DOT)
        room = self.device.shared_bytes * 3 // 4 // self.element_size
        while limit is None and stages * (block * loaded_rows + fixed) > room:
            if stages > 2 or block == MIN_DOT:
                stages -= 1
            else:
                block //= 2
        return {"SIZE": self.size, "BLOCK": block, "STAGES": max(stages, 1)}


@triton.jit
def locate_rows(
    tile: tl.tensor, within: tl.tensor, n_tokens: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The batch and token tile of `tile`; the heads, numbers and validity of its rows `within`."""
    per_token: tl.constexpr = ROWS // TOKENS
    head_tiles: tl.constexpr = (HEADS + per_token - 1) // per_token
    token_tiles = tl.cdiv(n_tokens, TOKENS)
    batch, token_tile = tl.cast(tile // head_tiles // token_tiles, tl.int64), tile // head_tiles % token_tiles
    tokens = token_tile * TOKENS + within // per_token
    heads = tile % head_tiles * per_token + within % per_token
    rows = (batch * n_tokens + tokens) * HEADS + heads
    return batch, token_tile, heads, rows, (tokens < n_tokens) & (heads < HEADS)


@triton.jit
def locate_list(
    lists_ptr: tl.tensor, batch: tl.tensor, own: tl.tensor, n_own: tl.tensor, n_other: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where the counts and the numbers of one list of `open_blocks` start."""
    counts_ptr = lists_ptr + (tl.cast(batch, tl.int64) * n_own + own) * (2 * n_other + 1)
    return counts_ptr, counts_ptr + n_other + 1


@triton.jit(do_not_specialize=["n_lists", "n_own", "own_stride", "n_other", "other_stride"])
def attention_schedule_kernel(
    mask_ptr: tl.tensor, lists_ptr: tl.tensor, closed: tl.tensor, n_lists: tl.tensor,
    n_own: tl.tensor, own_stride: tl.tensor, n_other: tl.tensor, other_stride: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    own_blocks, other_blocks = tl.cdiv(n_own, OWN), tl.cdiv(n_other, OTHER)
    within = tl.arange(0, OWN * OTHER)[None, :]
    for item in range(tl.program_id(0), n_lists, tl.num_programs(0)):
        batch = tl.cast(item // own_blocks, tl.int64)
        own = tl.cast(item % own_blocks, tl.int64) * OWN + within % OWN
        own_ptr = mask_ptr + batch * n_own * n_other + own * own_stride
        counts_ptr, numbers_ptr = locate_list(lists_ptr, batch, item % own_blocks, own_blocks, other_blocks)
        tl.store(counts_ptr, 0)
        count = 0
        for start in range(0, other_blocks, CHUNK):
            blocks = start + tl.arange(0, CHUNK)
            other = blocks[:, None].to(tl.int64) * OTHER + within // OWN
            inside = (own < n_own) & (other < n_other)
            values = tl.load(own_ptr + other * other_stride, mask=inside, other=0.0).to(tl.float32)
            is_open = tl.max(tl.where(inside, tl.where(values <= closed, 0, 1), 0), 1)
            counts = count + tl.cumsum(is_open, 0)
            tl.store(counts_ptr + 1 + blocks, counts, blocks < other_blocks)
            tl.store(numbers_ptr + counts - 1, blocks, is_open > 0)
            count += tl.sum(is_open)


def open_blocks(layout: AttentionLayout, mask: Tensor, *, by_key: bool) -> Tensor:
    """For each token tile, a list of its open key blocks; or `by_key`, the other way round.

    A list over n blocks has n + 1 counts of the open ones before each, and then the open ones' numbers.
    """
    sides = (layout.n_tokens, layout.n_keys, layout.tokens), (layout.n_keys, 1, layout.keys)
    (n_own, own_stride, own), (n_other, other_stride, other) = reversed(sides) if by_key else sides
    n_lists = len(mask) * ceil_div(n_own, own)
    lists = mask.new_empty((n_lists, 2 * ceil_div(n_other, other) + 1), dtype=torch.int32)
    chunk = max(min(_tile_limit(layout.device) or MASK_TILE, MASK_TILE) // (own * other), 1)
    launch(
        attention_schedule_kernel, min(n_lists, layout.device.max_programs), 4,
        mask, lists, torch.finfo(mask.dtype).min / 2, n_lists, n_own, own_stride, n_other, other_stride,
        OWN=own, OTHER=other, CHUNK=chunk,
    )  # fmt: skip
    return lists
