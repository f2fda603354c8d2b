"""The swap for a gated delta-rule layer. Its forward and cache handling stay, and its helpers are rebound."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.obstacles import tensor_obstacle
from ...graft.probe import WIDTH, bare, compare_forwards, noise, small_linear, twin_of
from ...graft.rebind import plain_function, rebind
from ...graft.records import announcing, note_fallback
from ...graft.stand_in import StandIn
from ...kernels import causal_conv1d, gated_delta_rule
from ...kernels.ops.conv import api as conv
from ...kernels.ops.delta_rule.layout import MAX_KEY_SIZE
from ...kernels.ops.delta_rule.reference import reference as delta_rule_reference
from ...patching.table import Forward, Swap
from .documents import MIXER, POSITIONS, document_starts

STARTS = "_kernelgraft_starts"
BOUNDARIES = ("cu_seq_lens_q", "seq_idx", POSITIONS)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    """`x` is a view [batch, channels, tokens] of the projection, perhaps after tokens from a cache."""
    x, starts, silu = x.mT, kwargs.get(STARTS), activation is not None
    if starts is not None and starts.shape[1] != x.shape[1]:
        starts = F.pad(starts, (x.shape[1] - starts.shape[1], 0))
    reason = tensor_obstacle(x, weight, bias)
    if reason is None:
        return causal_conv1d(x, weight, bias, silu=silu, document_starts=starts).mT
    note_fallback(None, reason)
    return conv.reference(x, weight, bias, starts, silu).mT


def _convolve_next(x: Tensor, earlier: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """While decoding: also moves `earlier`, the cache's window, along."""
    tokens, kept = torch.cat((earlier.mT, x.mT), 1).mT, earlier.shape[2]
    earlier.copy_(tokens[..., -kept:])
    return _convolve(tokens, *args, **kwargs)[..., kept:].to(x.dtype)


def _apply_rule(
    q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    starts, tensors, normalize = (
        kwargs.get(STARTS),
        (q, k, v, g, beta, initial_state),
        use_qk_l2norm_in_kernel,
    )
    if starts is not None:
        starts = starts[:, : v.shape[1]]
    reason = tensor_obstacle(*tensors)
    if reason is None:
        output, state = gated_delta_rule(*tensors, normalize=normalize, document_starts=starts)
    else:
        note_fallback(None, reason)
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


class _Ungrouped(StandIn):
    """Some releases repeat the key heads when they see fewer than value heads. Our kernels share them."""

    @property
    def num_k_heads(self) -> int:
        return self._module.num_v_heads


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The input, and the keywords with the mask among them."""
    named = {"attention_mask": args[2]} if len(args) > 2 else {}
    return args[0] if args else kwargs["hidden_states"], named | kwargs


@dataclass(frozen=True)
class SeparateDocumentsSwap(Swap):
    """Upstream's own PyTorch code, run on each document alone, since it lets packed documents leak."""

    switch = "linear_attention"
    kernel = "none"

    def build(self, upstream: Forward) -> Forward:
        helpers = rebind(upstream, HELPERS)[1]
        plain, _ = rebind(upstream, {name: plain_function(helper) for name, helper in helpers.items()})

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            x, named = _by_name(args, kwargs)
            starts, mask = document_starts(x, named), named.get("attention_mask")
            if starts is None or not starts[:, 1:].any():
                return plain(module, *args, **{k: v for k, v in kwargs.items() if k not in BOUNDARIES})
            rows = []
            for row, flags in enumerate(starts):
                edges = [0, *(flags[1:].nonzero()[:, 0] + 1).tolist(), len(flags)]
                spans = [(slice(row, row + 1), slice(*pair)) for pair in itertools.pairwise(edges)]
                pieces = [
                    plain(module, x[s], attention_mask=None if mask is None else mask[s]) for s in spans
                ]
                rows.append(torch.cat(pieces, 1))
            return torch.cat(rows)

        return forward

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        raise NotImplementedError("a baseline is what others are compared with")


@dataclass(frozen=True)
class DeltaNetSwap(Swap):
    switch = "linear_attention"
    kernel = "causal_conv1d, gated_delta_rule"

    def baseline(self) -> Swap:
        return SeparateDocumentsSwap()

    def expected_in(self, model: nn.Module) -> bool:
        return any(MIXER in module._modules for module in model.modules())

    def obstacle(self, module: Any) -> str | None:
        if module.activation not in ("silu", "swish"):
            return f"its activation is {module.activation}, not SiLU"
        if module.head_k_dim > MAX_KEY_SIZE or module.conv_kernel_size > conv.MAX_TAPS:
            return (
                f"its keys have more than {MAX_KEY_SIZE} elements, or its filters more than {conv.MAX_TAPS}"
            )
        return None

    def build(self, upstream: Forward) -> Forward:
        rebound, _ = rebind(upstream, HELPERS)

        @announcing
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            reason = self.obstacle(module)
            if reason is not None:
                note_fallback(module, reason)
                return upstream(module, *args, **kwargs)
            kwargs[STARTS] = document_starts(*_by_name(args, kwargs))
            return rebound(_Ungrouped(module), *args, **kwargs)

        return forward

    def twin(self, module: Any) -> nn.Module:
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
            for name in module._modules
            if name.startswith("in_proj_")
        }
        children["conv1d"] = bare(nn.Conv1d, {"weight": noise(channels, 1, 3), "bias": None})
        children |= {"out_proj": small_linear(values, WIDTH), "norm": _ProbeNorm()}
        twin = twin_of(module, {"dt_bias": noise(heads), "A_log": noise(heads) - 1}, children)
        vars(twin).update(
            num_k_heads=key_heads, num_v_heads=heads, head_k_dim=size, head_v_dim=size,
            key_dim=keys, value_dim=values, conv_dim=channels, conv_kernel_size=3,
        )  # fmt: skip
        return twin

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        forwards = self.baseline().build(upstream), self.build(upstream)
        packed: dict[str, Any] = {POSITIONS: torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0]])}
        x, mask = noise(1, 8, WIDTH), torch.tensor([[1] * 7 + [0]])
        compare_forwards(self.twin(module), *forwards, x, attention_mask=mask, **packed)


class _ProbeNorm(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate
