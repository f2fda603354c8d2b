"""What a row of the table of ops is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from support import DEVICE
from support.accuracy import assert_accurate, incoming_gradient


class Draw:
    """Seeded random inputs of one dtype, for `batch` x `tokens` rows of `width`."""

    def __init__(self, dtype=torch.float32, batch=2, tokens=9, width=48, device=DEVICE):
        self.dtype, self.device = dtype, device
        self.batch, self.tokens, self.width = batch, tokens, width
        self.generator = torch.Generator().manual_seed(0)

    def constant(self, *shape, scale=1.0, shift=0.0, dtype=None):
        values = torch.randn(shape, generator=self.generator) * scale + shift
        return values.to(self.device, dtype or self.dtype)

    def leaf(self, *shape, **options):
        return self.constant(*shape, **options).requires_grad_()

    def rows(self, *shape, **options):
        return self.leaf(self.batch, self.tokens, *(shape or (self.width,)), **options)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.device)


@dataclass(frozen=True)
class Op:
    name: str
    ours: Callable
    plain: Callable
    inputs: Callable[[Draw], dict]
    # The kernels that a forward and backward pass must launch.
    kernels: tuple[str, ...]
    # Those that it must launch too, unless its inputs are float32.
    kernels_in_16_bits: tuple[str, ...] = ()
    # False for an op that falls back under `torch.compile`, and so has no custom op.
    compiles: bool = True
    # False for an op that is only called where the kernels run.
    has_reference: bool = True
    # The 16-bit roundings in a row that a result may have beyond plain PyTorch's.
    roundings: int = 1
    # How many more of its inputs have a gradient than its autograd functions make.
    derived_gradients: int = 0
    # Widths beside the usual ones that take another path through the op.
    widths: tuple[int, ...] = ()
    # False for a second form of an op, which skips the checks that would only repeat the first form's.
    main: bool = True
    # How far the op is pushed on a GPU, and when it is compiled ahead of time.
    many_tokens: int = 1500
    widest: int = 131072
    slow_in_float32: bool = False

    def __repr__(self):
        return self.name

    def assert_accurate(self, inputs, gradient=incoming_gradient):
        assert_accurate(self.ours, self.plain, inputs, gradient, self.roundings)


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def row(name, ours, plain, inputs, launched, options=None, **traits):
    """`options` go to both versions of the op."""
    return Op(
        name, partial(ours, **options or {}), partial(plain, **options or {}), inputs, launched, **traits
    )
