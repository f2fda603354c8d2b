"""The fused loss, without a copy of upstream's forward.

That forward runs on a proxy for `self`, whose head returns lazy logits and whose loss function calls the
real head with its matmul turned into the fused loss.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.classes import MARK, swaps_of, upstream_class
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Severity, Unsupported, quiet
from ...graft.libraries import trl
from ...graft.probe import compare
from ...graft.proxy import Proxy
from ...graft.rebind import names_in
from ...graft.recognition import Recognition, forward_with
from ...graft.records import note_fallback
from ...graft.swap import Forward, Swap
from ...kernels import linear_cross_entropy
from ...kernels.ops.loss.api import can_tally_early, token_scores, with_early_tally
from ...kernels.ops.loss.reference import Options, Scores, scores_of
from ...kernels.runtime.torch_private import children_of, version_of
from ..children import keeping_values
from ..modules import CausalLM
from .form import Form
from .head import Head, path_to_head, recognise_head
from .lazy_logits import LazyLogits, UnreadableLogits
from .probe_model import KEEP_IT, ProbeModel
from .trl_head import fallback_under_trl

_LOSS_ONLY = f"{MARK}_loss_only"
PER_TOKEN = "_kernelgraft_per_token"
WITHOUT_LABELS = "it was called without labels"
_INLINE_LOSSES = {"CrossEntropyLoss", "cross_entropy"}


def _names_in(forward: Forward) -> set[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return set() if code is None else names_in(code)


def has_language_head(module: nn.Module) -> bool:
    """Whether `module` makes a loss from a language head, and so is worth a probe.

    A wrapper that only hands its labels to the model inside it has none. One that makes the loss from that
    model's logits has, so once this is true of a module, its descendants are not to be asked.
    """
    from transformers import GenerationMixin, PreTrainedModel

    if not isinstance(module, PreTrainedModel) or not isinstance(module, GenerationMixin):
        return False
    forward, path = upstream_class(module).forward, path_to_head(module)
    if path is None or "labels" not in inspect.signature(forward).parameters:
        return False
    wraps = isinstance(children_of(module)[path[0]], PreTrainedModel)
    return not wraps or not _names_in(forward).isdisjoint({"loss_function", *_INLINE_LOSSES})


def fused_loss_of(module: nn.Module) -> "FusedLossSwap | None":
    return next((swap for swap in swaps_of(module) if isinstance(swap, FusedLossSwap)), None)


@contextlib.contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Fuse the loss in evaluation too, for a caller that will not read the logits."""
    owners = [module for module in model.modules() if fused_loss_of(module) is not None]
    for module in owners:
        vars(module)[_LOSS_ONLY] = True
    try:
        yield
    finally:
        for module in owners:
            vars(module).pop(_LOSS_ONLY, None)


class TokenLosses:
    """Given under the keyword `PER_TOKEN`, it makes a call return each token's loss in place of the mean."""

    def __init__(self, temperature: float, wanted: tuple[str, ...]) -> None:
        self.temperature, self.wanted = temperature, wanted
        # As the loss function made them, before the model added a router loss or a wrapper cast them.
        self.values: Tensor | None = None

    def _stacked(self, scores: Scores) -> Tensor:
        """In one tensor, so that every gradient passes the hooks which wrappers put on a model's loss."""
        return torch.stack([scores.loss, *(getattr(scores, name) for name in self.wanted)])

    def from_head(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, form: Form) -> Tensor:
        form = form.times(1 / self.temperature)
        options = Options(logit_scale=form.scale, softcap=form.softcap)
        return self._stacked(token_scores(x, weight, target, bias, options, self.wanted))

    def from_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        rows, options = logits.flatten(0, -2), Options(logit_scale=1 / self.temperature)
        return self._stacked(scores_of(rows, target.to(rows.device).flatten(), options, self.wanted))


def next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    return torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)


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


