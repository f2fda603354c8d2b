"""Swaps for norms."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graft.classes import upstream_class
from ..graft.code import Code, homes_of
from ..graft.guard import Reader
from ..graft.libraries import hub, transformers
from ..graft.obstacles import Obstacle
from ..graft.probe import WIDTH, compare_forwards, noise, twin_of
from ..graft.recognition import Recognition, forward_with
from ..graft.records import RECORDS
from ..graft.swap import Forward, Swap
from ..kernels import gated_rms_norm, layer_norm, rms_norm
from ..kernels.runtime.device import autocast_dtype
from ..kernels.runtime.recompute import with_recipe
from ..kernels.runtime.torch_private import children_of
from .children import SHARDING, has_own_forward, keeping_values
from .leaf import LeafSwap
from .modules import NormModule


def epsilon_of(norm: NormModule) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


@dataclass(eq=False)
class Norm:
    op: Callable[..., Tensor]
    # The names of the parameters that `op` takes after the input, as far as the module has them.
    parameters: tuple[str, ...]
    zero_centered: bool
    # Whether the output takes the autocast dtype, and otherwise whether a wider weight widens it.
    follows_autocast: bool
    promotes: bool
    # Sharding's hooks release the weight after the call, so nothing may keep it for later.
    hooked: bool

    def __call__(self, module: NormModule, x: Tensor) -> Tensor:
        parameters = [p for name in self.parameters if (p := getattr(module, name, None)) is not None]
        dtype = autocast_dtype(x) if self.follows_autocast else None
        if dtype is None and self.promotes and parameters and parameters[0].dtype != x.dtype:
            dtype = torch.promote_types(x.dtype, parameters[0].dtype)
        options = {"eps": epsilon_of(module), "zero_centered": self.zero_centered, "output_dtype": dtype}
        if self.hooked:
            return self.op(x, *parameters, **options)
        if self.zero_centered and parameters:
            parameters[0] = keeping_values(parameters[0])
        return with_recipe(self.op, x, *parameters, **options)


def _runs_upstreams_forward(module: nn.Module, reader: Reader) -> bool:
    """Transformers decorates these forwards itself, so the whole chain of wrappers must be its own."""
    forward = reader.attribute(upstream_class(module), "forward")
    return all(home.startswith(("transformers.", hub.PACKAGE)) for home in homes_of(forward))


def _only_matmuls_read(norm: nn.Module, reader: Reader) -> bool:
    """Whether the layer still hands the norm's output to linear layers, under the same autocast."""
    record = RECORDS.get(norm)
    layer = None if record is None or record.parent is None else record.parent()
    if layer is None:
        return False
    blocks = [reader.attribute(layer, name) for name, child in layer.named_children() if children_of(child)]
    children = [child for block in blocks for child in reader.children(block).values() if child is not None]
    readers = [*blocks, *children]
    blind = (*SHARDING, transformers.HOOKS)
    if any(reader.is_hooked(module, blind) or has_own_forward(module, reader) for module in readers):
        return False
    upstreams = all(_runs_upstreams_forward(module, reader) for module in (layer, *blocks))
    return upstreams and not reader.has_own(layer, "forward")


@dataclass(frozen=True)
class RMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "rms_norm"

    zero_centered: bool = False
    # If so, the output may take the autocast dtype, which spares each matmul a cast and a saved copy.
    feeds_only_matmuls: bool = False
    # Whether a wider weight widens the output. The probe finds out.
    promotes: bool = True

    def variants(self) -> tuple[Swap, ...]:
        return self, dataclasses.replace(self, promotes=not self.promotes)

    def formula(self, module: NormModule, found: Recognition) -> Norm:
        reader = found.reader
        hooked = reader.is_hooked(module)
        narrows = (
            self.feeds_only_matmuls
            and not torch.compiler.is_compiling()
            # In a 16-bit model the output has that dtype anyway, and the guard need not watch the layer.
            and reader.parameter_kind(module, "weight")[1] == torch.float32
            and not reader.is_hooked(module, besides=SHARDING)
            and _only_matmuls_read(module, reader)
        )
        return Norm(rms_norm, ("weight",), self.zero_centered, narrows, self.promotes, hooked)

    def twin(self, module: NormModule) -> nn.Module:
        return twin_of(module, {"weight": noise(WIDTH)} if hasattr(module, "weight") else {})

    def probe(self, module: NormModule, upstream: Forward) -> None:
        super().probe(module, upstream)
        compare_forwards(self.twin(module), upstream, forward_with(self), noise(2, WIDTH).bfloat16())


def _gated_norm(module: NormModule, x: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(x, gate, module.weight, epsilon_of(module))


@dataclass(frozen=True)
class GatedRMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "gated_rms_norm"
    inputs = 2

    def relies_on(self, upstream: Forward, code: Code) -> None:
        code.add(upstream)
        # Upstream reaches it through its table of activations.
        code.bind(F, "silu")

    def formula(self, module: NormModule, found: Recognition) -> Callable[..., Tensor]:
        return _gated_norm

    def twin(self, module: NormModule) -> nn.Module:
        return twin_of(module, {"weight": noise(WIDTH)})

    def probe_inputs(self, module: NormModule) -> tuple[Tensor, ...]:
        return *super().probe_inputs(module), noise(1, 4, WIDTH)


@dataclass(frozen=True)
class LayerNormSwap(LeafSwap):
    """For a LayerNorm that, like Nemotron's, returns the autocast dtype."""

    switch = "norm"
    kernel = "layer_norm"

    zero_centered: bool = False

    def formula(self, module: NormModule, found: Recognition) -> Norm:
        parameters = "weight", "bias"
        hooked = found.reader.is_hooked(module)
        return Norm(
            layer_norm, parameters, self.zero_centered, follows_autocast=True, promotes=False, hooked=hooked
        )

    def twin(self, module: NormModule) -> nn.Module:
        if len(module.normalized_shape) != 1:
            raise Obstacle("it normalises over several dimensions")
        twin = twin_of(module, {"weight": noise(WIDTH), "bias": noise(WIDTH)})
        vars(twin)["normalized_shape"] = (WIDTH,)
        return twin
