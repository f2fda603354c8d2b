"""The swap for attention with sinks. It takes the place of `eager` in Transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Severity, Unsupported, quiet, unsupported_tensor
from ...graft.libraries import transformers
from ...graft.probe import WIDTH, compare_forwards, noise, probe_copy
from ...graft.rebind import helper_of, rebind
from ...graft.records import note_fallback
from ...graft.swap import Forward, KernelSwap, Recognition
from ...kernels.ops.sink_attention.api import sink_attention
from ...kernels.runtime.device import autocast_dtype
from ..children import SHARDING

EAGER = "eager_attention_forward"
HAS_DROPOUT = "it has attention dropout"


class SinkAttentionModule(nn.Module):
    """For annotations: upstream's attention."""

    config: Any
    sinks: Tensor


def _unsupported(q: Tensor, key: Tensor, value: Tensor, sinks: Tensor, mask: Any) -> Unsupported | None:
    if key is not value or key.shape[1] != 1:
        return quiet(Code.MODULE, "its keys and values are not one shared head")
    usual = isinstance(mask, Tensor) and mask.shape[1:] == (1, q.shape[2], key.shape[2])
    if not usual or not mask.is_floating_point() or mask.requires_grad:
        return quiet(Code.MASK, "its mask is not one additive constant for all heads")
    if autocast_dtype(q) is None and q.dtype != key.dtype:
        return quiet(Code.DTYPE, "its queries and keys differ in dtype")
    fallback = unsupported_tensor(q, key, sinks, mask)
    return None if fallback is None else fallback.with_severity(Severity.QUIET)


def _replacement(eager: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: SinkAttentionModule,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        scaling: float,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        sinks = module.sinks
        if dropout and module.training:
            fallback: Unsupported | None = quiet(Code.DROPOUT, HAS_DROPOUT)
        elif kwargs.get("output_attentions", getattr(module.config, "output_attentions", False)):
            fallback = quiet(Code.RECORDED_OUTPUTS, "its attention weights are asked for")
        else:
            fallback = _unsupported(query, key, value, sinks, attention_mask)
        if fallback is not None:
            note_fallback(SinkAttentionSwap.kernel, fallback)
            return eager(module, query, key, value, attention_mask, scaling, dropout, **kwargs)
        dtype = autocast_dtype(query) or query.dtype
        q, kv = query.transpose(1, 2).to(dtype), key.squeeze(1).to(dtype)
        return sink_attention(q, kv, sinks, attention_mask.squeeze(1), scaling), None

    return attend


@dataclass(frozen=True)
class SinkAttentionSwap(KernelSwap):
    switch = "attention"
    kernel = "sink_attention"

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(helper_of(upstream, EAGER), given_keywords=True)
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return rebind(forward, {EAGER: _replacement(helper_of(forward, EAGER))})

    def recognise(self, module: SinkAttentionModule, found: Recognition) -> None:
        reader = found.reader
        chosen = reader.attribute(reader.attribute(module, "config"), "_attn_implementation")
        if chosen not in (None, "eager"):
            raise quiet(Code.IMPLEMENTATION, f"the model was set to attn_implementation={chosen!r}")
        if reader.attribute(module, "attention_dropout") and reader.attribute(module, "training"):
            raise quiet(Code.DROPOUT, HAS_DROPOUT)
        if reader.is_hooked(module, besides=(*SHARDING, transformers.HOOKS)):
            raise quiet(Code.HOOK, "it has a hook, which may read the attention weights")

    def probe(self, module: SinkAttentionModule, upstream: Forward) -> None:
        eager, heads = helper_of(upstream, EAGER), 3
        small = probe_copy(module, {"sinks": noise(heads)}, num_key_value_groups=heads, config=None)
        mask = torch.where(noise(2, 1, 4, 6) > 0, torch.finfo(torch.float32).min, noise(2, 1, 4, 6))

        def output_of(attend: Forward) -> Forward:
            return lambda module, q, kv: attend(module, q, kv, kv, mask, scaling=0.3)[0]

        inputs = noise(2, heads, 4, WIDTH), noise(2, 1, 6, WIDTH)
        compare_forwards(small, output_of(eager), output_of(_replacement(eager)), *inputs)
