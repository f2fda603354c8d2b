"""The swap for `output * torch.sigmoid(gate)` inside attention, whose forward keeps running."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported, unsupported_tensor
from ...graft.probe import WIDTH, compare_swap, noise, probe_copy, small_linear
from ...graft.proxy import Factor, Proxy
from ...graft.rebind import rebind
from ...graft.records import note_fallback
from ...graft.swap import Forward, KernelSwap
from ...kernels import sigmoid_gate


def _gate(logits: Tensor, x: Any) -> Tensor:
    if isinstance(x, Tensor):
        if (fallback := unsupported_tensor(x, logits)) is None:
            return sigmoid_gate(x, logits)
        note_fallback(OutputGateSwap.kernel, fallback)
    return x * logits.sigmoid()


def _with_sigmoid(upstream: Forward, sigmoid: Callable[[Tensor], Any]) -> Forward:
    return rebind(upstream, {"torch": Proxy(torch, sigmoid=sigmoid)}, helpers=False)


@dataclass(frozen=True)
class OutputGateSwap(KernelSwap):
    switch = "activation"
    kernel = "sigmoid_gate"
    compiles = False

    def rebound(self, forward: Forward) -> Forward:
        return _with_sigmoid(forward, functools.partial(Factor, _gate))

    def probe_call(self, module: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        """A small copy, and its inputs."""
        children = {name: small_linear(WIDTH, WIDTH) for name in ("k_proj", "v_proj", "o_proj")}
        children |= {
            "q_proj": small_linear(WIDTH, 2 * WIDTH),
            "q_norm": nn.Identity(),
            "k_norm": nn.Identity(),
        }
        small = probe_copy(module, children=children)
        mask = torch.zeros(1, 1, 4, 4)
        if hasattr(module, "indexer"):
            # Each query picks the first key and its own. An older indexer, called by position, gives a mask.
            picks = torch.stack((torch.zeros(4), torch.arange(4)), 1).int()[None]
            vars(small)["indexer"] = lambda *args, **_: mask if args else picks
        config = SimpleNamespace(_attn_implementation="eager")
        vars(small).update(config=config, head_dim=WIDTH, num_key_value_groups=1, attention_dropout=0.0)
        return small, (noise(1, 4, WIDTH), (noise(1, 4, WIDTH // 2), noise(1, 4, WIDTH // 2)), mask)

    def probe(self, module: nn.Module, upstream: Forward) -> None:
        small, inputs = self.probe_call(module)
        compare_swap(small, upstream, self, *inputs)
        gates: list[Tensor] = []

        def noted(logits: Tensor) -> Tensor:
            gates.append(logits)
            return logits

        _with_sigmoid(upstream, noted)(small, *inputs)
        if not gates:
            raise Unsupported(Code.FORMULA, "its forward does not call torch.sigmoid")
