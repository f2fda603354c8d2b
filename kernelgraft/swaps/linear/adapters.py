"""The swap that fuses PEFT's LoRA layers.

It sits on their parent and looks at each call, so PEFT may come before or after the patch, and its own
layers are never changed.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ...graft import probe
from ...graft.records import note_fallback
from ...kernels.ops.linear.group import linear_group
from ...kernels.ops.linear.passes import Linear
from ...patching.table import Forward, Mismatch, Swap
from .layers import (
    AdaptedShadow,
    Unfusable,
    as_operand,
    call_with_shadows,
    check_unwatched,
    plain_parameters,
)

PEFT_LORA = "peft.tuners.lora."
PEFT_LINEAR = "peft.tuners.lora.layer", "Linear"
SWITCH = "lora"


def _is_lora(child: Any) -> bool:
    return type(child).__module__.startswith(PEFT_LORA)


def _fused(layer: Any, call: Forward) -> AdaptedShadow | None:
    """None where PEFT has no adapter to apply."""
    if (type(layer).__module__, type(layer).__name__) != PEFT_LINEAR:
        raise Unfusable(f"an adapter is a {type(layer).__module__}.{type(layer).__name__}")
    parts = layer._modules
    names = [name for name in layer.active_adapters if name in parts["lora_A"]._modules]
    if not names or layer.disable_adapters or layer.merged:
        return None
    if len(names) > 1:
        raise Unfusable("several adapters are active")
    (name,) = names
    if name in layer.lora_variant:
        raise Unfusable(f"an adapter is a variant of LoRA ({type(layer.lora_variant[name]).__name__})")
    base, dropout = parts["base_layer"], parts["lora_dropout"]._modules[name]
    lora_a, lora_b, scale = (
        parts["lora_A"]._modules[name],
        parts["lora_B"]._modules[name],
        layer.scaling[name],
    )
    (a, a_bias), (b, b_bias) = plain_parameters(lora_a), plain_parameters(lora_b)
    if a_bias is not None or b_bias is not None or isinstance(scale, Tensor):
        raise Unfusable("an adapter has a bias, or a tensor as its scale")
    linear = Linear(*plain_parameters(base), a, b)
    check_unwatched(layer, base, lora_a, lora_b, dropout)
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    return AdaptedShadow(layer, call, linear, scale, None if idle else dropout)


def _call(parent: nn.Module, shadow: AdaptedShadow, *args: Any, **kwargs: Any) -> Tensor:
    layer, layers, dropped = shadow._module, [shadow.linear], None
    try:
        if kwargs or len(args) != 1:
            raise Unfusable("an adapter was called with other arguments than usual")
        x = as_operand(args[0], layers)
    except Unfusable as reason:
        note_fallback(parent, str(reason), harmless=True, switch=SWITCH)
        return layer(*args, **kwargs)
    if shadow.dropout is not None:
        # The cast is PEFT's too: which elements are dropped depends on the dtype.
        dropped = shadow.dropout(layer._cast_input_dtype(args[0], shadow.linear.lora_a.dtype)).to(x.dtype)  # type: ignore[union-attr]
    return linear_group(x, layers, shadow.scale, adapter_input=dropped)[0]


_verdicts: dict[Forward, str | None] = {}


def _check_formula(layer: Any) -> None:
    """Compare with PEFT's forward, once. This may be inside a checkpointed layer, which must see nothing."""
    forward = type(layer).forward
    if forward not in _verdicts:
        try:
            with _disable_current_modes(), probe.isolated(), torch.no_grad():
                _compare(layer)
        except Mismatch as mismatch:
            _verdicts[forward] = f"PEFT's layer was probed, and {mismatch}"
        except Exception as error:
            _verdicts[forward] = f"PEFT's layer could not be probed ({type(error).__name__}: {error})"
        else:
            _verdicts[forward] = None
    if _verdicts[forward] is not None:
        raise Unfusable(_verdicts[forward])


def _compare(layer: Any) -> None:
    name, rank = layer.active_adapters[0], 3
    a, b = (probe.bare(nn.Linear, {"weight": probe.noise(*s), "bias": None}) for s in ((rank, 8), (5, rank)))
    parts = {"lora_A": a, "lora_B": b, "lora_dropout": nn.Softsign()}
    children: dict[str, nn.Module] = {part: nn.ModuleDict({name: child}) for part, child in parts.items()}
    twin = probe.twin_of(layer, children={"base_layer": probe.small_linear(8, 5), **children})
    vars(twin).update(scaling={name: 0.7}, lora_variant={}, _disable_adapters=False, merged_adapters=[])
    x, ours = probe.noise(2, 8), _fused(twin, functools.partial(_call, twin))
    if ours is None or not torch.allclose(ours(x), twin.forward(x), probe.TOLERANCE, probe.TOLERANCE):
        raise Mismatch("it computes another formula than the fused one")


@dataclass(frozen=True)
class LoRASwap(Swap):
    """For any module whose forward calls its linear children. List it after the module's other swaps."""

    switch = SWITCH
    kernel = "fused LoRA"

    def has_work(self, module: nn.Module) -> bool:
        return any(_is_lora(child) for child in module._modules.values())

    def expected_in(self, model: nn.Module) -> bool:
        return False

    def build(self, upstream: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # The compiler fuses an adapter by itself.
            if torch.compiler.is_compiling():
                return upstream(module, *args, **kwargs)
            shadows, call = {}, functools.partial(_call, module)
            for name, child in module._modules.items():
                if _is_lora(child):
                    try:
                        shadow = _fused(child, call)
                        if shadow is not None:
                            _check_formula(child)
                            shadows[name] = shadow
                    except Unfusable as reason:
                        note_fallback(module, str(reason), harmless=True, switch=SWITCH)
            if not shadows:
                return upstream(module, *args, **kwargs)
            return call_with_shadows(shadows, upstream, module, *args, **kwargs)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        """The parent's formula is not touched. PEFT's is probed when an adapter is first met."""
