"""Which swaps each module of a model is offered: those of its table, and proposed ones."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..graft.classes import upstream_class
from ..graft.swap import Swap
from ..step.decoding.swap import GenerateSwap, generates
from ..swaps.activation import ActivationSwap
from ..swaps.dense_experts import TopScoresSwap, has_dense_experts
from ..swaps.expert_adapters import ExpertAdaptersSwap, is_parent_of_experts
from ..swaps.kinds import Kind, classify
from ..swaps.linear.adapters import AdaptersSwap, LinearChildrenSwap
from ..swaps.linear.fp8 import FP8Swap
from ..swaps.loss.fused import FusedLossSwap, has_language_head
from ..swaps.mixers.mamba2 import Mamba2Swap
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import RMSNormSwap
from ..swaps.older_transformers import for_this_release
from ..swaps.relu_squared_mlp import ReLUSquaredMLPSwap, is_relu_squared_mlp
from .proposals import proposals, tower_proposals
from .table import ADDED, ARCHITECTURES, NothingToSwap, Rule, architectures_in, model_types_of

# Beside the modules whose linear layers we group, these have their adapters fused.
_ADAPTED = (Kind.ATTENTION, Kind.MLP, Kind.DELTA_NET, Kind.LINEAR_ATTENTION)
# BERT keeps the last layer of each sub-layer in a module of its own.
_ALSO_ADAPTED = "Output", "GatedResidual"


class Match(NamedTuple):
    path: str
    module: nn.Module
    rules: list[Rule]


class _Scope(NamedTuple):
    """Where in the model a module is."""

    # False in a projector or a tower, and in what a user has built around the model.
    in_text_model: bool = False
    # The config classes of the vision and audio towers of the models around it.
    towers: tuple[type, ...] = ()
    in_tower: bool = False
    # Whether `add_architecture` has named this model's parts.
    is_added: bool = False
    skipped: tuple[str, ...] = ()
    under_a_head: bool = False

    def entering(self, module: nn.Module) -> "_Scope":
        from transformers import PreTrainedConfig

        config: Any = vars(module).get("config")
        if self.in_tower or not isinstance(config, PreTrainedConfig):
            return self
        if type(config) in self.towers:
            return self._replace(in_text_model=False, in_tower=True)
        text = config.get_text_config(decoder=True)
        parts = {type(getattr(config, name, None)) for name in config.sub_configs}
        is_composite = type(text) in parts
        tables = [ARCHITECTURES[name] for name in model_types_of(config) if name in ARCHITECTURES]
        return self._replace(
            in_text_model=not is_composite,
            towers=(*self.towers, *parts - {type(text)}) if is_composite else self.towers,
            is_added=self.is_added or any(table.family == ADDED for table in tables),
            skipped=sum((table.skipped for table in tables), self.skipped),
        )


def _walk(
    path: str, module: nn.Module, outer: _Scope, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, _Scope]]:
    if module in seen:
        return
    seen.add(module)
    scope = outer.entering(module)
    yield path, module, scope
    if has_language_head(module):
        scope = scope._replace(under_a_head=True)
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}".lstrip("."), child, scope, seen)


def _proposed(path: str, module: nn.Module, scope: _Scope) -> Iterator[Swap]:
    if scope.in_text_model and path.rpartition(".")[2] not in scope.skipped:
        yield from proposals(path, module)
    elif scope.towers and not scope.in_text_model:
        yield from tower_proposals(module)
    if not scope.in_tower and generates(module):
        yield GenerateSwap()
    # Whoever named a model's parts and left out its loss may read the logits after the optimizer's step.
    if not (scope.in_tower or scope.is_added) and has_language_head(module):
        yield FusedLossSwap()


def _implied(module: nn.Module, swaps: list[Swap], scope: _Scope) -> Iterator[Swap]:
    """The swaps that follow from a module's other swaps and its children.

    Any parent of linear layers or of experts may get adapters, before or after it is patched.
    """
    kinds = LinearChildrenSwap | GatedMLPSwap | ActivationSwap
    has_layers = any(isinstance(swap, kinds) or type(swap) is Mamba2Swap for swap in swaps)
    has_layers |= (scope.in_text_model or scope.in_tower) and classify(module) in _ADAPTED
    has_layers |= scope.in_text_model and upstream_class(module).__name__.endswith(_ALSO_ADAPTED)
    if has_layers and is_relu_squared_mlp(module):
        yield ReLUSquaredMLPSwap()
    if scope.in_text_model and (has_layers or any(isinstance(swap, RMSNormSwap) for swap in swaps)):
        yield FP8Swap()
    if has_layers:
        yield AdaptersSwap()
    if scope.in_text_model and is_parent_of_experts(module):
        yield ExpertAdaptersSwap()
    if scope.in_text_model and has_dense_experts(module):
        yield TopScoresSwap()


def _rules_of(path: str, module: nn.Module, scope: _Scope, table: list[Rule]) -> list[Rule]:
    """One rule for each kernel, from the outside in. A table's first row for a kernel beats a proposal."""
    as_rule = functools.partial(Rule, upstream_class(module).__name__, required=False)
    rows = {row.swap.kernel: row for row in reversed(table) if row.matches(path, module)}
    proposed = [rows.pop(swap.kernel, as_rule(swap)) for swap in _proposed(path, module, scope)]
    rules = [
        dataclasses.replace(rule, swap=for_this_release(rule.swap, module))
        for rule in (*reversed(rows.values()), *proposed)
        # A wrapper that makes the loss from the logits of the model inside it has the one fused loss.
        if not (scope.under_a_head and isinstance(rule.swap, FusedLossSwap))
    ]
    return [*rules, *map(as_rule, _implied(module, [rule.swap for rule in rules], scope))]


def rules_for(model: nn.Module) -> list[Rule]:
    return [rule for architecture in architectures_in(model) for rule in architecture.rules]


def matched_modules(model: nn.Module) -> list[Match]:
    """Each module that is offered swaps."""
    table, matches = rules_for(model), []
    for path, module, scope in _walk("", model, _Scope(), set()):
        if rules := _rules_of(path, module, scope, table):
            matches.append(Match(path, module, rules))
    if not matches and not table:
        raise NothingToSwap(f"kernelgraft recognises no part of {type(model).__name__}")
    return matches
