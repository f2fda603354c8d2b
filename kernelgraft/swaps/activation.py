"""Swaps for an activation, where upstream's forward of the MLP keeps running."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..graft.classes import forward_parameters
from ..graft.fallbacks import Code, Unsupported, unsupported_tensor
from ..graft.probe import WIDTH, compare_swap, probe_copy, rows_of_every_scale, small_linear
from ..graft.proxy import Factor, Proxy
from ..graft.records import note_fallback
from ..graft.swap import Forward, KernelSwap, Recognition, Swap
from ..kernels import relu_squared
from ..kernels.ops.swiglu import NO_UP, activate
from ..kernels.runtime.recompute import recomputed
from .children import is_clipped, linear_children
from .gating import SILU, Gating, plain_gating
from .leaf import LeafSwap
from .mlp import GatedMLPSwap


def _relu_squared(module: nn.Module, x: Tensor) -> Tensor:
    return relu_squared(x)


@dataclass(frozen=True)
class ReLUSquaredSwap(LeafSwap):
    """ReLU², in the input's dtype. Under autocast upstream returns float32, which the next matmul undoes."""

    switch = "activation"
    kernel = "relu_squared"

    def formula(self, module: nn.Module, found: Recognition) -> Callable[..., Tensor]:
        return _relu_squared


@dataclass(eq=False)
class RecomputedActivation:
    """Runs the forward with our activation, whose output is recomputed in the backward pass."""

    gating: Gating
    name: str
    gated: bool

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        child, how = getattr(module, self.name), self.gating.read(module)

        def finish(*inputs: Tensor) -> Tensor:
            if all(isinstance(x, Tensor) and x.shape == inputs[0].shape for x in inputs):
                fallback = unsupported_tensor(*inputs)
            else:
                fallback = Unsupported(Code.ARGUMENT, "its two halves differ in shape")
            if fallback is None:
                return blocks.enter_context(recomputed(activate, *inputs, how=how))
            note_fallback(ActivationSwap.kernel, fallback)
            return child(inputs[0]) * inputs[1] if self.gated else child(*inputs)

        own = {self.name: Proxy(child, functools.partial(Factor, finish) if self.gated else finish)}
        with contextlib.ExitStack() as blocks:
            return inner(Proxy(module, **own), *args, **kwargs)


def _makes_both_halves(mlp: nn.Module) -> bool:
    """Whether it has two linear layers, of which the first makes twice as much as the second reads."""
    outputs = linear_children(mlp)
    reads = [2 * getattr(getattr(mlp, name), "in_features", 0) for name in outputs]
    return len(reads) == 2 and next(iter(outputs.values())) == reads[1]


@dataclass(frozen=True)
class ActivationSwap(KernelSwap):
    """Replaces only the activation: in an MLP with no gate, or one that does more than `GatedMLPSwap`."""

    switch = GatedMLPSwap.switch
    kernel = GatedMLPSwap.kernel
    compiles = False

    gating: Gating = SILU
    gated: bool = False

    @property
    def name(self) -> str:
        return self.gating.gated_name if self.gated else self.gating.function

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        layers = len(linear_children(module))
        can_be_grouped = layers > 1 and not any(map(is_clipped, module.children()))
        if can_be_grouped and len(forward_parameters(module)) == 1:
            yield from GatedMLPSwap().variants(module)
        gating = plain_gating(module, NO_UP)
        if gating.child is not None:
            if _makes_both_halves(module):
                yield ActivationSwap(gating, gated=True)
            yield ActivationSwap(gating, gated=layers > 2)

    def recognise(self, module: nn.Module, found: Recognition) -> RecomputedActivation:
        self.gating.check(module, found.reader)
        assert self.gating.child is not None
        return RecomputedActivation(self.gating, self.gating.child, self.gated)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """Compare the activation, and if it is gated the forward too, which must only multiply it."""
        self.gating.compare_activation(module)
        if self.gated:
            children: dict[str, nn.Module] = {name: nn.Identity() for name, _ in module.named_children()}
            first, *others = linear_children(module)
            children |= {name: small_linear(WIDTH, WIDTH) for name in others}
            children[first] = small_linear(WIDTH, WIDTH * (1 + _makes_both_halves(module)))
            small = probe_copy(module, children=children | self.gating.probe_children(module), training=False)
            compare_swap(small, upstream, self, rows_of_every_scale(WIDTH))
