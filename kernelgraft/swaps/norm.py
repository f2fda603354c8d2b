"""Swaps for norms."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.probe import WIDTH, compare_forwards, noise, twin_of
from ..kernels import gated_rms_norm, layer_norm, rms_norm
from ..kernels.runtime.device import autocast_dtype
from ..patching.table import Forward, Mismatch, Swap
from .leaf import LeafSwap
from .linear.recipes import with_recipe


def epsilon_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


@dataclass(frozen=True)
class RMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "rms_norm"

    zero_centered: bool = False
    # If so, the output takes the autocast dtype, which spares each matmul a cast and a saved copy.
    feeds_only_matmuls: bool = False
    # Whether a wider weight widens the output. The probe finds out.
    promotes: bool = True

    def variants(self) -> tuple[Swap, ...]:
        return self, dataclasses.replace(self, promotes=not self.promotes)

    def run(self, module: Any, x: Tensor) -> Tensor:
        weight = getattr(module, "weight", None)
        dtype = autocast_dtype(x) if self.feeds_only_matmuls else None
        if dtype is None and self.promotes and weight is not None:
            dtype = torch.promote_types(x.dtype, weight.dtype)
        options = {"eps": epsilon_of(module), "zero_centered": self.zero_centered, "output_dtype": dtype}
        return with_recipe(module, rms_norm, x, weight, **options)

    def twin(self, module: nn.Module) -> nn.Module:
        return twin_of(module, {"weight": noise(WIDTH)} if hasattr(module, "weight") else {})

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        super().probe(module, upstream)
        compare_forwards(self.twin(module), upstream, self.build(upstream), noise(2, WIDTH).bfloat16())


@dataclass(frozen=True)
class GatedRMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "gated_rms_norm"
    inputs = 2

    def run(self, module: Any, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, module.weight, epsilon_of(module))

    def twin(self, module: nn.Module) -> nn.Module:
        return twin_of(module, {"weight": noise(WIDTH)})

    def probe_inputs(self, module: nn.Module) -> tuple[Tensor, ...]:
        return *super().probe_inputs(module), noise(1, 4, WIDTH)


@dataclass(frozen=True)
class LayerNormSwap(LeafSwap):
    """For a LayerNorm that, like Nemotron's, returns the autocast dtype."""

    switch = "norm"
    kernel = "layer_norm"

    zero_centered: bool = False

    def run(self, module: Any, x: Tensor) -> Tensor:
        return with_recipe(
            module, layer_norm, x, module.weight, module.bias,
            eps=module.eps, zero_centered=self.zero_centered, output_dtype=autocast_dtype(x),
        )  # fmt: skip

    def twin(self, module: Any) -> nn.Module:
        if len(module.normalized_shape) != 1:
            raise Mismatch("it normalises over several dimensions")
        twin = twin_of(module, {"weight": noise(WIDTH), "bias": noise(WIDTH)})
        vars(twin)["normalized_shape"] = (WIDTH,)
        return twin
