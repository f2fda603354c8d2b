"""The swap for down(relu(up(x))²), which does the activation's work in or beside the matmuls.

It acts only where that gains. Otherwise the forward runs, with the activation's own swap, whose line in
the report stands for both.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.classes import recognise_child
from ..graft.code import UpstreamCode
from ..graft.probe import WIDTH, compare_forwards, probe_copy, rows_of_every_scale, small_linear
from ..graft.swap import Forward, Part, Recognition, Swap
from ..kernels.ops.linear import epilogue
from ..kernels.ops.linear.api import relu_squared_mlp
from ..kernels.ops.relu_squared import reference
from ..kernels.runtime.device import autocast_dtype, has_kernels
from ..kernels.runtime.torch_private import children_of
from .activation import ReLUSquaredSwap
from .children import check_skippable
from .gating import Gating
from .kinds import Kind, classify
from .linear import fp8_limits
from .linear.layers import Layers, recognise_layers

NAMES, ACTIVATION = ("up_proj", "down_proj"), "act_fn"


def is_relu_squared_mlp(module: nn.Module) -> bool:
    children = children_of(module)
    has_the_parts = children.keys() == {*NAMES, ACTIVATION} and children[ACTIVATION] is not None
    return has_the_parts and classify(children[ACTIVATION]) is Kind.RELU_SQUARED


@dataclass(eq=False)
class ReLUSquaredMLP:
    layers: Layers
    width: int

    def _gains(self, x: Any) -> bool:
        if type(x) is not Tensor or not has_kernels(x.device):
            return False
        dtype, layers = autocast_dtype(x) or x.dtype, self.layers
        is_plain = not (layers.adapted or layers.quantised)
        # Fusing changes the order of the gradients, so here the batch's size may have no say.
        if (is_plain or layers.fp8) and layers.ranks_must_agree():
            return dtype != torch.float16 and layers.gains()
        if layers.fp8 and fp8_limits.has_hardware(x.device) and fp8_limits.has_enough_rows(x):
            return dtype != torch.float16 and layers.gains()
        return is_plain and epilogue.gains(x, dtype, self.width)

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) == 1 and not kwargs and self._gains(args[0])
        if usual and (operands := self.layers.read(args[0], ReLUSquaredMLPSwap.kernel)):
            x, (up, down), fp8, _ = operands
            return self.layers.run(relu_squared_mlp, x, up, down, fp8)
        return inner(module, *args, **kwargs)


@dataclass(frozen=True)
class ReLUSquaredMLPSwap(Swap):
    switch = ReLUSquaredSwap.switch
    kernel = "relu_squared with its matmuls"

    # False where the forward does more, and so always runs.
    known: bool = True

    def variants(self, module: nn.Module) -> Iterator[Swap]:
        yield from (self, ReLUSquaredMLPSwap(known=False))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        if self.known:
            children = {name: small_linear(WIDTH, WIDTH) for name in NAMES}
            small = probe_copy(
                module, children=children | {ACTIVATION: probe_copy(getattr(module, ACTIVATION))}
            )
            compare_forwards(small, upstream, _formula, rows_of_every_scale(WIDTH))
            Gating().check_reads_no_other_setting(module, upstream)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        if not self.known:
            return None
        child = found.reader.child(module, ACTIVATION)
        check_skippable(child, "activation", found.reader)
        recognise_child(child, ReLUSquaredSwap, found.reader)
        layers = recognise_layers(module, NAMES, found)
        return ReLUSquaredMLP(layers, getattr(module, NAMES[0]).out_features)


def _formula(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(reference(module.up_proj(x)))
