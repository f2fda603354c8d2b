"""The fused loss, without a copy of upstream's forward.

That forward runs on a proxy for `self`, whose head returns lazy logits. Its loss function calls the real
head, with the matmul turned into the fused loss. Without labels, the program's own loss finds the fused op.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.classes import MARK, forward_parameters, swaps_of, upstream_class
from ...graft.code import UpstreamCode
from ...graft.fallbacks import Code, Unsupported, quiet
from ...graft.libraries import fsdp, transformers, trl
from ...graft.probe import compare
from ...graft.proxy import Proxy, shadowed
from ...graft.rebind import names_used_by
from ...graft.recognition import forward_with
from ...graft.records import note_fallback
from ...graft.swap import Forward, KernelSwap, Recognition, Swap
from ...kernels import linear_cross_entropy
from ...kernels.ops.loss.api import can_copy_early, on_host, token_scores, with_early_copy
from ...kernels.ops.loss.reference import Options, Scores, scores_of
from ...kernels.runtime.device import may_synchronize
from ...kernels.runtime.torch_private import children_of, is_replica, under_dynamo, version_of
from ...tracking.tensor import exact_values, with_placeholders
from ..children import view_for_backward
from . import gather
from .deferred import DeferredHead, State, unknown_loss
from .head import Head, path_to_head, recognise_head
from .lazy_logits import lazy_logits, whole_logits
from .lowering import through_logits
from .probe_model import ProbeModel
from .proxy_logits import ProxyLogits
from .transform import Transform
from .trl_head import fallback_under_trl

_LOSS_ONLY = f"{MARK}_loss_only"
PER_TOKEN = "_kernelgraft_per_token"
WITHOUT_LABELS = "it was called without labels, and its logits cannot be made later"
_INLINE_LOSSES = {"CrossEntropyLoss", "cross_entropy"}


class CausalLM(nn.Module):
    """For annotations: upstream's model with a language head."""

    loss_function: Callable[..., Tensor]


def has_language_head(module: nn.Module) -> bool:
    """Whether `module` makes a loss from a language head, and so is worth a probe.

    A wrapper that only hands its labels to the model inside it has none. One that makes the loss from that
    model's logits has, so once this is true of a module, its descendants are not to be asked.
    """
    from transformers import GenerationMixin, PreTrainedModel

    if not isinstance(module, PreTrainedModel) or not isinstance(module, GenerationMixin):
        return False
    forward, path = upstream_class(module).forward, path_to_head(module)
    if path is None or "labels" not in forward_parameters(module):
        return False
    wraps = isinstance(children_of(module)[path[0]], PreTrainedModel)
    return not wraps or not names_used_by(forward).isdisjoint({"loss_function", *_INLINE_LOSSES})


def fused_loss_of(module: nn.Module) -> "FusedLossSwap | None":
    return next((swap for swap in swaps_of(module) if isinstance(swap, FusedLossSwap)), None)


@contextlib.contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Fuse the loss in evaluation even where the logits cannot be read later, for a caller that will not."""
    with contextlib.ExitStack() as stack:
        for module in filter(fused_loss_of, model.modules()):
            stack.enter_context(shadowed(module, _LOSS_ONLY, True))
        yield


def is_loss_only(model: nn.Module | None) -> bool:
    return model is not None and _LOSS_ONLY in model.__dict__


class TokenLosses:
    """Given under the keyword `PER_TOKEN`, it makes a call return each token's loss in place of the mean."""

    def __init__(self, temperature: float, wanted: tuple[str, ...]) -> None:
        self.temperature, self.wanted = temperature, wanted
        # As the loss function made them, before the model added a router loss or a wrapper cast them.
        self.values: Tensor | None = None

    def _stacked(self, scores: Scores) -> Tensor:
        """In one tensor, so that every gradient passes the hooks which wrappers put on a model's loss."""
        return torch.stack([scores.loss, *(getattr(scores, name) for name in self.wanted)])

    def from_head(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, transform: Transform
    ) -> Tensor:
        options = Options(**transform.times(1 / self.temperature).options(weight))
        return self._stacked(token_scores(x, weight, target, bias, options, self.wanted))

    def from_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        rows, options = logits.flatten(0, -2), Options(logit_scale=1 / self.temperature)
        return self._stacked(scores_of(rows, target.to(rows.device).flatten(), options, self.wanted))


