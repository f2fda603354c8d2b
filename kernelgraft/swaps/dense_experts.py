"""Swaps for experts as in Llama 4, where every expert gets every token, times a score that is mostly zero.

The block's forward makes a copy of the tokens for each column of the router's scores. Given only the top k
columns, it makes k copies, and the experts are told which of them each row is for.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.classes import hiding_forward, recognise_child
from ..graft.code import UpstreamCode, is_stock
from ..graft.fallbacks import Code, Unsupported, quiet
from ..graft.guard import Reader
from ..graft.libraries import bitsandbytes, peft, transformers
from ..graft.probe import WIDTH, compare_forwards, noise, probe_copy, small_linear
from ..graft.proxy import Proxy
from ..graft.recognition import forward_with
from ..graft.swap import Forward, Part, Recognition, Swap
from ..kernels.runtime.torch_private import children_of
from .children import SHARDING, interception
from .experts import ExpertsModule, ExpertsSwap, is_dense, stored, unsupported_in
from .gating import plain_gating

# The keyword that holds each row's expert, [rows, 1].
_CHOICES = "_kernelgraft_choices"
_WEIGHTS = ("gate_up_proj", "down_proj")


def has_dense_experts(module: nn.Module) -> bool:
    children = children_of(module)
    return "router" in children and is_dense(peft.wrappers_around(children.get("experts"), Reader())[1])


def _in_equal_shares(experts: int, x: Tensor) -> Tensor:
    """The choices that upstream takes its rows to have."""
    return torch.arange(experts, device=x.device).repeat_interleave(len(x) // experts)[:, None]


@dataclass(frozen=True)
class DenseExpertsSwap(ExpertsSwap):
    own_keywords = (_CHOICES,)

    def variants(self, module: ExpertsModule) -> Iterator[Swap]:
        yield DenseExpertsSwap(plain_gating(module))

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def rebound(self, forward: Forward) -> Forward:
        return forward

    def recognise(self, module: ExpertsModule, found: Recognition) -> Part:
        self.check_can_run(module, found.reader)
        return self._on_chosen_rows

    def _on_chosen_rows(self, inner: Forward, module: ExpertsModule, /, *args: Any, **kwargs: Any) -> Tensor:
        choices, weights = kwargs.pop(_CHOICES, None), [stored(module, name) for name in _WEIGHTS]
        if choices is None:
            self.fall_back(quiet(Code.ARGUMENT, "it was not told which expert each row is for"), weights)
            return inner(module, *args, **kwargs)
        (x,) = args
        return self.run(module, x, choices, x.new_ones(choices.shape), weights)

    def probe(self, module: ExpertsModule, upstream: Forward) -> None:
        assert self.gating is not None
        self.gating.compare_activation(module)
        weights = {"gate_up_proj": noise(3, WIDTH, 2 * WIDTH) / 4, "down_proj": noise(3, WIDTH, WIDTH)}
        small = probe_copy(module, weights, self.gating.probe_children(module), hidden_size=WIDTH)
        x = 4 * noise(6, WIDTH)
        ours = functools.partial(forward_with(self), **{_CHOICES: _in_equal_shares(3, x)})
        compare_forwards(small, upstream, ours, x)


def _with_top_scores(inner: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    router, experts, chosen = module.router, module.experts, {}

    def route(x: Tensor) -> tuple[Any, ...]:
        scores, *others = router(x)
        # The loader makes no 4-bit weight that the op cannot take.
        if unsupported_in([x, *filterfalse(bitsandbytes.is_4bit_weight, experts.parameters())]) is None:
            scores, choices = scores.topk(router.top_k, dim=1)
            chosen[_CHOICES] = choices.T.reshape(-1, 1)
        return scores, *others

    own = {"router": Proxy(router, route), "experts": Proxy(experts, lambda x: experts(x, **chosen))}
    return inner(Proxy(module, **own), *args, **kwargs)


class _ProbeExperts(nn.Module):
    def forward(self, x: Tensor, **given: Tensor) -> Tensor:
        return (x * (1 + (given[_CHOICES] if given else _in_equal_shares(4, x)))).tanh()


@dataclass(frozen=True)
class TopScoresSwap(Swap):
    """Sits on the block, inside the swap for the experts' adapters."""

    switch = ExpertsSwap.switch
    kernel = "routing by the top scores"
    compiles = True

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        code.add(upstream)

    def recognise(self, module: nn.Module, found: Recognition) -> Part:
        reader = found.reader
        router = reader.child(module, "router")
        wrappers, experts = peft.wrappers_around(reader.child(module, "experts"), reader)
        # A hook could give more experts a score, or would see fewer rows.
        for child in (router, *wrappers, experts):
            if code := interception(child, reader, (*SHARDING, transformers.HOOKS)):
                raise Unsupported(code, "its router or its experts are hooked or wrapped")
        routes = reader.attribute(reader.attribute(router, "__class__"), "forward")
        if hiding_forward(experts) or not is_stock(routes, type(module).__module__):
            raise Unsupported(Code.REPLACED, "its router or its experts have been replaced")
        recognise_child(experts, DenseExpertsSwap, reader)
        return _with_top_scores

    def probe(self, module: Any, upstream: Forward) -> None:
        children = {name: small_linear(WIDTH, WIDTH) for name in children_of(module)}
        children["experts"] = _ProbeExperts()
        children["router"] = probe_copy(module.router, {"weight": noise(4, WIDTH) / 4}, top_k=2)
        small = probe_copy(module, None, children, hidden_dim=WIDTH, num_experts=4, top_k=2)
        compare_forwards(small, upstream, functools.partial(_with_top_scores, upstream), noise(1, 4, WIDTH))
