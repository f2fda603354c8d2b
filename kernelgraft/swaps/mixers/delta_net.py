"""The swap for a gated delta-rule layer. Its forward and cache handling stay, and its helpers are rebound."""

import functools
import inspect
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.code import Code
from ...graft.obstacles import Alarm, Obstacle, tensor_obstacle
from ...graft.probe import WIDTH, bare, compare_forwards, noise, small_linear, twin_of
from ...graft.rebind import names_in, plain_function, rebind
from ...graft.recognition import Recognition, forward_with
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...graft.swap import Forward, Part, Swap
from ...kernels import causal_conv1d, gated_delta_rule
from ...kernels.ops.conv import api as conv
from ...kernels.ops.delta_rule.layout import MAX_KEY_SIZE
from ...kernels.ops.delta_rule.reference import reference as delta_rule_reference
from ...kernels.runtime.torch_private import children_of
from ..modules import DeltaNetModule
from .documents import BOUNDARIES, MIXER, POSITIONS, document_starts

STARTS = "_kernelgraft_starts"


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    """`x` is a view [batch, channels, tokens] of the projection, perhaps after tokens from a cache."""
    x, starts, silu = x.mT, kwargs.get(STARTS), activation is not None
    if starts is not None and starts.shape[1] != x.shape[1]:
        starts = F.pad(starts, (x.shape[1] - starts.shape[1], 0))
    obstacle = tensor_obstacle(x, weight, bias)
    if obstacle is None:
        return causal_conv1d(x, weight, bias, silu=silu, document_starts=starts).mT
    note_fallback(DeltaNetSwap.kernel, obstacle)
    return conv.reference(x, weight, bias, starts, silu).mT


def _convolve_next(x: Tensor, earlier: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """While decoding: also moves `earlier`, the cache's window, along."""
    tokens, kept = torch.cat((earlier.mT, x.mT), 1).mT, earlier.shape[2]
    earlier.copy_(tokens[..., -kept:])
    return _convolve(tokens, *args, **kwargs)[..., kept:].to(x.dtype)


def _apply_rule(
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
    starts, normalize = kwargs.get(STARTS), use_qk_l2norm_in_kernel
    if starts is not None:
        starts = starts[:, : v.shape[1]]
    obstacle = tensor_obstacle(*tensors)
    if obstacle is None:
        output, state = gated_delta_rule(*tensors, normalize=normalize, document_starts=starts)
    else:
        note_fallback(DeltaNetSwap.kernel, obstacle)
        output, state = delta_rule_reference(*tensors, starts, k.shape[3] ** -0.5, normalize)
    return output, state if output_final_state else None


def _apply_rule_next(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    kwargs.pop(STARTS, None)
    return _apply_rule(*args, **kwargs)


HELPERS = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_next,
    "torch_chunk_gated_delta_rule": _apply_rule,
    "torch_recurrent_gated_delta_rule": _apply_rule_next,
}


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The input, and the keywords with the mask among them."""
    named = {"attention_mask": args[2]} if len(args) > 2 else {}
    named |= kwargs
    # Older releases hand a 4-D mask on, though it is for the other layers.
    if getattr(named.get("attention_mask"), "ndim", 2) != 2:
        del named["attention_mask"]
    return args[0] if args else kwargs["hidden_states"], named


def _each_document_alone(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    x, named = _by_name(args, kwargs)
    starts, mask = document_starts(x, named), named.get("attention_mask")
    if starts is None or not starts[:, 1:].any():
        return inner(module, *args, **{k: v for k, v in kwargs.items() if k not in BOUNDARIES})
    rows = []
    for row, flags in enumerate(starts):
        edges = [0, *(flags[1:].nonzero()[:, 0] + 1).tolist(), len(flags)]
        spans = [(slice(row, row + 1), slice(*pair)) for pair in itertools.pairwise(edges)]
        pieces = [inner(module, x[s], attention_mask=None if mask is None else mask[s]) for s in spans]
        rows.append(torch.cat(pieces, 1))
    return torch.cat(rows)


@dataclass(frozen=True)
class SeparateDocumentsSwap(Swap):
    """Upstream's own PyTorch code, run on each document alone, since it lets packed documents leak."""

    switch = "linear_attention"
    kernel = "none"

    def rebound(self, forward: Forward) -> Forward:
        helpers = rebind(forward, HELPERS)[1]
        return rebind(forward, {name: plain_function(helper) for name, helper in helpers.items()})[0]

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        return _each_document_alone

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        raise NotImplementedError("a baseline is what others are compared with")


def _with_starts(inner: Forward, module: DeltaNetModule, /, *args: Any, **kwargs: Any) -> Any:
    kwargs[STARTS] = document_starts(*_by_name(args, kwargs))
    # Some releases repeat the key heads when they see fewer than value heads. Our kernels share them.
    return inner(StandIn(module, num_k_heads=module.num_v_heads), *args, **kwargs)


@dataclass(frozen=True)
class DeltaNetSwap(Swap):
    switch = "linear_attention"
    kernel = "causal_conv1d, gated_delta_rule"
    keeps_documents_apart = True

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return self, HeldDeltaNetSwap(), KeywordlessDeltaNetSwap()

    def baseline(self) -> Swap:
        return SeparateDocumentsSwap()

    def absence(self, model: nn.Module) -> str | None:
        has_mixer = any(MIXER in children_of(module) for module in model.modules())
        return super().absence(model) if has_mixer else None

    def relies_on(self, upstream: Forward, code: Code) -> None:
        for helper in rebind(upstream, HELPERS)[1].values():
            code.add(helper, given_keywords=True)
        code.add(upstream)
        code.bind(F, "silu")

    def rebound(self, forward: Forward) -> Forward:
        return rebind(forward, HELPERS)[0]

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        activation = found.reader.attribute(module, "activation")
        if activation not in ("silu", "swish"):
            raise Obstacle(f"its activation is {activation}, not SiLU")
        if module.head_k_dim > MAX_KEY_SIZE or module.conv_kernel_size > conv.MAX_TAPS:
            raise Obstacle(
                f"its keys have more than {MAX_KEY_SIZE} elements, or its filters more than {conv.MAX_TAPS}"
            )
        return _with_starts

    def twin(self, module: DeltaNetModule) -> nn.Module:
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
        children["conv1d"] = bare(nn.Conv1d, {"weight": noise(channels, 1, 3), "bias": None})
        layout = {"stride": 1, "padding": 2, "dilation": 1, "groups": channels, "padding_mode": "zeros"}
        vars(children["conv1d"]).update(layout)
        children |= {"out_proj": small_linear(values, WIDTH), "norm": _ProbeNorm()}
        twin = twin_of(module, {"dt_bias": noise(heads), "A_log": noise(heads) - 1}, children)
        vars(twin).update(num_k_heads=key_heads, num_v_heads=heads, head_k_dim=size, head_v_dim=size)
        vars(twin).update(key_dim=keys, value_dim=values, conv_dim=channels, conv_kernel_size=3)
        return twin

    def probe(self, module: DeltaNetModule, upstream: Forward) -> None:
        # Every variant compares the one that fits, so that the reason for a refusal is the real one.
        fitting = _variant_for(upstream)
        forwards = forward_with(fitting.baseline()), forward_with(fitting)
        packed: dict[str, Any] = {POSITIONS: torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0]])}
        x, mask = noise(1, 8, WIDTH), torch.tensor([[1] * 7 + [0]])
        compare_forwards(self.twin(module), *forwards, x, attention_mask=mask, **packed)
        if fitting != self:
            raise Obstacle("it has another release's form")