def next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    return torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)


class _EarlyTargets:
    """The targets, made before the decoder runs, so that they are on the host when the loss needs it."""

    def __init__(self, source: Tensor, shifted: bool, ignore_index: int) -> None:
        self.source, self.state = source, (version_of(source), shifted, ignore_index)
        self.rows = with_early_copy(source if shifted else next_tokens(source, ignore_index))

    @classmethod
    def start(cls, labels: Any, shift_labels: Any, ignore_index: Any) -> "_EarlyTargets | None":
        source = labels if shift_labels is None else shift_labels
        # A change to an inference tensor leaves no trace.
        if not can_copy_early(source) or source.is_inference() or type(ignore_index) is not int:
            return None
        return cls(source, shift_labels is not None, ignore_index)

    def stand_for(self, source: Tensor, shifted: bool, ignore_index: int) -> bool:
        return source is self.source and (version_of(source), shifted, ignore_index) == self.state


def _deferred_call_of(logits: Any) -> tuple[DeferredHead, Transform] | None:
    """What `logits` stand for, if they are all of a running call's, and have not been made."""
    if isinstance(logits, ProxyLogits):
        is_unmade = (
            logits.made is None and logits.head.is_running and logits.has_graph == logits.head.has_graph
        )
        return (logits.head, logits.transform) if is_unmade else None
    whole = whole_logits(logits)
    return (whole.head, whole.transform) if whole is not None and whole.head.is_running else None


def _hidden_for(head: DeferredHead, target: Tensor, ignore_index: int) -> Tensor:
    """The head's input as a plain tensor, exact wherever a target counts."""
    unknown = None if torch.compiler.is_compiling() else head.unknown_rows()
    if (
        unknown is not None
        and len(unknown) == len(target)
        and (unknown & (on_host(target) != ignore_index)).any()
    ):
        return exact_values(head.hidden)
    return with_placeholders(head.hidden)


@dataclass(eq=False)
class _Forward:
    """One forward pass: the head and the loss function that upstream's forward finds."""

    model: CausalLM
    head: Head
    shifts: bool
    fuses: bool
    per_token: TokenLosses | None
    early: _EarlyTargets | None
    deferred: list[DeferredHead]

    def proxy(self) -> Proxy:
        # Dynamo cannot carry a bound method across a graph break.
        own: dict[str, Any] = self.head.replaced_by(partial(_Forward.defer, self))
        if self.fuses:
            own["loss_function"] = partial(_Forward.loss_function, self)
        return Proxy(self.model, **own)

    def defer(self, hidden: Tensor) -> Any:
        # Beside a training loss, hardly anyone looks at the logits. Otherwise they are what the call is for.
        head = DeferredHead(self.head, hidden, self.fuses, not (self.fuses and _trains(self.model)))
        self.deferred.append(head)
        if torch.compiler.is_compiling() or not head.snapshots:
            return ProxyLogits(head, Transform(), head.dtype, head.hidden.device)
        return lazy_logits(head)

    def close(self) -> None:
        is_unused = self.fuses
        for head in self.deferred:
            is_unused = is_unused and head.state is State.PENDING
            head.close()
        if is_unused:
            reason = "its forward does not give its head's logits to loss_function"
            note_fallback(FusedLossSwap.kernel, unknown_loss(reason))

    def _fused(self, logits: Any, target: Tensor, **options: Any) -> tuple[Tensor, bool]:
        """The fused loss and True, or else the logits and False. `target` is flat."""
        if (unmade := _deferred_call_of(logits)) is None:
            return logits.make("the loss") if isinstance(logits, ProxyLogits) else logits, False
        head, transform = unmade
        per_token, ignore_index = self.per_token, options.get("ignore_index", -100)

        def matmul(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            x, rows = hidden.flatten(0, -2), target.to(hidden.device)
            # Per-token losses make the logits again in the backward pass.
            if per_token is not None and not self.head.sharded:
                weight = view_for_backward(weight)
            weight, bias = transform.rows_of(weight, bias)
            if per_token is not None:
                return per_token.from_head(x, weight, rows, bias, transform)
            return linear_cross_entropy(x, weight, rows, bias, **transform.options(weight), **options)

        def from_logits(z: Tensor) -> Tensor:
            rows, divisor = target.to(z.device), options["divisor"]
            total = F.cross_entropy(
                z.float().flatten(0, -2), rows, ignore_index=ignore_index, reduction="sum"
            )
            return total / ((rows != ignore_index).sum() if divisor is None else divisor)

        result, fallback = self.head.call(_hidden_for(head, target, ignore_index), matmul)
        if fallback is not None:
            head.fall_back(fallback)
            return transform.of(result), False
        head.state = State.FUSED
        is_hookable = per_token is None and not isinstance(logits, ProxyLogits)
        return through_logits(result, logits, from_logits) if is_hookable else result, True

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
            is_shaped = isinstance(num_items_in_batch, Tensor) and num_items_in_batch.ndim > 0
            return result.reshape(num_items_in_batch.shape) if is_shaped else result
        named = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, **kwargs}
        return self.model.loss_function(result, labels, vocab_size, shift_labels=shift_labels, **named)


