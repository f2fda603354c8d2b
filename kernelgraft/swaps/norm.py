"""The swaps for RMSNorm, LayerNorm and gated RMSNorm."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graft.classes import upstream_class
from ..graft.code import UpstreamCode, is_written_in
from ..graft.fallbacks import Code, Unsupported
from ..graft.guard import Reader
from ..graft.libraries import deepspeed, hub, transformers
from ..graft.probe import WIDTH, compare_swap, noise, probe_copy, rows_of_every_scale
from ..graft.records import parent_of
from ..graft.swap import Forward, Recognition, Swap
from ..kernels import gated_rms_norm, layer_norm, rms_norm
from ..kernels.ops.norm.api import grouped_rms_norm, norm_with_amax
from ..kernels.runtime.device import autocast_dtype, has_kernels
from ..kernels.runtime.recompute import with_recipe
from ..kernels.runtime.torch_private import autocast_widens, children_of, parameters_of
from .children import SHARDING, interception, view_for_backward
from .leaf import LeafSwap
from .linear.fp8_limits import FP8, may_be_cast

# Which dtype a norm's output has when its input and its weight differ.
WIDER, INPUT, WEIGHT = "the wider one", "the input's", "the weight's"


class NormModule(nn.Module):
    """For annotations: upstream's norm. It has one of the two epsilons, and may lack the weight."""

    weight: Tensor
    eps: float
    variance_epsilon: float


def epsilon_of(norm: NormModule) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


