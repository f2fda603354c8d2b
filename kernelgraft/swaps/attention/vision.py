"""The swap for a vision tower's attention, which takes all images end to end and loops over them.

Upstream's forward is told that the tokens are one image, so it calls its attention function once, and reads
no lengths from the device. That function is ours, and knows the real boundaries.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import forward_parameters, upstream_class
from ...graft.code import UpstreamCode, is_written_in
from ...graft.fallbacks import Code, Unsupported, quiet, unsupported_tensor
from ...graft.libraries import transformers
from ...graft.probe import compare, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.rebind import helper_of
from ...graft.recognition import forward_with
from ...graft.records import note_fallback, running
from ...graft.swap import Forward, KernelSwap, Part, Recognition
from ...kernels.ops.attention.api import MAX_HEAD_SIZE, packed_attention
from ...kernels.runtime import device as hardware
from ...kernels.runtime.device import autocast_dtype
from ...kernels.runtime.torch_private import children_of
from ..children import linear_children
from .interface import INTERFACE, redirected

BOUNDARIES = "cu_seqlens"
# The keyword that the forward passes on to our function.
_SEEN_BY = "_kernelgraft_seen_by"


def packs_images(module: nn.Module) -> bool:
    return forward_parameters(module)[1:2] == (BOUNDARIES,)


def _attend(theirs: Forward, *args: Any, **kwargs: Any) -> Any:
    """Attention within each image, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    if (seen_by := kwargs.pop(_SEEN_BY, None)) is None:
        return theirs(*args, **kwargs)
    dtype = autocast_dtype(args[3]) or args[3].dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in args[1:4])
    scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    return packed_attention(q, k, v, seen_by, scale=scale, dropout=dropout)[None], None


def _in_one_call(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs["hidden_states"]
    tokens, fallback = len(x), unsupported_tensor(x)
    if x.ndim != 2:
        fallback = quiet(Code.ARGUMENT, "its input is not [tokens, width]")
    # A probe runs with no module, on the op's reference.
    if running.module is not None and hardware.lacks_fast_dots(x.device, autocast_dtype(x) or x.dtype):
        fallback = fallback or quiet(Code.HARDWARE, "PyTorch's attention is faster on this device")
    if transformers.setting("output_attentions", kwargs, module.config):
        fallback = quiet(Code.RECORDED_OUTPUTS, "its attention weights are asked for")
    if fallback is not None:
        note_fallback(VisionAttentionSwap.kernel, fallback)
        return inner(module, *args, **kwargs)
    bounds = (args[1] if len(args) > 1 else kwargs.pop(BOUNDARIES)).to(x.device, torch.int32)
    images = torch.searchsorted(bounds[1:], torch.arange(tokens, device=x.device), right=True)
    kwargs[_SEEN_BY] = bounds.unfold(0, 2, 1).T.index_select(1, images)
    kwargs.pop("hidden_states", None)
    return inner(module, x, torch.tensor([0, tokens], dtype=torch.int32, device="cpu"), *args[2:], **kwargs)


@dataclass(frozen=True)
class VisionAttentionSwap(KernelSwap):
    switch = "attention"
    kernel = "packed_attention"
    compiles = False

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(helper_of(upstream, "eager_attention_forward"), given_keywords=True)
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return redirected(forward, _attend)

    def recognise(self, module: Any, found: Recognition) -> Part:
        chosen = found.reader.attribute(found.reader.attribute(module, "config"), "_attn_implementation")
        shared = helper_of(upstream_class(module).forward, INTERFACE)
        # The interface does not hold the eager function.
        theirs = found.reader.result(shared.get, chosen)
        if theirs is not None and not is_written_in(theirs, "transformers."):
            raise quiet(Code.IMPLEMENTATION, f"the attention function {chosen!r} is not Transformers' own")
        return _in_one_call

    def probe(self, module: Any, upstream: Forward) -> None:
        outputs = linear_children(module)
        width = getattr(module, next(iter(outputs))).in_features
        size = getattr(module, "head_dim", None) or width // module.num_heads
        if size > MAX_HEAD_SIZE:
            raise Unsupported(Code.SIZE, f"its heads are wider than {MAX_HEAD_SIZE}")
        children = {
            name: small_linear(child.in_features, outputs[name]) if name in outputs else nn.Identity()
            for name, child in children_of(module).items()
        }
        config = Proxy(module.config, _attn_implementation="eager", output_attentions=False)
        small = probe_copy(module, children=children, config=config, training=False)
        # Scores this large would meet a soft cap.
        x, tables = (2 * noise(6, width)).requires_grad_(), (noise(6, size), noise(6, size))
        given = {BOUNDARIES: torch.tensor([0, 2, 6], dtype=torch.int32), "position_embeddings": tables}

        def output_of(forward: Forward) -> Tensor:
            result = forward(small, x, **given)
            return result[0] if isinstance(result, tuple) else result

        compare(lambda: output_of(upstream), lambda: output_of(forward_with(self)), [x])
