"""The swap for attention with sinks. It takes the place of `eager` in Transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...graft.obstacles import SHARDING_PACKAGES, all_from, tensor_obstacle
from ...graft.probe import WIDTH, compare_forwards, noise, twin_of
from ...graft.rebind import helper_of, rebind
from ...graft.records import note_fallback
from ...kernels.ops.attention.api import sink_attention
from ...kernels.runtime.device import autocast_dtype
from ...patching.table import Forward, Swap

EAGER = "eager_attention_forward"
# Their hooks do not read the attention weights, unless `output_attentions` says so.
_BLIND_HOOKS = ("transformers.", "kernelgraft.", *SHARDING_PACKAGES)


def _wants_weights(module: Any, options: dict[str, Any]) -> bool:
    if options.get("output_attentions", getattr(module.config, "output_attentions", False)):
        return True
    return not all_from(_BLIND_HOOKS, module._forward_hooks.values())


def _obstacle(q: Tensor, key: Tensor, value: Tensor, sinks: Tensor, mask: Any) -> str | None:
    if key is not value or key.shape[1] != 1:
        return "its keys and values are not one shared head"
    usual = isinstance(mask, Tensor) and mask.shape[1:] == (1, q.shape[2], key.shape[2])
    if not usual or not mask.is_floating_point() or mask.requires_grad:
        return "its mask is not one additive constant for all heads"
    if autocast_dtype(q) is None and q.dtype != key.dtype:
        return "its queries and keys differ in dtype"
    return tensor_obstacle(q, key, sinks, mask)


def _replacement(eager: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, scaling: float,
        dropout: float = 0.0, **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        if dropout and module.training:
            reason: str | None = "it has attention dropout"
        elif _wants_weights(module, kwargs):
            reason = "its attention weights are asked for, or it has a hook"
        else:
            reason = _obstacle(query, key, value, module.sinks, attention_mask)
        if reason is not None:
            note_fallback(module, reason, harmless=True, switch=SinkAttentionSwap.switch)
            return eager(module, query, key, value, attention_mask, scaling, dropout, **kwargs)
        dtype = autocast_dtype(query) or query.dtype
        q, kv = query.transpose(1, 2).to(dtype), key.squeeze(1).to(dtype)
        return sink_attention(q, kv, module.sinks, attention_mask.squeeze(1), scaling), None

    return attend


@dataclass(frozen=True)
class SinkAttentionSwap(Swap):
    switch = "attention"
    kernel = "sink_attention"

    def build(self, upstream: Forward) -> Forward:
        return rebind(upstream, {EAGER: _replacement(helper_of(upstream, EAGER))})[0]

    def probe(self, module: Any, upstream: Forward) -> None:
        eager, heads = helper_of(upstream, EAGER), 3
        twin = twin_of(module, {"sinks": noise(heads)})
        vars(twin).update(num_key_value_groups=heads, config=None)
        mask = torch.where(noise(2, 1, 4, 6) > 0, torch.finfo(torch.float32).min, noise(2, 1, 4, 6))

        def output_of(attend: Forward) -> Forward:
            return lambda module, q, kv: attend(module, q, kv, kv, mask, scaling=0.3)[0]

        inputs = noise(2, heads, 4, WIDTH), noise(2, 1, 6, WIDTH)
        compare_forwards(twin, output_of(eager), output_of(_replacement(eager)), *inputs)
