"""Dequantise 4-bit codes in registers, for a matmul that reads each weight once.

A lookup in memory for each code would be slower than reading 16-bit weights. So the 16 levels are held in
eight registers, as the low and the high bytes of their float16 values, and byte permutations look up four
codes at once.
"""

import triton
import triton.language as tl


@triton.jit
def _permute(a: tl.tensor, b: tl.tensor, selectors: tl.tensor, IN_PTX: tl.constexpr) -> tl.tensor:
    """Byte i is the one of the eight in `a` and `b` that nibble i of `selectors` names."""
    if IN_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selectors], tl.int32, True, 1
        )
    else:
        result = tl.zeros_like(selectors)
        for i in tl.static_range(4):
            source = tl.where((selectors >> 4 * i) & 4 == 0, a, b)
            result |= ((source >> ((selectors >> 4 * i) & 3) * 8) & 0xFF) << 8 * i
        return result


@triton.jit
def level_bytes(levels_ptr: tl.tensor) -> tl.tuple:
    """Four words of low bytes, and four of high bytes."""
    words: tl.tuple = ()
    for plane in tl.static_range(2):
        for first in tl.static_range(0, 16, 4):
            word = 0
            for i in tl.static_range(4):
                bits = tl.load(levels_ptr + first + i).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
                word |= ((bits >> 8 * plane) & 0xFF) << 8 * i
            words += (word,)
    return words


@triton.jit
def levels_of(words: tl.tensor, table: tl.tuple, IN_PTX: tl.constexpr) -> tl.tensor:
    """The levels of each word's eight codes, in float32 and in three further dimensions of two."""
    fours = tl.join(words, words >> 16)
    within, upper = fours & 0x7777, ((fours & 0x8888) >> 1) | 0x3210
    planes: tl.tuple = ()
    for i in tl.static_range(0, 8, 4):
        below = _permute(table[i], table[i + 1], within, IN_PTX)
        above = _permute(table[i + 2], table[i + 3], within, IN_PTX)
        planes += (_permute(below, above, upper, IN_PTX),)
    # A byte's upper half holds its first code.
    pairs = tl.join(
        _permute(planes[0], planes[1], tl.full(fours.shape, 0x4051, tl.int32), IN_PTX),
        _permute(planes[0], planes[1], tl.full(fours.shape, 0x6273, tl.int32), IN_PTX),
    )
    return tl.join(pairs, pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def dequantised(
    weight: tl.tuple, table: tl.tuple, rows: tl.tensor, start: tl.tensor, in_rows: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SCALED: tl.constexpr, CODED: tl.constexpr, IN_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`DEPTH` columns of the 64-bit `rows` from `start` on, in float32. A row has whole blocks of `SCALED`.

    `weight` has the pointers to the codes and the scales, and with `CODED` to the scales' own three tensors.
    """
    blocks = (start // SCALED + tl.arange(0, DEPTH // SCALED))[None, :, None]
    mask = in_rows[:, None, None] & (blocks < WIDTH // SCALED)
    blocks += rows[:, None, None] * (WIDTH // SCALED)
    places = blocks * (SCALED // 8) + tl.arange(0, SCALED // 8)[None, None, :]
    words = tl.load(weight[0].to(tl.pointer_type(tl.int32)) + places, mask=mask, other=0)
    if not CODED:
        scales = tl.load(weight[1] + blocks, mask=mask, other=0)
    else:
        # The aligned word around each byte, since a loop cannot fetch single bytes ahead.
        around = tl.load(weight[1].to(tl.pointer_type(tl.int32)) + blocks // 4, mask=mask, other=0)
        level = tl.load(weight[2] + ((around >> (blocks % 4 * 8).to(tl.int32)) & 0xFF))
        scales = level * tl.load(weight[3] + blocks // CODED, mask=mask, other=0.0)
        scales += tl.load(weight[4]).to(tl.float32)
    if len(table) == 1:
        # The pointer to the levels themselves, for a matmul in float32.
        levels = tl.load(table[0] + ((words[:, :, :, None] >> (tl.arange(0, 8) ^ 1) * 4) & 0xF))
    else:
        levels = levels_of(words, table, IN_PTX)
    levels = tl.reshape(levels, (rows.shape[0], DEPTH // SCALED, SCALED))
    return tl.reshape(levels * scales, (rows.shape[0], DEPTH))