class _HeadCall:
    """A call of the head that was put off. It is the `Origin` of the logits that stand for its result."""

    def __init__(self, head: Head, hidden: Tensor) -> None:
        self.head: Any = head
        self.hidden: Any = hidden
        self.is_open, self.fused, self.left = True, False, False

    def close(self) -> None:
        """The logits outlive the forward, and must keep neither the model nor its graph alive."""
        self.is_open, self.head, self.hidden = False, None, None

    def shape(self, form: Form) -> tuple[int, ...]:
        entries = self.head.linear.out_features
        return (*self.hidden.shape[:-1], min(entries, form.entries or entries))

    def logits(self, form: Form, dtype: torch.dtype | None = None) -> Any:
        return self.head.lazy_logits(self.hidden, self, form, dtype)

    def leave(self, fallback: Unsupported) -> None:
        """Say once why the logits are made after all."""
        if not self.left:
            self.left = True
            note_fallback(FusedLossSwap.kernel, fallback)

    def note_read(self, method: str) -> None:
        if self.is_open and self.fused:
            reason = f"its forward reads the logits beside the loss ({method}), as for a z-loss"
            self.leave(Unsupported(Code.LOSS, reason, Severity.WARNING, KEEP_IT))
        elif self.is_open:
            reason = f"its forward changes the logits before the loss ({method}), beyond a scale and a cap"
            self.leave(Unsupported(Code.LOSS, reason, advice=KEEP_IT))


def _is_unread(logits: Any) -> bool:
    if isinstance(logits, LazyLogits):
        return logits.computed is None and logits.origin.is_open
    return isinstance(logits, UnreadableLogits) and logits.origin.is_open


