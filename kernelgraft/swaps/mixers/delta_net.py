"""The swap for a gated delta-rule layer."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.swap import Forward, Part, Recognition
from ...kernels.runtime.torch_private import children_of
from ..modules import DeltaNetModule
from .conv import CONVOLUTIONS
from .delta_rule import NAME, apply_rule, apply_rule_next, check_key_size
from .mixer import PROBE_TAPS, MixerSwap, ProbeNorm, small_filters, with_starts

# Its name in a decoder layer.
MIXER = "linear_attn"


def _with_shared_key_heads(inner: Forward, module: DeltaNetModule, /, *args: Any, **kwargs: Any) -> Any:
    # Some releases repeat the key heads when they see fewer than value heads. Our kernels share them.
    proxy: Any = Proxy(module, num_k_heads=module.num_v_heads)
    return with_starts(inner, proxy, *args, **kwargs)


@dataclass(frozen=True)
class DeltaNetSwap(MixerSwap):
    name = NAME
    helpers = CONVOLUTIONS | {
        "torch_chunk_gated_delta_rule": apply_rule,
        "torch_recurrent_gated_delta_rule": apply_rule_next,
    }

    def absence(self, model: nn.Module) -> str | None:
        has_mixer = any(MIXER in children_of(module) for module in model.modules())
        return super().absence(model) if has_mixer else None

    def check_sizes(self, module: DeltaNetModule) -> None:
        check_key_size(module.head_k_dim)

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        super().recognise(module, found)
        return _with_shared_key_heads

    def small_copy(self, module: DeltaNetModule) -> nn.Module:
        size, key_heads, heads = 4, 2, 4
        keys, values = key_heads * size, heads * size
        channels = 2 * keys + values
        outputs = {
            "qkvz": channels + values,
            "ba": 2 * heads,
            "qkv": channels,
            "z": values,
            "b": heads,
            "a": heads,
        }
        children = {
            name: small_linear(WIDTH, outputs[name.removeprefix("in_proj_")])
            for name in children_of(module)
            if name.startswith("in_proj_")
        }
        children["conv1d"] = small_filters(channels)
        children |= {"out_proj": small_linear(values, WIDTH), "norm": ProbeNorm()}
        small = probe_copy(module, {"dt_bias": noise(heads), "A_log": noise(heads) - 1}, children)
        vars(small).update(num_k_heads=key_heads, num_v_heads=heads, head_k_dim=size, head_v_dim=size)
        vars(small).update(key_dim=keys, value_dim=values, conv_dim=channels, conv_kernel_size=PROBE_TAPS)
        return small