def _trains(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()


def _wants_only_the_loss(model: nn.Module) -> bool:
    return _trains(model) or is_loss_only(model)


def _may_stay_lazy(model: nn.Module, head: Head, kwargs: Mapping[str, Any]) -> bool:
    """Whether the logits can be made whenever they are read, and the call is no step of `generate`."""
    if under_dynamo() or torch.is_inference_mode_enabled():
        return False
    if (kwargs.get("use_cache") or transformers.cache_in(kwargs) is not None) and not _trains(model):
        return False
    return head.is_readable() and not fsdp.gathers(head.linear) and may_synchronize(head.linear.weight)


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
        if is_replica(model):
            gather.install()
        is_lazy = per_token is None and _may_stay_lazy(model, self.head, kwargs)
        fuses = per_token is not None or (labels is not None and (is_lazy or _wants_only_the_loss(model)))
        fallback = custom_loss(model, self.shifts) if fuses and per_token is None else None
        if not is_lazy and (fallback or not fuses):
            if _wants_only_the_loss(model):
                code = Code.COMPILED if under_dynamo() else Code.SHARDED
                note_fallback(FusedLossSwap.kernel, fallback or quiet(code, WITHOUT_LABELS))
            return inner(model, *args, **kwargs)
        fuses = fuses and fallback is None
        early = None
        if fuses and not torch.compiler.is_compiling():
            shift_labels = kwargs.get("shift_labels") if self.shifts else labels
            early = _EarlyTargets.start(labels, shift_labels, kwargs.get("ignore_index", -100))
        forward = _Forward(model, self.head, self.shifts, fuses, per_token, early, deferred=[])
        output = inner(forward.proxy(), *args, **kwargs)
        forward.close()
        return output


@dataclass(frozen=True)
class FusedLossSwap(KernelSwap):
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
        if given.get("labels") is None:
            return quiet(fallback.code, f"its logits are made whole, since {fallback.cause}")
        return fallback

    def bypass(self, module: CausalLM) -> Unsupported | None:
        return fallback_under_trl(module) if trl.has_chunked_head(module) else None

    def detail(self, module: CausalLM) -> str:
        return "in the place of TRL's chunked head" if trl.has_chunked_head(module) else ""

    def absence(self, model: nn.Module) -> str | None:
        has_head = any("lm_head" in children_of(module) for module in model.modules())
        return super().absence(model) if has_head else None

    def probe(self, module: CausalLM, upstream: Forward) -> None:
        small, names = ProbeModel(module, upstream), names_used_by(upstream)
        if "loss_function" not in names and not names.isdisjoint(_INLINE_LOSSES):
            raise unknown_loss("its forward makes a cross-entropy of its own, and not by loss_function")
        leaves = [small.hidden, *small.head.parameters()]
        for given in small.calls():
            # Ours runs first, since its fallbacks say more than upstream's errors would.
            ours = _results(forward_with(self)(small.model, **given))
            compare(partial(_results, small.run_upstream(given)), partial(tuple, ours), leaves)


def _results(output: Any) -> tuple[Tensor, Tensor]:
    return output.loss, output.logits / 10