class _Call:
    """One forward pass: the head and the loss function that upstream's forward finds."""

    def __init__(
        self, model: CausalLM, part: "FusedLoss", per_token: TokenLosses | None, early: _EarlyTargets | None
    ) -> None:
        self.model, self.per_token, self.early = model, per_token, early
        self.head, self.shifts = part.head, part.shifts
        self.head_calls: list[_HeadCall] = []

    def proxy(self) -> Proxy:
        # Dynamo cannot carry a bound method across a graph break.
        own = self.head.replaced_by(partial(_Call.defer, self))
        return Proxy(self.model, loss_function=partial(_Call.loss_function, self), **own)

    def defer(self, hidden: Tensor) -> Any:
        self.head_calls.append(_HeadCall(self.head, hidden))
        return self.head_calls[-1].logits(Form())

    def close(self) -> None:
        accounted_for = False
        for head_call in self.head_calls:
            accounted_for = accounted_for or head_call.fused or head_call.left
            head_call.close()
        if not accounted_for:
            reason = "its forward does not give its head's logits to loss_function"
            note_fallback(FusedLossSwap.kernel, Unsupported(Code.LOSS, reason, advice=KEEP_IT))

    def _fused(self, logits: Any, target: Tensor, **options: Any) -> tuple[Tensor, bool]:
        """The fused loss and True, or real logits and False. `target` is flat."""
        if not _is_unread(logits):
            return logits, False
        origin, form = logits.origin, logits.form

        def matmul(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            x, rows = hidden.flatten(0, -2), target.to(hidden.device)
            # Per-token losses make the logits again in the backward pass.
            if self.per_token is not None and not self.head.sharded:
                weight = keeping_values(weight)
            weight, bias = form.rows_of(weight, bias)
            if self.per_token is not None:
                return self.per_token.from_head(x, weight, rows, bias, form)
            shaping = {"logit_scale": form.scale, "softcap": form.softcap}
            return linear_cross_entropy(x, weight, rows, bias, **shaping, **options)

        result, fallback = self.head.call(origin.hidden, matmul)
        if fallback is not None:
            origin.leave(fallback)
            return form.of(result), False
        origin.fused = True
        if isinstance(logits, LazyLogits) and result.requires_grad:
            result.register_hook(logits.inputs.expire)
        return result, True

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
        shift_labels = shift_labels if self.shifts else labels
        source = labels if shift_labels is None else shift_labels
        if self.per_token is not None and shift_labels is not None:
            raise ValueError(
                f"token_logprobs: {self.model.__class__.__name__} does not predict its input's tokens "
                "from those before it; use a causal-LM model"
            )
        target = self._flat_targets(source, shift_labels is not None, ignore_index)
        if self.per_token is not None:
            result, fused = self._fused(logits, target)
            values = result if fused else self.per_token.from_logits(result, target)
            self.per_token.values = values.view(len(values), *source.shape)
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


def _loss_name(shifts: bool) -> str:
    return "ForCausalLMLoss" if shifts else "ForMaskedLMLoss"


def custom_loss(model: CausalLM, shifts: bool = True) -> Unsupported | None:
    from transformers.loss import loss_utils

    known = model.loss_function is getattr(loss_utils, _loss_name(shifts))
    return None if known else Unsupported(Code.LOSS, "it has a custom loss function")


@dataclass(eq=False)
class FusedLoss:
    head: Head
    # The position of the labels among the forward's arguments.
    labels_at: int
    shifts: bool

    def __call__(self, inner: Forward, model: CausalLM, /, *args: Any, **kwargs: Any) -> Any:
        per_token = kwargs.pop(PER_TOKEN, None)
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if per_token is None:
            if not _wants_only_the_loss(model):
                return inner(model, *args, **kwargs)
            fallback = quiet(Code.LOSS, WITHOUT_LABELS) if labels is None else custom_loss(model, self.shifts)
            if fallback is not None:
                note_fallback(FusedLossSwap.kernel, fallback)
                return inner(model, *args, **kwargs)
        early = None
        if not torch.compiler.is_compiling():
            shift_labels = kwargs.get("shift_labels") if self.shifts else labels
            early = _EarlyTargets.start(labels, shift_labels, kwargs.get("ignore_index", -100))
        call = _Call(model, self, per_token, early)
        output = inner(call.proxy(), *args, **kwargs)
        call.close()
        return output


@dataclass(frozen=True)
class FusedLossSwap(Swap):
    switch = "fused_loss"
    kernel = "linear_cross_entropy"
    own_keywords = (PER_TOKEN,)

    # False where a position has the label that it predicts, as in an encoder-decoder.
    shifts: bool = True

    def variants(self, module: nn.Module) -> tuple[Swap, ...]:
        return self, FusedLossSwap(shifts=False)

    def relies_on(self, upstream: Forward, code: UpstreamCode) -> None:
        from transformers.loss import loss_utils

        for name in ("fixed_cross_entropy", _loss_name(self.shifts)):
            code.add(code.bind(loss_utils, name), given_keywords=True)

    def recognise(self, module: CausalLM, found: Recognition) -> FusedLoss:
        head = recognise_head(module, found.reader)
        return FusedLoss(head, found.parameters.index("labels"), self.shifts)

    def fallback_for_call(
        self, fallback: Unsupported, module: CausalLM, given: Mapping[str, Any]
    ) -> Unsupported | None:
        if not _wants_only_the_loss(module):
            return None
        return quiet(Code.LOSS, WITHOUT_LABELS) if given.get("labels") is None else fallback

    def bypass(self, module: CausalLM) -> Unsupported | None:
        return fallback_under_trl(module) if trl.has_own_head(module) else custom_loss(module, self.shifts)

    def detail(self, module: CausalLM) -> str:
        return "in the place of TRL's chunked head" if trl.has_own_head(module) else ""

    def absence(self, model: nn.Module) -> str | None:
        has_head = any("lm_head" in children_of(module) for module in model.modules())
        return super().absence(model) if has_head else None

    def probe(self, module: CausalLM, upstream: Forward) -> None:
        small, names = ProbeModel(module, upstream), _names_in(upstream)
        if "loss_function" not in names and not names.isdisjoint(_INLINE_LOSSES):
            raise Unsupported(
                Code.LOSS,
                "its forward makes a cross-entropy of its own, and not by loss_function",
                advice=KEEP_IT,
            )
        leaves = [small.hidden, *small.head.parameters()]
        for given in small.calls():
            # Ours runs first, since its fallbacks say more than upstream's errors would.
            ours = _results(forward_with(self)(small.model, **given))
            compare(partial(_results, small.run_upstream(given)), partial(tuple, ours), leaves)


def _results(output: Any) -> tuple[Tensor, Tensor]:
    return output.loss, output.logits / 10
