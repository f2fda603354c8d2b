"""The swap for a decoder layer that mixes its streams inline, without a copy of its forward.

That forward runs on a stand-in for `self`. It still calls the norms and sub-layers, with whatever arguments
it likes. But the streams, coefficients and sub-layer outputs that it sees hold no tokens, so its own mixing
costs nothing and only tells us the result's dtype, while the stand-in mixes the real ones.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...graft.obstacles import tensor_obstacle
from ...graft.probe import WIDTH, compare_forwards, noise, small_linear, twin_of
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...kernels.ops.mhc import reference
from ...kernels.ops.mhc.site import MAX_STREAMS, OpenSite, close_site
from ...patching.table import Forward, Mismatch, Swap
from .site import call_site

SITES = ("attn_hc", "ffn_hc")
SUBLAYERS = ("self_attn", "mlp")
NORMS = ("input_layernorm", "post_attention_layernorm")
STREAMS = "hidden_states"


def _without_tokens(tensor: Tensor) -> Tensor:
    return tensor.new_empty((0, *tensor.shape[1:]))


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _with_first(result: Any, first: Tensor) -> Any:
    return (first, *result[1:]) if isinstance(result, tuple) else first


class _Layer(StandIn):
    def __init__(self, layer: nn.Module, streams: Tensor, transposed: bool) -> None:
        super().__init__(layer)
        self._streams, self._transposed = streams, transposed
        self._site: OpenSite | None = None
        self._output: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if name in SITES:
            return functools.partial(self._open, value)
        return functools.partial(self._run, value) if name in SUBLAYERS else value

    def _open(self, module: nn.Module, placeholder: Tensor) -> tuple[Tensor, ...]:
        collapsed, site = call_site(module, self.streams_for(placeholder), self._transposed)
        self._site = site
        coefficients = (site.post,) if site.res is None else (site.post, site.res)
        return *(_without_tokens(tensor) for tensor in coefficients), collapsed

    def _run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = module(*args, **kwargs)
        self._output = output = _first(result)
        return _with_first(result, _without_tokens(output))

    def streams_for(self, placeholder: Tensor) -> Tensor:
        """The real streams, after closing the site that is open."""
        site, f, self._site, self._output = self._site, self._output, None, None
        if site is not None and f is not None:
            reason = tensor_obstacle(f, site.post, site.res)
            if reason is None:
                self._streams = close_site("mhc", site, f, self._transposed, placeholder.dtype)
            else:
                note_fallback(self._module, reason)
                mixed = reference.post_residual(self._streams, f, site.post, site.res, self._transposed)
                self._streams = mixed.to(placeholder.dtype)
        return self._streams


class _ProbeSite(nn.Module):
    def __init__(self, has_res: bool) -> None:
        super().__init__()
        self.has_res = has_res

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        post, res, collapsed = x[..., -1].sin(), x[..., : x.shape[-2]].cos(), x.sum(-2)
        return (post, res, collapsed) if self.has_res else (post, collapsed)


class _ProbeSublayer(nn.Module):
    def __init__(self, extras: int = 0) -> None:
        super().__init__()
        self.extras = extras

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states.tanh(), *[None] * self.extras) if self.extras else hidden_states.tanh()


@dataclass(frozen=True)
class HyperLayerSwap(Swap):
    switch = "mhc"
    kernel = "mhc_post_residual"

    has_res: bool = True
    transposed: bool = True

    def build(self, upstream: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            streams = args[0] if args else kwargs[STREAMS]
            reason = tensor_obstacle(streams)
            if reason is None and streams.shape[-2] > MAX_STREAMS:
                reason = f"it has more than {MAX_STREAMS} streams"
            if reason is not None:
                note_fallback(module, reason)
                return upstream(module, *args, **kwargs)
            kwargs.pop(STREAMS, None)
            stand_in = _Layer(module, streams, self.transposed)
            result = upstream(stand_in, _without_tokens(streams), *args[1:], **kwargs)
            return _with_first(result, stand_in.streams_for(_first(result)))

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        children: dict[str, nn.Module] = {name: _ProbeSite(self.has_res) for name in SITES}
        children |= {name: small_linear(WIDTH, WIDTH) for name in NORMS}
        streams = noise(1, 4, 3, WIDTH)

        def streams_from(forward: Forward) -> Forward:
            return lambda *args: _first(forward(*args))

        failures = []
        # Attention returns its output alone or with further values, and the layer knows how many.
        for extras in range(3):
            sublayers = dict(zip(SUBLAYERS, (_ProbeSublayer(extras), _ProbeSublayer()), strict=True))
            twin = twin_of(module, children=children | sublayers)
            try:
                upstream(twin, streams)
            except (ValueError, AttributeError) as error:
                failures.append(str(error))
            else:
                return compare_forwards(
                    twin, streams_from(upstream), streams_from(self.build(upstream)), streams
                )
        raise Mismatch(f"its forward does not run on the usual sub-modules ({'; '.join(failures)})")
