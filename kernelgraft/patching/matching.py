"""Which swaps each module of a model is offered: those of its table, or else proposed ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..graft.classes import upstream_class
from ..swaps.activation import ActivationSwap
from ..swaps.expert_adapters import ExpertAdaptersSwap, is_parent_of_experts
from ..swaps.linear.adapters import AdaptersSwap, LinearChildrenSwap
from ..swaps.linear.fp8 import FP8Swap
from ..swaps.loss.fused import FusedLossSwap, has_language_head
from ..swaps.mixers.mamba2 import Mamba2Swap, has_inline_scan
from ..swaps.mlp import GatedMLPSwap
from ..swaps.norm import LayerNormSwap, RMSNormSwap
from ..swaps.relu_squared_mlp import ReLUSquaredMLPSwap, is_relu_squared_mlp
from .proposals import proposals
from .table import ADDED, ARCHITECTURES, NothingToSwap, Rule, architectures_in, model_types_of

# Beside the modules whose linear layers we group, these have their adapters fused.
ADAPTED_CLASSES = ("Attention", "MLP", "GatedDeltaNet")


class Match(NamedTuple):
    path: str
    module: nn.Module
    rules: list[Rule]


class _Scope(NamedTuple):
    """What a module lies in."""

    # False in a projector or a tower, and in what a user has built around the model.
    in_text_model: bool = False
    # The config classes of the vision and audio towers of the models around it.
    towers: tuple[type, ...] = ()
    in_tower: bool = False
    # Whether a built-in table describes this part of the model whole.
    has_table: bool = False
    is_added: bool = False
    under_a_head: bool = False
    has_sdpa: bool = True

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
            has_sdpa=getattr(module, "_supports_sdpa", self.has_sdpa),
            towers=(*self.towers, *parts - {type(text)}) if is_composite else self.towers,
            has_table=self.has_table or any(table.family != ADDED for table in tables),
            is_added=self.is_added or any(table.family == ADDED for table in tables),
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


def _offered(path: str, module: nn.Module, scope: _Scope, tabled: list[Rule]) -> Iterator[Rule]:
    for rule in tabled:
        # A wrapper that makes the loss from the logits of the model inside it has the one fused loss.
        is_second_loss = scope.under_a_head and isinstance(rule.swap, FusedLossSwap)
        if rule.matches(path, module) and not is_second_loss:
            yield rule
    if scope.has_table or scope.in_tower:
        return
    swaps = list(proposals(path, module, pads_attention=not scope.has_sdpa)) if scope.in_text_model else []
    # Whoever named a model's parts and left out its loss may read the logits after the optimizer's step.
    if not scope.under_a_head and not scope.is_added and has_language_head(module):
        swaps.append(FusedLossSwap())
    for swap in swaps:
        yield Rule(upstream_class(module).__name__, swap, proposed=True)


def rules_for(model: nn.Module) -> list[Rule]:
    return [rule for architecture in architectures_in(model) for rule in architecture.rules]


def _implied_rules(module: nn.Module, rules: list[Rule], scope: _Scope) -> Iterator[Rule]:
    """No table names these, which follow from a module's other swaps and its children.

    Any parent of linear layers or of experts may get adapters, before or after it is patched.
    """
    name = upstream_class(module).__name__
    grouped = any(isinstance(rule.swap, LinearChildrenSwap | GatedMLPSwap | ActivationSwap) for rule in rules)
    is_mamba = any(isinstance(rule.swap, Mamba2Swap) for rule in rules) and not has_inline_scan(module)
    has_layers = grouped or is_mamba or (scope.in_text_model and name.endswith(ADAPTED_CLASSES))
    is_norm = any(isinstance(rule.swap, RMSNormSwap | LayerNormSwap) for rule in rules)
    if has_layers and is_relu_squared_mlp(module):
        yield Rule(name, ReLUSquaredMLPSwap(), proposed=True)
    if (has_layers or is_norm) and scope.in_text_model:
        yield Rule(name, FP8Swap(), proposed=True)
    if has_layers:
        yield Rule(name, AdaptersSwap(), proposed=not scope.has_table and all(r.proposed for r in rules))
    if scope.in_text_model and is_parent_of_experts(module):
        yield Rule(name, ExpertAdaptersSwap(), proposed=True)


def matched_modules(model: nn.Module) -> list[Match]:
    """Each module that is offered swaps. For each kernel, the first rule that matches it decides."""
    tabled, matches = rules_for(model), []
    for path, module, scope in _walk("", model, _Scope(), set()):
        by_kernel: dict[str, Rule] = {}
        for rule in _offered(path, module, scope, tabled):
            by_kernel.setdefault(rule.swap.kernel, rule)
        rules = list(by_kernel.values())
        rules = [*rules, *_implied_rules(module, rules, scope)]
        if rules:
            matches.append(Match(path, module, rules))
    if not matches and not tabled:
        raise NothingToSwap(f"kernelgraft recognises no part of {type(model).__name__}")
    return matches
