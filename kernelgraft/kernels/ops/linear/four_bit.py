"""A frozen weight of 4-bit codes: W = levels[code] · scale, with one scale for each block of elements.

The first code of a byte is its upper half. The scales may themselves be 8-bit codes, with a scale for each
block of them and one offset. Each matmul dequantises the weight anew, in one launch, and lets it go at once,
so the allocator gives every layer the same memory. A stack of experts' matrices is one such weight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.amax import empty_amax, store_amax, update_amax
from ...runtime.device import describe, has_kernels
from ...runtime.jit import rounded, store, tile_rows
from ...runtime.launch import launch
from ...runtime.plan import Tuning, ceil_div, plan_tiles

TUNING = Tuning(tile_elements=4096, per_thread=32)
# The codes in 32 bits, which the kernel reads as one.
WORD = 8
TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class CodedScales(NamedTuple):
    levels: Tensor
    scales: Tensor
    offset: Tensor
    block: int


@triton.jit
def dequantise_kernel(
    codes_ptr: tl.tensor, levels_ptr: tl.tensor, scales_ptr: tl.tensor, coded: tl.tuple,
    matrix_ptr: tl.tensor, amax_ptr: tl.tensor, first_word: tl.tensor, n_words: tl.tensor,
    WORDS_PER_SCALE: tl.constexpr, CODED_BLOCK: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    within = tl.arange(0, 8)[None, :]
    amax = tl.zeros((ROWS, 8), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(n_words, ROWS), tl.num_programs(0)):
        words = tile_rows(tile, ROWS)[:, None]
        mask, blocks = words < n_words, (first_word + words) // WORDS_PER_SCALE
        scale = tl.load(scales_ptr + blocks, mask=mask, other=0)
        if coded is not None:
            level = tl.load(coded[0] + (scale.to(tl.int32) & 0xFF))
            # The product must be rounded, and the compiler would fuse a plain one with the sum.
            scale = tl.fma(level, tl.load(coded[1] + blocks // CODED_BLOCK, mask=mask, other=0.0), 0.0)
            scale += tl.load(coded[2]).to(tl.float32)
        word = tl.load(codes_ptr.to(tl.pointer_type(tl.int32)) + first_word + words, mask=mask, other=0)
        values = tl.load(levels_ptr + ((word >> ((within ^ 1) * 4)) & 0xF)) * scale
        if matrix_ptr is not None:
            store(matrix_ptr + words * 8 + within, rounded(values, DTYPE).to(tl.float32), mask)
        else:
            amax = update_amax(amax, values, mask)
    if matrix_ptr is None:
        store_amax(amax_ptr, amax, DTYPE)


class FourBit(NamedTuple):
    """A 4-bit weight in contiguous tensors. Its size and its blocks are multiples of `WORD`."""

    # The codes, in any dtype.
    stored: Tensor
    shape: torch.Size
    levels: Tensor
    scales: Tensor
    block: int
    coded: CodedScales | None
    # To which each element is rounded, whatever the dtype of the matmuls.
    dtype: torch.dtype
    # Whether the codes are those of a stack's transpose, which only the experts' matmuls take.
    transposed: bool = False

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def mT(self) -> "FourBit":
        *stack, rows, columns = self.shape
        return self._replace(shape=torch.Size((*stack, columns, rows)), transposed=not self.transposed)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """What `codes.dequantised` reads."""
        return self.stored, self.scales, *(self.coded or ())[:3]

    @property
    def coded_block(self) -> int:
        return 0 if self.coded is None else self.coded.block

    def operand(self, dtype: torch.dtype | None) -> None:
        """Nothing is saved. The codes live on anyway, and an offloader would copy them."""

    def check_size(self) -> None:
        if 2 * self.stored.nbytes != self.shape.numel():
            raise ValueError(f"a 4-bit weight of shape {tuple(self.shape)} holds {self.stored.nbytes} bytes")

    def _launch(self, matrix: Tensor | None, amax: Tensor | None, first: int = 0) -> None:
        self.check_size()
        plan = plan_tiles(describe(self.stored.device), TUNING, WORD)
        words = (self if matrix is None else matrix).shape.numel() // WORD
        coded = self.tensors[2:] or None
        launch(
            dequantise_kernel, plan.programs(ceil_div(words, plan.rows)) if amax is None else len(amax),
            plan.warps, self.stored, self.levels, self.scales, coded, matrix, amax, first // WORD, words,
            WORDS_PER_SCALE=self.block // WORD, CODED_BLOCK=self.coded_block,
            DTYPE=TRITON_DTYPES[self.dtype], ROWS=plan.rows,
        )  # fmt: skip

    def _values(self, first: int, count: int) -> Tensor:
        """So many elements from the `first` on, which starts a block, in plain PyTorch."""
        blocks = first // self.block + torch.arange(ceil_div(count, self.block), device=self.stored.device)
        scales = self.scales[blocks]
        if (coded := self.coded) is not None:
            scales = coded.levels[scales.int()] * coded.scales[blocks // coded.block] + coded.offset
        pairs = self.stored.view(-1).view(torch.uint8)[first // 2 : (first + count) // 2].int()
        levels = self.levels[torch.stack((pairs >> 4, pairs & 0xF), 1).view(-1)]
        return (levels * scales.repeat_interleave(self.block)[:count]).to(self.dtype)

    def reference(self) -> Tensor:
        if self.transposed:
            return self.mT.reference().mT
        # One matrix at a time, since the temporaries are ten times the result.
        size = self.shape[-2:].numel()
        matrices = [self._values(first, size) for first in range(0, self.shape.numel(), size)]
        return torch.cat(matrices).view(self.shape)

    def matrix(self, operand: None, dtype: torch.dtype | None = None, group: range | None = None) -> Tensor:
        """W, or of a stack only the matrices in `group`."""
        if self.transposed:
            return self.mT.matrix(None, dtype, group).mT
        group = group or range(self.shape[0])
        if not has_kernels(self.stored.device):
            return self.reference()[group.start : group.stop].to(dtype or self.dtype)
        matrix = self.stored.new_empty((len(group), *self.shape[1:]), dtype=dtype or self.dtype)
        self._launch(matrix, None, group.start * self.shape[1:].numel())
        return matrix

    def amax(self, operand: None) -> Tensor:
        amax = empty_amax(self.stored)
        self._launch(None, amax)
        return amax
