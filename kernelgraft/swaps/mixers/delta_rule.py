"""The swap for a gated delta-rule layer. Its two helpers take a decay by head, or by channel as in KDA."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.fallbacks import unsupported_tensor
from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.records import note_fallback
from ...graft.swap import Forward, Part, Recognition
from ...kernels import gated_delta_rule
from ...kernels.ops.recurrence.layout import MAX_KEY_SIZE
from ...kernels.ops.recurrence.reference import reference
from ...kernels.runtime.torch_private import children_of
from .conv import CONVOLUTIONS, KERNEL
from .documents import STARTS, starts_among
from .mixer import PROBE_TAPS, MixerSwap, ProbeNorm, small_filters, with_starts

NAME = "causal_conv1d, gated_delta_rule"
# The layer's name in a decoder layer.
MIXER = "linear_attn"


def apply_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    tensors = q, k, v, g, beta, initial_state
    starts, normalize = starts_among(kwargs, v), use_qk_l2norm_in_kernel
    fallback = unsupported_tensor(*tensors)
    if fallback is None:
        output, state = gated_delta_rule(*tensors, normalize=normalize, document_starts=starts)
    else:
        note_fallback(KERNEL, fallback)
        scale = k.shape[3] ** -0.5
        output, state = reference(q, k, v, g, beta, None, initial_state, starts, scale, normalize, True)
    return output, state if output_final_state else None


def apply_rule_next(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    kwargs.pop(STARTS, None)
    return apply_rule(*args, **kwargs)


def _with_shared_key_heads(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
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
    size_limit = "head_k_dim", MAX_KEY_SIZE

    def absence(self, model: nn.Module) -> str | None:
        has_mixer = any(MIXER in children_of(module) for module in model.modules())
        return super().absence(model) if has_mixer else None

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        super().recognise(module, found)
        return _with_shared_key_heads

    def small_copy(self, module: nn.Module) -> nn.Module:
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
