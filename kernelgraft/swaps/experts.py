"""The swap for a block of experts. It takes the place of `grouped_mm` in Transformers' experts interface."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graft.code import REPLACED_AFTER, UpstreamCode
from ..graft.fallbacks import Code, Severity, Unsupported, quiet, unsupported_tensor, warning
from ..graft.guard import Reader
from ..graft.libraries import bitsandbytes, peft
from ..graft.probe import WIDTH, compare_swap, noise, probe_copy, rows_of_every_scale
from ..graft.proxy import Proxy
from ..graft.rebind import helper_of, rebind
from ..graft.records import note_fallback
from ..graft.swap import Forward, KernelSwap, Part, Recognition, Swap
from ..kernels.ops.experts.api import gated_experts, ungated_experts
from ..kernels.ops.linear.four_bit import FourBit
from ..kernels.ops.linear.parts import GatedMLP, Linear, LoRA
from ..kernels.ops.linear.weights import Dense, Weight
from ..kernels.ops.swiglu import HALVES, PAIRS
from ..kernels.runtime.device import KERNEL_DTYPES, SLOW_DOTS, autocast_dtype, has_slow_dots
from ..kernels.runtime.torch_private import children_of, parameters_of
from .gating import Gating, gatings_of
from .linear.four_bit import four_bit

INTERFACE, CHOICE = "experts_interface", "_experts_implementation"
# Transformers' defaults. Whoever chooses another implementation keeps it.
REPLACED = ("grouped_mm", "auto")
# `generate` chooses this one while it decodes. It would dequantise every expert for each token.
BATCHED = "batched_mm"


class ExpertsModule(nn.Module):
    """For annotations: experts in Transformers' interface."""

    config: Any
    has_gate: bool
    is_transposed: bool
    act_fn: nn.Module
    down_proj: Tensor


def parameter_names(module: nn.Module) -> list[str]:
    """The names of the two weights, and then of any biases."""
    names = ["gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"]
    return [*names, *(f"{name}_bias" for name in names)] if getattr(module, "has_bias", False) else names


def is_dense(module: nn.Module | None) -> bool:
    """Whether it looks like Llama 4's experts: outside the interface, gated, transposed and unbiased."""
    if module is None or "has_gate" in vars(module):
        return False
    return parameters_of(module).keys() == {"gate_up_proj", "down_proj"}


def holds_experts(module: nn.Module | None, reader: Reader) -> bool:
    """Whether it is a block of experts that we may swap, or PEFT's wrapper around one."""
    inner = peft.wrappers_around(module, reader)[1]
    return inner is not None and bool(stacks_of(inner))


def stacks_of(module: nn.Module) -> list[str]:
    """The names of its two weights if it is a block of experts that we may swap, and otherwise none."""
    return parameter_names(module)[:2] if "has_gate" in vars(module) or is_dense(module) else []


def is_in_4_bits(module: nn.Module) -> bool:
    return any(bitsandbytes.packed(module, name) for name in stacks_of(module))


def plain_bytes(model: nn.Module) -> int:
    """The size of those weights of its experts that are not quantised."""
    stacks = [parameters_of(module).get(name) for module in model.modules() for name in stacks_of(module)]
    return sum(x.numel() * x.itemsize for x in stacks if x is not None and not bitsandbytes.is_4bit_weight(x))


