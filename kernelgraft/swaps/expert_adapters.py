"""The swap for LoRA on experts. PEFT's wrapper would add a delta to every expert's weights at each call.

It sits on the experts' parent, and calls the experts past the wrapper, with the adapters beside the weights.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft import probe
from ..graft.classes import hiding_forward, recognise_child, upstream_class
from ..graft.code import UpstreamCode, has_stock_forward
from ..graft.fallbacks import Code, Unsupported, quiet
from ..graft.guard import Reader
from ..graft.libraries import peft
from ..graft.proxy import Proxy
from ..graft.rebind import names_used_by
from ..graft.records import note_fallback
from ..graft.swap import Forward, KernelSwap, Part, Recognition
from ..kernels.runtime.torch_private import COMPILED_CALL
from .children import interception
from .experts import AdaptedWeight, ExpertsSwap, holds_experts, parameter_names, stored
from .linear.adapters import WithChildren


def _children_with_experts(module: nn.Module, reader: Reader) -> dict[str, nn.Module]:
    if reader.child(module, "base_layer") is not None:
        return {}
    return {name: child for name, child in reader.children(module).items() if holds_experts(child, reader)}


def is_parent_of_experts(module: nn.Module) -> bool:
    return bool(_children_with_experts(module, Reader()))


def adapted_experts(module: nn.Module, reader: Reader) -> dict[str, nn.Module]:
    """The children that are PEFT's wrappers around experts."""
    children = _children_with_experts(module, reader).items()
    return {name: child for name, child in children if peft.wrappers_around(child, reader)[0]}


@dataclass(eq=False)
class AdaptedExperts:
    wrapper: nn.Module
    experts: nn.Module
    # The experts' own, as it is recognised now.
    forward: Forward
    # By the parameter's name.
    adapters: dict[str, peft.StackedAdapter]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        weights = {
            name: AdaptedWeight(stored(self.experts, name), *stacked.factors(), stacked.adapter.scale)
            for name, stacked in self.adapters.items()
        }
        try:
            return self.forward(Proxy(self.experts, **weights), *args, **kwargs)
        except Unsupported as fallback:
            note_fallback(ExpertAdaptersSwap.kernel, quiet(fallback.code, fallback.cause))
        return self.wrapper(*args, **kwargs)


def _forward_of(experts: nn.Module, reader: Reader) -> Forward:
    reader.attribute(type(experts), "forward")
    # A new attribute may hide a method.
    reader.result(vars(experts).__len__)
    found = recognise_child(experts, ExpertsSwap, reader)
    if hiding_forward(experts) is not None:
        raise quiet(Code.REPLACED, "the forward of its experts has been replaced")
    return found.forward


def _recognise(child: nn.Module, reader: Reader) -> AdaptedExperts:
    wrappers, experts = peft.wrappers_around(child, reader)
    for module in (*wrappers, experts):
        replaced = [reader.own(module, name) for name in (*peft.WRAPPER_METHODS, COMPILED_CALL)]
        if interception(module, reader) or any(each is not None for each in replaced):
            raise quiet(
                Code.HOOK,
                "its experts or their adapters have a hook, or are sharded or offloaded on their own",
            )
    adapters: dict[str, peft.StackedAdapter] = {}
    for wrapper in wrappers:
        name, stacked = peft.stacked_adapter(wrapper, reader)
        _check_peft(wrapper, reader)
        if stacked is None:
            continue
        if name in adapters:
            raise quiet(Code.ADAPTER, "several adapters are active; only one at a time is fused")
        if name not in parameter_names(experts)[:2]:
            raise quiet(Code.ADAPTER, f"its {name} has an adapter, and is no weight of its experts")
        adapters[name] = stacked
    if not adapters:
        raise quiet(
            Code.ADAPTER, "its adapters are merged, disabled or not active, so the experts run without them"
        )
    return AdaptedExperts(child, experts, _forward_of(experts, reader), adapters)


@dataclass(frozen=True)
class ExpertAdaptersSwap(KernelSwap):
    switch = "lora"
    kernel = "grouped LoRA"
    compiles = False
    displaces_hub = False

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        """The forward runs as it is."""

    def has_work(self, module: nn.Module) -> bool:
        return bool(adapted_experts(module, Reader()))

    def recognise(self, module: nn.Module, found: Recognition) -> Part | None:
        calls = {}
        for name, child in adapted_experts(module, found.reader).items():
            # A method would get the module itself, and not our proxy.
            if name not in names_used_by(upstream_class(module).forward):
                raise quiet(Code.FORMULA, "its forward leaves the call of its experts to other code")
            calls[name] = Proxy(child, _recognise(child, found.reader))
        return WithChildren(calls) if calls else None


def _check_peft(wrapper: Any, reader: Reader) -> None:
    cls = type(wrapper)
    if not has_stock_forward(cls, reader):
        raise quiet(Code.REPLACED, "the forward of PEFT's wrapper has been replaced")
    a_is_last = peft.a_is_last(wrapper, reader)
    key = a_is_last, *(reader.attribute(cls, name) for name in peft.WRAPPER_METHODS)
    probe.check_once(key, "PEFT's wrapper", functools.partial(_both_results, wrapper, a_is_last))


class _ShowsItsWeight(nn.Module):
    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def _both_results(wrapper: nn.Module, a_is_last: bool) -> tuple[list[Tensor], list[Tensor]]:
    experts, rank, inputs, outputs = 3, 2, 8, 5
    weight = probe.noise(experts, outputs, inputs) if a_is_last else probe.noise(experts, inputs, outputs)
    base, widths = probe.bare(_ShowsItsWeight, {"weight": weight}), (inputs, experts * rank, outputs)
    small, adapter = peft.small_layer(
        wrapper, base, widths, nn.Identity(), parameter_name="weight", num_experts=experts
    )
    delta = adapter.scale * torch.matmul(*peft.StackedAdapter(adapter, experts, a_is_last).factors())
    return [small.forward(torch.ones(())) - weight], [delta]
