"""Swaps for norms."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graft.classes import upstream_class
from ..graft.code import UpstreamCode, homes_of
from ..graft.fallbacks import Code, Unsupported
from ..graft.guard import Reader
from ..graft.libraries import deepspeed, hub, transformers
from ..graft.probe import WIDTH, compare_forwards, noise, probe_copy, rows_of_every_scale
from ..graft.recognition import Recognition, forward_with
from ..graft.records import RECORDS
from ..graft.swap import Forward, Swap
from ..kernels import gated_rms_norm, layer_norm, rms_norm
from ..kernels.ops.norm.api import norm_with_amax
from ..kernels.runtime.device import autocast_dtype, has_kernels
from ..kernels.runtime.recompute import with_recipe
from ..kernels.runtime.torch_private import autocast_widens, children_of, parameters_of
from .children import SHARDING, has_own_forward, keeping_values
from .leaf import LeafSwap
from .linear.fp8_limits import FP8, may_be_cast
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
    # PyTorch's own norms return float32 under a GPU's autocast.
    widens: bool = False
    # The same op, for an output that may be cast to fp8.
    op_with_amax: Callable[..., Tensor] | None = None

    def __call__(self, module: NormModule, x: Tensor) -> Tensor:
        parameters = [p for name in self.parameters if (p := getattr(module, name, None)) is not None]
        dtype = autocast_dtype(x) if self.follows_autocast else None
        if self.widens and not x.is_cpu and autocast_dtype(x):
            dtype = torch.float32
        if dtype is None and self.promotes and parameters and parameters[0].dtype != x.dtype:
            dtype = torch.promote_types(x.dtype, parameters[0].dtype)
        options = {"eps": epsilon_of(module), "zero_centered": self.zero_centered, "output_dtype": dtype}
        op = self.op
        if self.op_with_amax is not None and has_kernels(x.device) and may_be_cast(x):
            op = self.op_with_amax
        if self.hooked:
            return op(x, *parameters, **options)
        if self.zero_centered and parameters:
            parameters[0] = keeping_values(parameters[0])
        return with_recipe(op, x, *parameters, **options)


def _with_amax(found: Recognition, subtracts_mean: bool) -> Callable[..., Tensor] | None:
    if torch.compiler.is_compiling() or all(swap.kernel != FP8 for swap in found.swaps):
        return None
    return functools.partial(norm_with_amax, subtracts_mean=subtracts_mean)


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


def _width_of(norm: NormModule) -> int:
    """The real one, since a norm may split its rows into groups."""
    weight = parameters_of(norm).get("weight")
    shape = getattr(norm, "normalized_shape", (WIDTH,)) if weight is None else deepspeed.whole_shape(weight)
    if len(shape) != 1:
        raise Unsupported(Code.SIZE, "it normalises over several dimensions")
    return int(shape[0])


class _GpuAutocast(TorchFunctionMode):
    """Makes the CPU's autocast do to PyTorch's norms what a GPU's would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        widens = name in ("layer_norm", "rms_norm") and autocast_widens(name)
        return result.float() if widens and torch.is_autocast_enabled("cpu") else result


@dataclass(frozen=True)
class _NormSwap(LeafSwap):
    switch = "norm"

    # The probe finds these out: whether the gain is 1 + weight, whether a wider weight widens the output,
    # and whether a GPU's autocast does.
    zero_centered: bool = False
    promotes: bool = True
    widens: bool = False

    def variants(self, module: NormModule) -> Iterator[Swap]:
        with torch.autocast("cpu", torch.bfloat16), _GpuAutocast():
            y = self.small_copy(module).bfloat16().forward(noise(1, 2, _width_of(module)).bfloat16())
        widens = y.dtype == torch.float32
        for zero_centered, promotes in itertools.product((False, True), (True, False)):
            yield dataclasses.replace(self, zero_centered=zero_centered, promotes=promotes, widens=widens)

    def small_copy(self, module: NormModule) -> nn.Module:
        width = _width_of(module)
        return probe_copy(
            module, {name: noise(width) for name in ("weight", "bias") if hasattr(module, name)}
        )

    def probe_inputs(self, module: NormModule) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(_width_of(module)),)

    def probe(self, module: NormModule, upstream: Forward) -> None:
        super().probe(module, upstream)
        x, ours = noise(1, 2, _width_of(module)), forward_with(self)
        compare_forwards(self.small_copy(module), upstream, ours, x.bfloat16())
        compare_forwards(self.small_copy(module).bfloat16(), upstream, ours, x.bfloat16())
        # PyTorch's own norms refuse this pair.
        with contextlib.suppress(RuntimeError):
            compare_forwards(self.small_copy(module).bfloat16(), upstream, ours, x)


@dataclass(frozen=True)
class RMSNormSwap(_NormSwap):
    kernel = "rms_norm"

    # If so, the output may take the autocast dtype, which spares each matmul a cast and a saved copy.
    # No probe of a norm can tell.
    feeds_only_matmuls: bool = False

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
        return Norm(
            rms_norm,
            ("weight",),
            self.zero_centered,
            narrows,
            self.promotes,
            hooked,
            self.widens,
            _with_amax(found, False),
        )


def _groups_of(norm: NormModule, width: int) -> int:
    size = getattr(norm, "group_size", None)
    return width // size if size else getattr(norm, "n_groups", 1)


@dataclass(eq=False)
class GatedNorm:
    activation: str
    gate_first: bool
    promotes: bool

    def __call__(self, module: NormModule, x: Tensor, gate: Tensor) -> Tensor:
        weight = module.weight
        return gated_rms_norm(
            x,
            gate,
            weight,
            epsilon_of(module),
            output_dtype=torch.promote_types(x.dtype, weight.dtype) if self.promotes else None,
            activation=self.activation,
            gate_first=self.gate_first,
            groups=_groups_of(module, x.shape[-1]),
        )


@dataclass(frozen=True)
class GatedRMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "gated_rms_norm"
    inputs = 2

    # The probe finds these out. The last is whether a wider weight widens the output.
    activation: str = "silu"
    gate_first: bool = False
    promotes: bool = False

    def variants(self, module: NormModule) -> Iterator[Swap]:
        for form in itertools.product(("silu", "sigmoid"), (False, True), (False, True)):
            yield GatedRMSNormSwap(*form)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)
        # Upstream reaches it through its table of activations.
        code.bind(F, "silu")

    def formula(self, module: NormModule, found: Recognition) -> Callable[..., Tensor]:
        return GatedNorm(self.activation, self.gate_first, self.promotes)

    def small_copy(self, module: NormModule) -> nn.Module:
        return probe_copy(module, {"weight": noise(_width_of(module))})

    def probe_inputs(self, module: NormModule) -> tuple[Tensor, ...]:
        return rows_of_every_scale(_width_of(module)), noise(1, 4, _width_of(module))

    def probe(self, module: NormModule, upstream: Forward) -> None:
        narrow = (x.bfloat16() for x in self.probe_inputs(module))
        super().probe(module, upstream)
        compare_forwards(self.small_copy(module), upstream, forward_with(self), *narrow)


@dataclass(frozen=True)
class LayerNormSwap(_NormSwap):
    kernel = "layer_norm"

    # Nemotron's returns the autocast dtype.
    follows_autocast: bool = False

    def formula(self, module: NormModule, found: Recognition) -> Norm:
        names, hooked = ("weight", "bias"), found.reader.is_hooked(module)
        return Norm(
            layer_norm,
            names,
            self.zero_centered,
            self.follows_autocast,
            self.promotes,
            hooked,
            self.widens,
            _with_amax(found, True),
        )
