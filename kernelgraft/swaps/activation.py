"""Swaps for an activation, where upstream's forward of the MLP keeps running."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..graft.classes import upstream_class
from ..graft.fallbacks import Code, Unsupported, unsupported_tensor
from ..graft.probe import WIDTH, compare_forwards, probe_copy, rows_of_every_scale, small_linear
from ..graft.proxy import Proxy
from ..graft.recognition import Recognition, forward_with
from ..graft.records import note_fallback
from ..graft.swap import Forward, Swap
from ..kernels import relu_squared
from ..kernels.ops.swiglu import NO_UP, activate
from ..kernels.runtime.recompute import recomputed
from .children import linear_children
from .gating import SILU, Gating, plain_gating
from .leaf import LeafSwap
from .mlp import GatedMLPSwap, gated_name


def _relu_squared(module: nn.Module, x: Tensor) -> Tensor:
    return relu_squared(x)


@dataclass(frozen=True)
class ReLUSquaredSwap(LeafSwap):
    """Keeps the input's dtype. Under autocast upstream returns float32, which the next matmul casts back."""

    switch = "activation"
    kernel = "relu_squared"

    def formula(self, module: nn.Module, found: Recognition) -> Callable[..., Tensor]:
        return _relu_squared


class _Factor:
    """Stands for an activated gate until the forward multiplies it. Any other use is an error."""

    def __init__(self, times: Callable[[Any], Tensor]) -> None:
        self._times = times

    def __mul__(self, up: Any) -> Tensor:
        return self._times(up)

    __rmul__ = __mul__


@dataclass(eq=False)
class OwnActivation:
    """Runs the forward with our activation, whose output is made again in the backward pass."""

    gating: Gating
    name: str
    gated: bool

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        child, how = getattr(module, self.name), self.gating.read(module)

        def finish(*inputs: Tensor) -> Tensor:
            alike = all(isinstance(x, Tensor) and x.shape == inputs[0].shape for x in inputs)
            fallback = (
                unsupported_tensor(*inputs)
                if alike
                else Unsupported(Code.ARGUMENT, "its two halves differ in shape")
            )
            if fallback is None:
                return blocks.enter_context(recomputed(activate, *inputs, how=how))
            note_fallback(ActivationSwap.kernel, fallback)
            return child(inputs[0]) * inputs[1] if self.gated else child(*inputs)

        def defer(gate: Tensor) -> _Factor:
            return _Factor(functools.partial(finish, gate))

        own = {self.name: Proxy(child, defer if self.gated else finish)}
        with contextlib.ExitStack() as blocks:
            return inner(Proxy(module, **own), *args, **kwargs)


@dataclass(frozen=True)
class ActivationSwap(Swap):
    """For an MLP with no gate, and for a gated one that does more than `GatedMLPSwap` knows."""

    switch = GatedMLPSwap.switch
    kernel = GatedMLPSwap.kernel
    compiles = False

    gating: Gating = SILU
    gated: bool = False

    @property
    def name(self) -> str:
        return gated_name(self.gating) if self.gated else self.gating.function

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        layers = len(linear_children(module))
        if layers > 1 and len(inspect.signature(upstream_class(module).forward).parameters) == 2:
            yield from GatedMLPSwap().variants(module)
        gating = plain_gating(module, NO_UP)
        if gating.child is not None:
            yield ActivationSwap(gating, gated=layers > 2)

    def recognise(self, module: nn.Module, found: Recognition) -> OwnActivation:
        self.gating.check(module, found.reader)
        assert self.gating.child is not None
        return OwnActivation(self.gating, self.gating.child, self.gated)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """Without a gate, the forward gets a tensor for a tensor, and may do anything with it."""
        self.gating.probe_child(module)
        if self.gated:
            children: dict[str, nn.Module] = {name: nn.Identity() for name, _ in module.named_children()}
            children |= {name: small_linear(WIDTH, WIDTH) for name in linear_children(module)}
            small = probe_copy(module, children=children | self.gating.twin_children(module))
            small.training = False
            compare_forwards(small, upstream, forward_with(self), rows_of_every_scale(WIDTH))
