"""The swap for a gated MLP whose whole forward we know."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..graft.fallbacks import Unsupported, quiet, unsupported_tensor
from ..graft.probe import WIDTH, probe_copy, small_linear
from ..graft.records import note_fallback
from ..graft.swap import Forward, Recognition, Swap
from ..kernels.ops.linear.api import gated_mlp
from ..kernels.ops.linear.parts import GatedMLP
from ..kernels.ops.swiglu import activate, reference
from ..kernels.runtime.device import has_kernels
from ..kernels.runtime.recompute import recomputed
from ..kernels.runtime.torch_private import children_of
from .gating import SILU, Gating, activation_child, gatings_of
from .leaf import LeafSwap
from .linear.layers import Layers, recognise_layers, single_layer

NAMES = ("gate_proj", "up_proj", "down_proj")
ONE_BY_ONE = "the grouping of its layers, as {}"


@dataclass(eq=False)
class MLP:
    """down(activation(gate(x)) · up(x)), which never saves the input of `down`."""

    # All the layers as one autograd function, where none has to be called as a module.
    layers: Layers | None
    # Gate and up, or the one layer that makes both.
    first: list[Callable[[Tensor], Tensor]]
    down: Callable[[Tensor], Tensor]
    gating: Gating

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        how = self.gating.read(module)
        if self.layers is not None and self.layers.gains() and has_kernels(x.device):
            operands = self.layers.read(x, GatedMLPSwap.kernel)
            if operands is not None:
                rows, (gate, *up, down), fp8, decodes = operands
                mlp = GatedMLP(gate, up[0] if up else None, down, how)
                return self.layers.run(gated_mlp, rows, mlp, fp8, decodes)
        halves = [layer(x) for layer in self.first]
        fallback = unsupported_tensor(*halves)
        if fallback is not None:
            note_fallback(GatedMLPSwap.kernel, fallback)
            return self.down(reference(*halves, how=how))
        with recomputed(activate, *halves, how=how) as hidden:
            return self.down(hidden)


@dataclass(frozen=True)
class GatedMLPSwap(LeafSwap):
    switch = "activation"
    kernel = "swiglu"

    # Gate, up and down; or gate and up in one layer, and down.
    names: tuple[str, ...] = NAMES
    gating: Gating = SILU

    @property
    def name(self) -> str:
        return self.gating.gated_name

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        others = [name for name in children_of(module) if name != activation_child(module)]
        usual = set(others).issuperset(NAMES) or len(others) not in (2, 3)
        for names in [NAMES] if usual else itertools.permutations(others):
            for gating in gatings_of(module):
                yield GatedMLPSwap(names, gating)

    def formula(self, module: nn.Module, found: Recognition) -> MLP:
        self.gating.check(module, found.reader)
        if torch.compiler.is_compiling():
            *first, down = [getattr(module, name) for name in self.names]
            return MLP(None, first, down, self.gating)
        try:
            layers = recognise_layers(module, self.names, found)
        except Unsupported as fallback:
            found.add_fallback(self, quiet(fallback.code, ONE_BY_ONE.format(fallback.reason)))
            layers = None
        *first, down = (single_layer(module, name, found) for name in self.names)
        return MLP(layers, first, down, self.gating)

    def small_copy(self, module: nn.Module) -> nn.Module:
        *first, down = self.names
        children = {name: small_linear(WIDTH, 2 * WIDTH // len(first)) for name in first}
        children |= {down: small_linear(WIDTH, WIDTH), **self.gating.probe_children(module)}
        return probe_copy(module, None, children, **self.gating.probe_settings())

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        self.gating.compare_activation(module)
        super().probe(module, upstream)
        self.gating.check_reads_no_other_setting(module, upstream)
