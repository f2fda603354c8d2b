"""The swap for a decoder layer that mixes its streams inline, without a copy of its forward.

For each sub-layer, upstream's forward does this:

    post, res, x = self.attn_hc(streams)
    f = self.self_attn(norm(x), ...)
    streams = post * f + res @ streams

We want the first two lines with whatever arguments it likes, and the third from our kernel. So it runs on a
proxy whose sites and sub-layers do the real work, but hand back `post`, `res` and `f` with no tokens in
them. It starts from streams with no tokens too. Its third line then costs nothing, and only tells us the
result's dtype. `Mixing` keeps the real tensors, and mixes them when the next site, or the caller, asks.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported, unsupported_tensor
from ...graft.libraries import transformers
from ...graft.probe import WIDTH, compare_forwards, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.recognition import forward_with
from ...graft.records import note_fallback
from ...graft.swap import Forward, KernelSwap, Recognition
from ...kernels.ops.mhc import reference
from ...kernels.ops.mhc.site import MAX_STREAMS, OpenSite, close_site
from .site import TOO_MANY_STREAMS, TRANSPOSED, call_site, is_fusable

SITES = ("attn_hc", "ffn_hc")
SUBLAYERS = ("self_attn", "mlp")
NORMS = ("input_layernorm", "post_attention_layernorm")
STREAMS = "hidden_states"


def without_tokens(tensor: Tensor) -> Tensor:
    return tensor.new_empty((0, *tensor.shape[1:]))


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _with_first(result: Any, first: Tensor) -> Any:
    return (first, *result[1:]) if isinstance(result, tuple) else first


class Mixing:
    """One call's real streams, the site that is open on them, and its sub-layer's output."""

    def __init__(self, streams: Any) -> None:
        self.streams = streams
        self.site: OpenSite | None = None
        self.output: Tensor | None = None

    def open(self, module: nn.Module, fusable: bool, placeholder: Tensor) -> tuple[Tensor, ...]:
        collapsed, site = call_site(module, self.close(placeholder), fusable)
        self.site = site
        coefficients = (site.post,) if site.res is None else (site.post, site.res)
        return *(without_tokens(tensor) for tensor in coefficients), collapsed

    def run_sublayer(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = module(*args, **kwargs)
        self.output = output = _first(result)
        return _with_first(result, without_tokens(output))

    def close(self, placeholder: Tensor) -> Tensor:
        """The real streams for which upstream's `placeholder` stands."""
        site, f, self.site, self.output = self.site, self.output, None, None
        if site is not None and f is not None:
            fallback = unsupported_tensor(f, site.post, site.res)
            if fallback is None:
                self.streams = close_site("mhc", site, f, TRANSPOSED, placeholder.dtype)
            else:
                note_fallback(HyperLayerSwap.kernel, fallback)
                mixed = reference.post_residual(self.streams, f, site.post, site.res, TRANSPOSED)
                self.streams = mixed.to(placeholder.dtype)
        return self.streams


@dataclass(eq=False)
class HyperLayer:
    # For each of `SITES`.
    fusable: tuple[bool, ...]

    def __call__(self, inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        streams = args[0] if args else kwargs[STREAMS]
        fallback = unsupported_tensor(streams)
        if fallback is None and streams.shape[-2] > MAX_STREAMS:
            fallback = Unsupported(Code.SIZE, TOO_MANY_STREAMS)
        if fallback is not None:
            note_fallback(HyperLayerSwap.kernel, fallback)
            return inner(module, *args, **kwargs)
        kwargs.pop(STREAMS, None)
        mixing, children = Mixing(streams), {}
        # Dynamo cannot carry a bound method across a graph break.
        for name, fusable in zip(SITES, self.fusable, strict=True):
            site = getattr(module, name)
            children[name] = Proxy(site, functools.partial(Mixing.open, mixing, site, fusable))
        for name in SUBLAYERS:
            sublayer = getattr(module, name)
            children[name] = Proxy(sublayer, functools.partial(Mixing.run_sublayer, mixing, sublayer))
        result = inner(Proxy(module, **children), without_tokens(streams), *args[1:], **kwargs)
        return _with_first(result, mixing.close(_first(result)))


class _ProbeSite(nn.Module):
    def __init__(self, has_res: bool) -> None:
        super().__init__()
        self.has_res = has_res

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        post, res, collapsed = x[..., -1].sin(), x[..., : x.shape[-2]].cos(), x.sum(-2)
        return (post, res, collapsed) if self.has_res else (post, collapsed)


class ProbeSublayer(nn.Module):
    def __init__(self, extras: int = 0) -> None:
        super().__init__()
        self.extras = extras

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states.tanh(), *[None] * self.extras) if self.extras else hidden_states.tanh()


@dataclass(frozen=True)
class HyperLayerSwap(KernelSwap):
    switch = "mhc"
    kernel = "mhc_post_residual"

    has_res: bool = True

    def recognise(self, module: nn.Module, found: Recognition) -> HyperLayer:
        fusable = [is_fusable(found.reader.child(module, name), found.reader) for name in SITES]
        return HyperLayer(tuple(fusable))

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        children: dict[str, nn.Module] = {name: _ProbeSite(self.has_res) for name in SITES}
        children |= {name: small_linear(WIDTH, WIDTH) for name in NORMS}
        streams = noise(1, 4, 3, WIDTH)

        def streams_from(forward: Forward) -> Forward:
            return lambda *args: _first(forward(*args))

        failures = []
        # Attention returns its output alone or with further values, and the layer knows how many.
        for extras in range(3):
            sublayers = dict(zip(SUBLAYERS, (ProbeSublayer(extras), ProbeSublayer()), strict=True))
            small = probe_copy(module, None, children | sublayers, **{transformers.CHECKPOINTS: False})
            try:
                upstream(small, streams)
            except (ValueError, AttributeError) as error:
                failures.append(str(error))
            else:
                return compare_forwards(
                    small, streams_from(upstream), streams_from(forward_with(self)), streams
                )
        raise Unsupported(
            Code.FORMULA, f"its forward does not run on the usual sub-modules ({'; '.join(failures)})"
        )