# Older releases keep each helper on the layer. By attribute: ours, and the globals that theirs may be.
HELD: dict[str, tuple[Forward, tuple[str, ...]]] = {
    "causal_conv1d_fn": (_convolve, ("causal_conv1d_fn",)),
    "causal_conv1d_update": (_convolve_next, ("torch_causal_conv1d_update", "causal_conv1d_update")),
    "chunk_gated_delta_rule": (_apply_rule, ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule")),
    "recurrent_gated_delta_rule": (
        _apply_rule_next,
        ("torch_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    ),
}


def _home_of(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__]


def _each_alone_in_pytorch(inner: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain = {name: getattr(_home_of(module), sources[0]) for name, (_, sources) in HELD.items()}
    # Without this one, the forward calls its `nn.Conv1d`.
    stand_in: Any = StandIn(module, **plain | {"causal_conv1d_fn": None})
    return _each_document_alone(inner, stand_in, *args, **kwargs)


@dataclass(frozen=True)
class HeldSeparateDocumentsSwap(SeparateDocumentsSwap):
    own_keywords = BOUNDARIES

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        return _each_alone_in_pytorch


def _with_own_helpers(
    taken: tuple[str, ...], inner: Forward, module: DeltaNetModule, /, *args: Any, **kwargs: Any
) -> Any:
    told = {STARTS: document_starts(*_by_name(args, kwargs))}
    helpers = {name: functools.partial(ours, **told) for name, (ours, _) in HELD.items()}
    given = {name: value for name, value in kwargs.items() if name not in taken}
    return inner(StandIn(module, num_k_heads=module.num_v_heads, **helpers), *args, **given)


@dataclass(frozen=True)
class HeldDeltaNetSwap(DeltaNetSwap):
    """For a layer that holds its helpers as attributes. It finds ours on a stand-in."""

    def baseline(self) -> Swap:
        return HeldSeparateDocumentsSwap()

    def relies_on(self, upstream: Forward, code: Code) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: DeltaNetModule, found: Recognition) -> Part:
        super().recognise(module, found)
        home, reader = _home_of(module), found.reader
        for name, (_, sources) in HELD.items():
            held = reader.attribute(module, name)
            if not any(held is getattr(home, source, None) for source in sources):
                raise Obstacle(f"someone has replaced its {name}", Alarm.WARNING)
        # Upstream may call this layer, and we only read its weights.
        filters = reader.child(module, "conv1d")
        if type(filters) is not nn.Conv1d or reader.is_hooked(filters) or reader.own(filters, "forward"):
            raise Obstacle("its convolution is wrapped, hooked, sharded or offloaded", Alarm.WARNING)
        return functools.partial(_with_own_helpers, self.own_keywords)


@dataclass(frozen=True)
class KeywordlessDeltaNetSwap(HeldDeltaNetSwap):
    """As in Transformers 5.6. Only our own part in its decoder layer can tell it of documents."""

    keeps_documents_apart = False
    own_keywords = BOUNDARIES


def _variant_for(upstream: Forward) -> DeltaNetSwap:
    code = inspect.unwrap(upstream).__code__
    if not names_in(code) >= HELD.keys():
        return DeltaNetSwap()
    return HeldDeltaNetSwap() if code.co_flags & inspect.CO_VARKEYWORDS else KeywordlessDeltaNetSwap()


class _ProbeNorm(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate
