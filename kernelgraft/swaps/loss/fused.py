"""The fused loss, without a copy of upstream's forward.

That forward runs on a stand-in for `self`, whose head returns lazy logits and whose loss function calls the
real head with its matmul turned into the fused loss.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import MARK
from ...graft.code import Code
from ...graft.libraries import trl
from ...graft.obstacles import Alarm, Obstacle
from ...graft.probe import WIDTH, built_otherwise, compare_forwards, noise, small_linear, twin_of
from ...graft.recognition import Recognition, forward_with
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...graft.swap import Forward, Swap
from ...kernels import linear_cross_entropy
from ...kernels.ops.loss.api import can_tally_early, with_early_tally
from ...kernels.runtime.rows import widened
from ...kernels.runtime.torch_private import children_of, version_of
from ..children import keeping_values
from ..modules import CausalLM
from .head import Head, recognise_head
from .lazy_logits import LazyLogits, UnreadableLogits

_LOSS_ONLY = f"{MARK}_loss_only"
PER_TOKEN = "_kernelgraft_per_token"
WITHOUT_LABELS = "it was called without labels"


@contextlib.contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Fuse the loss in evaluation too, for a caller that will not read the logits."""
    owners = [module for module in model.modules() if "lm_head" in children_of(module)]
    for module in owners:
        vars(module)[_LOSS_ONLY] = True
    try:
        yield
    finally:
        for module in owners:
            vars(module).pop(_LOSS_ONLY, None)


class TokenLosses:
    """Given under the keyword `PER_TOKEN`, it makes a call return each token's loss in place of the mean."""

    # As the loss function made them, before the model added a router loss or a wrapper cast them.
    values: Tensor | None = None


def next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    return torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)


def losses_from_logits(logits: Tensor, target: Tensor) -> Tensor:
    rows = widened(logits).flatten(0, -2)
    return F.cross_entropy(rows, target.to(rows.device).flatten(), reduction="none").view(target.shape)


class _EarlyTargets:
    """The targets, made before the decoder runs, so that their count is ready when the loss needs it."""

    def __init__(self, source: Tensor, shifted: bool, ignore_index: int) -> None:
        self.source, self.state = source, (version_of(source), shifted, ignore_index)
        self.rows = with_early_tally(source if shifted else next_tokens(source, ignore_index), ignore_index)

    @classmethod
    def start(cls, labels: Any, shift_labels: Any, ignore_index: Any) -> "_EarlyTargets | None":
        source = labels if shift_labels is None else shift_labels
        # A change to an inference tensor leaves no trace.
        if not can_tally_early(source) or source.is_inference() or type(ignore_index) is not int:
            return None
        return cls(source, shift_labels is not None, ignore_index)

    def stand_for(self, source: Tensor, shifted: bool, ignore_index: int) -> bool:
        return source is self.source and (version_of(source), shifted, ignore_index) == self.state


class _Call:
    """One forward pass: the head and the loss function that upstream's forward finds."""

    def __init__(
        self, model: CausalLM, head: Head, per_token: TokenLosses | None, early: _EarlyTargets | None
    ) -> None:
        self.model, self.head, self.per_token, self.early = model, head, per_token, early
        self.hidden: Any = None
        self.logits: Any = None

    def stand_in(self) -> StandIn:
        # Dynamo cannot carry a bound method across a graph break.
        head = StandIn(self.head.module, partial(_Call.defer, self))
        return StandIn(self.model, lm_head=head, loss_function=partial(_Call.loss_function, self))

    def defer(self, hidden: Tensor) -> Any:
        self.hidden, self.logits = hidden, self.head.lazy_logits(hidden)
        return self.logits

    def _is_untouched(self, logits: Any) -> bool:
        if isinstance(self.logits, UnreadableLogits):
            return logits is self.logits
        return (
            isinstance(logits, LazyLogits) and logits.inputs is self.logits.inputs and logits.computed is None
        )

    def _fused(self, logits: Any, target: Tensor, **options: Any) -> tuple[Tensor, bool]:
        """The fused loss and True, or real logits and False. `target` is flat."""

        def matmul(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            rows = target.to(hidden.device)
            # Per-token losses make the logits again in the backward pass.
            if self.per_token is not None and not self.head.sharded:
                weight = keeping_values(weight)
            return linear_cross_entropy(hidden.flatten(0, -2), weight, rows, bias, **options)

        if self._is_untouched(logits):
            result, obstacle = self.head.call(self.hidden, matmul)
        else:
            result, obstacle = logits, Obstacle("its forward changes the logits before the loss")
        if obstacle is not None:
            note_fallback(FusedLossSwap.kernel, obstacle)
        elif isinstance(logits, LazyLogits) and result.requires_grad:
            result.register_hook(logits.inputs.expire)
        return result, obstacle is None

    def _flat_targets(self, source: Tensor, shifted: bool, ignore_index: int) -> Tensor:
        early = None if torch.compiler.is_compiling() else self.early
        if early is not None and early.stand_for(source, shifted, ignore_index):
            return early.rows
        return (source if shifted else next_tokens(source, ignore_index)).flatten()

    def loss_function(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        source = labels if shift_labels is None else shift_labels
        target = self._flat_targets(source, shift_labels is not None, ignore_index)
        if self.per_token is not None:
            result, fused = self._fused(logits, target, reduction="none")
            self.per_token.values = (result if fused else losses_from_logits(result, target)).view(
                source.shape
            )
            # The model adds its router loss in place.
            return self.per_token.values.clone()
        result, fused = self._fused(logits, target, ignore_index=ignore_index, divisor=num_items_in_batch)
        if fused:
            return result.reshape(num_items_in_batch.shape) if _has_dimensions(num_items_in_batch) else result
        named = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, **kwargs}
        return self.model.loss_function(result, labels, vocab_size, shift_labels=shift_labels, **named)


def _has_dimensions(count: Any) -> bool:
    return isinstance(count, Tensor) and count.ndim > 0


def _wants_only_the_loss(model: nn.Module) -> bool:
    return (model.training and torch.is_grad_enabled()) or _LOSS_ONLY in model.__dict__


def _custom_loss(model: CausalLM) -> Obstacle | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return None if model.loss_function is ForCausalLMLoss else Obstacle("it has a custom loss function")


@dataclass(eq=False)
class FusedLoss:
    head: Head
    # The position of the labels among the forward's arguments.
    labels_at: int

    def __call__(self, inner: Forward, model: CausalLM, /, *args: Any, **kwargs: Any) -> Any:
        per_token = kwargs.pop(PER_TOKEN, None)
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if per_token is None:
            if not _wants_only_the_loss(model):
                return inner(model, *args, **kwargs)
            obstacle = Obstacle(WITHOUT_LABELS, Alarm.NONE) if labels is None else _custom_loss(model)
            if obstacle is not None:
                note_fallback(FusedLossSwap.kernel, obstacle)
                return inner(model, *args, **kwargs)
        early = None
        if not torch.compiler.is_compiling():
            early = _EarlyTargets.start(labels, kwargs.get("shift_labels"), kwargs.get("ignore_index", -100))
        return inner(_Call(model, self.head, per_token, early).stand_in(), *args, **kwargs)


class _ProbeOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _ProbeBody(nn.Module):
    """Takes the place of the decoder in a twin."""

    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> _ProbeOutput:
        return _ProbeOutput(inputs_embeds)


@dataclass(frozen=True)
class FusedLossSwap(Swap):
    switch = "fused_loss"
    kernel = "linear_cross_entropy"
    own_keywords = (PER_TOKEN,)

    def relies_on(self, upstream: Forward, code: Code) -> None:
        from transformers.loss import loss_utils

        for name in ("fixed_cross_entropy", "ForCausalLMLoss"):
            code.add(code.bind(loss_utils, name), given_keywords=True)

    def recognise(self, module: CausalLM, found: Recognition) -> FusedLoss:
        head = recognise_head(found.reader.child(module, "lm_head"), found.reader)
        return FusedLoss(head, found.parameters.index("labels"))

    def obstacle_for_call(
        self, obstacle: Obstacle, module: CausalLM, given: Mapping[str, Any]
    ) -> Obstacle | None:
        if not _wants_only_the_loss(module):
            return None
        return Obstacle(WITHOUT_LABELS, Alarm.NONE) if given.get("labels") is None else obstacle

    def bypass(self, module: CausalLM) -> Obstacle | None:
        return Obstacle(trl.OWN_HEAD, Alarm.NONE) if trl.has_own_head(module) else _custom_loss(module)

    def absence(self, model: nn.Module) -> str | None:
        has_head = any("lm_head" in children_of(module) for module in model.modules())
        return super().absence(model) if has_head else None

    def probe(self, module: CausalLM, upstream: Forward) -> None:
        if "model" not in children_of(module):
            bodies = ", ".join(name for name in children_of(module) if name != "lm_head")
            raise built_otherwise(f"its decoder is named {bodies}, and the fused loss needs one named model")
        # A float32 sum over a real vocabulary is off by as much as a probe tolerates.
        config = copy.deepcopy(module.config)
        config.get_text_config().vocab_size = vocabulary = WIDTH
        twin = twin_of(
            module, children={"model": _ProbeBody(), "lm_head": small_linear(WIDTH // 4, vocabulary)}
        )
        vars(twin).update(config=config, vocab_size=vocabulary)
        # A custom loss function is an obstacle at call time, and may be gone by then.
        vars(twin).pop("_loss_function", None)
        labels = torch.tensor([[0, 1, -100, vocabulary - 1]])
        common: dict[str, Any] = {"labels": labels, "return_dict": True, "output_router_logits": False}
        others = {"shift_labels": labels.abs() % 3, "ignore_index": 1, "num_items_in_batch": 7}

        def results(forward: Forward) -> Forward:
            def call(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
                output = forward(*args, **kwargs)
                return output.loss, output.logits / 10

            return call

        for kwargs in (common, {**common, **others}):
            hidden = noise(1, 4, WIDTH // 4) * 4
            compare_forwards(
                twin, results(upstream), results(forward_with(self)), inputs_embeds=hidden, **kwargs
            )