@dataclass(eq=False)
class Norm:
    swap: "RMSNormSwap"
    # Whether the output takes the autocast dtype.
    follows_autocast: bool
    # Sharding's hooks release the weight after the call, so nothing may keep it for later.
    hooked: bool
    # Whether the output may be cast to fp8, which needs its amax.
    feeds_fp8: bool

    def __call__(self, module: NormModule, x: Tensor) -> Tensor:
        swap = self.swap
        parameters = [p for name in swap.parameters if (p := getattr(module, name, None)) is not None]
        dtype = autocast_dtype(x) if self.follows_autocast else None
        if swap.widens and not x.is_cpu and autocast_dtype(x):
            dtype = torch.float32
        if dtype is None and swap.output != INPUT and parameters and parameters[0].dtype != x.dtype:
            dtype = parameters[0].dtype
            dtype = dtype if swap.output == WEIGHT else torch.promote_types(x.dtype, dtype)
        options = {"eps": epsilon_of(module), "zero_centered": swap.zero_centered, "output_dtype": dtype}
        op: Callable[..., Tensor] = layer_norm if swap.subtracts_mean else rms_norm
        if not swap.subtracts_mean and (group_size := getattr(module, "group_size", None)):
            op = functools.partial(grouped_rms_norm, groups=x.shape[-1] // group_size)
        elif self.feeds_fp8 and has_kernels(x.device) and may_be_cast(x):
            op = functools.partial(norm_with_amax, subtracts_mean=swap.subtracts_mean)
        if self.hooked:
            return op(x, *parameters, **options)
        if swap.zero_centered and parameters:
            parameters[0] = view_for_backward(parameters[0])
        return with_recipe(op, x, *parameters, **options)


def _only_matmuls_read(norm: nn.Module, reader: Reader) -> bool:
    """Whether the layer still hands the norm's output to linear layers, under the same autocast."""
    layer = parent_of(norm)
    if layer is None:
        return False
    blocks = [reader.attribute(layer, name) for name, child in layer.named_children() if children_of(child)]
    children = [child for block in blocks for child in reader.children(block).values() if child is not None]
    if any(interception(module, reader, (*SHARDING, transformers.HOOKS)) for module in (*blocks, *children)):
        return False
    forwards = [reader.attribute(upstream_class(module), "forward") for module in (layer, *blocks)]
    upstreams = all(is_written_in(forward, "transformers.", hub.PACKAGE) for forward in forwards)
    return upstreams and not reader.result(lambda held: "forward" in held.__dict__, layer)


def _width_of(norm: NormModule) -> int:
    """The norm's real width, which a probe keeps, since a norm may split its rows into groups."""
    weight = parameters_of(norm).get("weight")
    shape = getattr(norm, "normalized_shape", (WIDTH,)) if weight is None else deepspeed.whole_shape(weight)
    if len(shape) != 1:
        raise Unsupported(Code.SIZE, "it normalizes over several dimensions")
    return int(shape[0])


class _GpuAutocast(TorchFunctionMode):
    """Makes the CPU's autocast do to PyTorch's norms what a GPU's would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        widens = name in ("layer_norm", "rms_norm") and autocast_widens(name)
        return result.float() if widens and torch.is_autocast_enabled("cpu") else result


@dataclass(frozen=True)
class RMSNormSwap(LeafSwap):
    switch = kernel = "norm"
    name = "rms_norm"
    subtracts_mean: ClassVar[bool] = False
    # What the op takes after the input, as far as the module has them.
    parameters: ClassVar[tuple[str, ...]] = ("weight",)

    # Found by the probe: whether the gain is 1 + weight, the output's dtype, and whether a GPU's autocast
    # makes that float32, as it does for PyTorch's own norms.
    zero_centered: bool = False
    output: str = WIDER
    widens: bool = False
    # Two hints that no probe of a norm can give, and by which the output takes the autocast dtype. The first
    # is upstream's own behavior, as in Nemotron. The second spares each matmul a cast and a saved copy.
    follows_autocast: bool = False
    feeds_only_matmuls: bool = False

    def variants(self, module: NormModule) -> Iterator[Swap]:
        with torch.autocast("cpu", torch.bfloat16), _GpuAutocast():
            y = self.small_copy(module).bfloat16().forward(noise(1, 2, _width_of(module)).bfloat16())
        widens = y.dtype == torch.float32
        for output, zero_centered in itertools.product((WIDER, INPUT, WEIGHT), (False, True)):
            yield dataclasses.replace(self, zero_centered=zero_centered, output=output, widens=widens)

    def formula(self, module: NormModule, found: Recognition) -> Norm:
        reader, eager = found.reader, not torch.compiler.is_compiling()
        follows_autocast = self.follows_autocast or (
            self.feeds_only_matmuls
            and eager
            # In a 16-bit model the output has that dtype anyway, and the guard need not watch the layer.
            and reader.parameter_kind(module, "weight")[1] == torch.float32
            and not reader.is_hooked(module, besides=SHARDING)
            and _only_matmuls_read(module, reader)
        )
        feeds_fp8 = eager and any(swap.kernel == FP8 for swap in found.swaps)
        return Norm(self, follows_autocast, reader.is_hooked(module), feeds_fp8)

    def small_copy(self, module: NormModule) -> nn.Module:
        width = _width_of(module)
        return probe_copy(
            module, {name: noise(width) for name in ("weight", "bias") if hasattr(module, name)}
        )

    def probe_inputs(self, module: NormModule) -> tuple[Tensor, ...]:
        return (rows_of_every_scale(_width_of(module)),)

    def probe(self, module: NormModule, upstream: Forward) -> None:
        super().probe(module, upstream)
        x = noise(1, 2, _width_of(module))
        compare_swap(self.small_copy(module), upstream, self, x.bfloat16())
        compare_swap(self.small_copy(module).bfloat16(), upstream, self, x.bfloat16())
        # PyTorch's own norms refuse this pair.
        with contextlib.suppress(RuntimeError):
            compare_swap(self.small_copy(module).bfloat16(), upstream, self, x)


@dataclass(frozen=True)
class LayerNormSwap(RMSNormSwap):
    name = "layer_norm"
    subtracts_mean = True
    parameters = ("weight", "bias")

    def variants(self, module: NormModule) -> Iterator[Swap]:
        yield from super().variants(module)
        # T5's is an RMSNorm in all but its name.
        yield from RMSNormSwap().variants(module)


def _gated_norm(swap: "GatedRMSNormSwap", module: NormModule, x: Tensor, gate: Tensor) -> Tensor:
    weight, group_size = module.weight, getattr(module, "group_size", None)
    return gated_rms_norm(
        x,
        gate,
        weight,
        epsilon_of(module),
        output_dtype=torch.promote_types(x.dtype, weight.dtype) if swap.promotes else None,
        activation=swap.activation,
        gate_first=swap.gate_first,
        groups=x.shape[-1] // group_size if group_size else getattr(module, "n_groups", 1),
    )


@dataclass(frozen=True)
class GatedRMSNormSwap(LeafSwap):
    switch = "norm"
    kernel = "gated_rms_norm"
    inputs = 2

    # Found by the probe. The last is whether a wider weight widens the output.
    activation: str = "silu"
    gate_first: bool = False
    promotes: bool = False

    def variants(self, module: NormModule) -> Iterator[Swap]:
        for options in itertools.product(("silu", "sigmoid"), (False, True), (False, True)):
            yield GatedRMSNormSwap(*options)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)
        # Upstream reaches it through its table of activations.
        code.bind(F, "silu")

    def formula(self, module: NormModule, found: Recognition) -> Callable[..., Tensor]:
        return functools.partial(_gated_norm, self)

    def small_copy(self, module: NormModule) -> nn.Module:
        return probe_copy(module, {"weight": noise(_width_of(module))})

    def probe_inputs(self, module: NormModule) -> tuple[Tensor, ...]:
        return rows_of_every_scale(_width_of(module)), noise(1, 4, _width_of(module))

    def probe(self, module: NormModule, upstream: Forward) -> None:
        narrow = (x.bfloat16() for x in self.probe_inputs(module))
        super().probe(module, upstream)
        compare_swap(self.small_copy(module), upstream, self, *narrow)