class Quantised(NamedTuple):
    """Stands for a parameter in 4 bits, which reading it would dequantise to `dtype`."""

    weight: FourBit
    dtype: torch.dtype


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Call it in a graph break, since the kernels that read 4-bit weights are no custom ops."""
    return function(*args)


def stored(module: nn.Module, name: str) -> Any:
    """The parameter as the op takes it. PEFT computes a weight each time that it is read."""
    if type(module) is Proxy and name in vars(module):
        return vars(module)[name]
    if (packed := bitsandbytes.packed(module, name)) is None:
        return getattr(module, name)
    return Quantised(_uncompiled(four_bit, *packed), parameters_of(module).get(name, packed[1]).dtype)


class AdaptedWeight(NamedTuple):
    """Stands for the parameter weight + scale · left · right. Code that takes it for a tensor fails."""

    weight: Tensor | Quantised
    left: Tensor
    right: Tensor
    scale: float


def _layer(module: ExpertsModule, matrices: Any, bias: Tensor | None = None) -> Linear:
    adapter, is_transposed = None, getattr(module, "is_transposed", True)
    if isinstance(matrices, AdaptedWeight):
        matrices, left, right, scale = matrices
        adapter = LoRA(left.mT, right.mT, scale) if is_transposed else LoRA(right, left, scale)
    # Only views are saved. ZeRO-3 may empty a parameter between its recomputation and its backward pass.
    if isinstance(matrices, Quantised):
        weight: Weight = matrices.weight.mT if is_transposed else matrices.weight
    else:
        weight = Dense(matrices.mT if is_transposed else matrices.view_as(matrices))
    return Linear(weight, None if bias is None else bias.view_as(bias), adapter)


def _parts_of(parameter: Any) -> tuple[Any, ...]:
    """The weight, and then any factors of its adapter."""
    return parameter[:3] if isinstance(parameter, AdaptedWeight) else (parameter,)


def unsupported_in(parameters: list[Any]) -> Unsupported | None:
    """Why the op cannot take what `stored` gave, if it cannot."""
    parts = [x for parameter in parameters for x in _parts_of(parameter)]
    for weight, dtype in (x for x in parts if isinstance(x, Quantised)):
        if dtype not in KERNEL_DTYPES:
            return Unsupported(Code.DTYPE, f"it was given {dtype}")
        if weight.shape[-1] % weight.block:
            return quiet(Code.WEIGHT_FORMAT, f"a 4-bit weight's rows are no whole blocks of {weight.block}")
    return unsupported_tensor(*[x for x in parts if not isinstance(x, Quantised)])


def _is_on_slow_dots(module: ExpertsModule) -> bool:
    # Reading a weight by name may compute it, but DataParallel's replicas list no parameters.
    weight = next(module.parameters(), None)
    return has_slow_dots((module.down_proj if weight is None else weight).device)


@dataclass(frozen=True)
class ExpertsSwap(KernelSwap):
    """Runs all experts in grouped matmuls. Those without a gate call their own activation."""

    switch = "experts"
    kernel = "grouped experts"

    gating: Gating | None = None

    def variants(self, module: ExpertsModule) -> Iterator[Swap]:
        if not hasattr(module, "has_gate"):
            raise Unsupported(Code.FORMULA, "it does not use Transformers' experts interface")
        if not module.has_gate:
            yield self
            return
        for packing in (HALVES, PAIRS):
            yield from map(ExpertsSwap, gatings_of(module, packing))

    def absence(self, model: nn.Module) -> str | None:
        blocks = [children_of(module).get("experts") for module in model.modules()]
        names = sorted({type(block).__name__ for block in blocks if block is not None})
        if not names:
            return None
        return (
            f"its experts are {', '.join(names)}, as those of a quantised checkpoint or of remote code are; "
            "load plain weights into Transformers' own class, or pass experts=False"
        )

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)
        for name in (*REPLACED, BATCHED):
            code.add(helper_of(upstream, INTERFACE).get(name))

    def recognise(self, module: ExpertsModule, found: Recognition) -> Part | None:
        reader = found.reader
        chosen = reader.attribute(reader.attribute(module, "config"), CHOICE)
        if chosen not in REPLACED and not (chosen == BATCHED and reader.result(is_in_4_bits, module)):
            raise Unsupported(Code.IMPLEMENTATION, f"the model was set to experts_implementation={chosen!r}")
        if reader.attribute(module, "has_post_expert_norm"):
            raise Unsupported(Code.MODULE, "its experts have a norm")
        self.check_can_run(module, reader)
        return None

    def check_can_run(self, module: ExpertsModule, reader: Reader) -> None:
        # Through the guard, since a model is often patched before it is moved.
        if reader.result(_is_on_slow_dots, module):
            raise warning(Code.HARDWARE, SLOW_DOTS, "pass experts=False to silence this")
        if self.gating is not None:
            self.gating.check(module, reader)

    def detail(self, module: ExpertsModule) -> str:
        return "in 4 bits" if is_in_4_bits(module) else ""

    def fallback_for_call(
        self, fallback: Unsupported, module: ExpertsModule, given: Mapping[str, Any]
    ) -> Unsupported:
        # `generate` chooses another implementation while it decodes.
        return fallback if torch.is_grad_enabled() else fallback.with_severity(Severity.QUIET)

    def fall_back(self, fallback: Unsupported, parameters: list[Any]) -> None:
        """Count the call. Upstream cannot take adapted weights, so whoever gave them must call PEFT."""
        if any(isinstance(each, AdaptedWeight) for each in parameters):
            raise fallback
        note_fallback(self.kernel, fallback)

    def run(
        self, module: ExpertsModule, x: Tensor, choices: Tensor, weights: Tensor, parameters: list[Any]
    ) -> Tensor:
        if torch.compiler.is_compiling() and any(isinstance(each, Quantised) for each in parameters):
            return _uncompiled(self.run, module, x, choices, weights, parameters)
        up, down = _layer(module, *parameters[::2]), _layer(module, *parameters[1::2])
        tokens = x.to(autocast_dtype(x) or _parts_of(parameters[0])[0].dtype)
        if self.gating is None:
            return ungated_experts(tokens, choices, weights, up, module.act_fn, down).to(x.dtype)
        mlp = GatedMLP(up, None, down, self.gating.read(module))
        return gated_experts(tokens, choices, weights, mlp).to(x.dtype)

    def rebound(self, forward: Forward) -> Forward:
        shared = helper_of(forward, INTERFACE)
        probed = {name: shared[name] for name in (*REPLACED, BATCHED) if name in shared}

        def experts(
            module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
        ) -> Tensor:
            parameters = [stored(module, name) for name in parameter_names(module)]
            fallback = unsupported_in([hidden_states, top_k_weights, *parameters])
            chosen = getattr(module.config, CHOICE)
            theirs = shared[chosen]
            if theirs is not probed.get(chosen):
                fallback = warning(Code.REPLACED, REPLACED_AFTER.format(f"the experts' {chosen} function"))
            if fallback is None:
                return self.run(module, hidden_states, top_k_index, top_k_weights, parameters)
            self.fall_back(fallback, parameters)
            return theirs(module, hidden_states, top_k_index, top_k_weights)

        # An interface's own entries hide the shared ones, and no other model sees them.
        own = copy.deepcopy(shared)
        for name in (*REPLACED, BATCHED):
            own[name] = experts
        return rebind(forward, {INTERFACE: own})

    def probe(self, module: ExpertsModule, upstream: Forward) -> None:
        outputs = WIDTH * (1 + module.has_gate)
        inner = noise(3, outputs, WIDTH) / 4
        values = inner.mT.contiguous() if module.is_transposed else inner, noise(3, WIDTH, WIDTH)
        biases = noise(3, outputs) / 4, noise(3, WIDTH)
        small = probe_copy(
            module,
            dict(zip(parameter_names(module), (*values, *biases), strict=False)),
            {name: probe_copy(child) for name, child in module.named_children() if name == "act_fn"},
        )
        if self.gating is not None:
            self.gating.compare_activation(module)
            self.gating.check_reads_no_other_setting(module, getattr(type(module), "_apply_gate", None))
            vars(small).update(self.gating.probe_settings())
        config = SimpleNamespace(**{CHOICE: "grouped_mm"})
        vars(small).update(config=config, num_experts=3)
        choices = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0]])
        compare_swap(small, upstream, self, rows_of_every_scale(WIDTH)[0], choices, noise(4, 2))
