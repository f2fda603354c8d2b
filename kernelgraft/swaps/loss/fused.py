"""The fused loss, without a copy of upstream's forward.

That forward runs on a stand-in for `self`, whose head returns lazy logits and whose loss function calls the
real head with its matmul turned into the fused loss.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graft.obstacles import hooks_of, tensor_obstacle
from ...graft.probe import WIDTH, compare_forwards, noise, small_linear, twin_of
from ...graft.rebind import argument_reader
from ...graft.records import note_fallback
from ...graft.stand_in import StandIn
from ...kernels import linear_cross_entropy
from ...kernels.runtime.rows import widened
from ...patching.table import Forward, Swap
from .head import call_head, head_obstacle, linear_in
from .lazy_logits import LazyLogits, UnreadableLogits, lazy_linear

_LOSS_ONLY = "_kernelgraft_loss_only"
PER_TOKEN = "_kernelgraft_per_token"


@contextlib.contextmanager
def loss_only(model: nn.Module) -> Iterator[None]:
    """Fuse the loss in evaluation too, for a caller that will not read the logits."""
    owners = [module for module in model.modules() if "lm_head" in module._modules]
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


class _Model(StandIn):
    def __init__(self, model: nn.Module, per_token: TokenLosses | None) -> None:
        super().__init__(model)
        self._per_token = per_token
        self._hidden: Any = None
        self._logits: Any = None

    @property
    def lm_head(self) -> "_DeferredHead":
        return _DeferredHead(self._module.lm_head, self._defer)

    def _defer(self, hidden: Tensor) -> Any:
        head = self._module.lm_head
        linear = linear_in(head)
        self._hidden = hidden
        if torch.compiler.is_compiling():
            self._logits = UnreadableLogits("they cannot be made later under torch.compile")
        elif (
            hooks_of(head)
            or hooks_of(linear)
            or tensor_obstacle(hidden, linear.weight)
            or linear.weight.is_meta
        ):
            self._logits = UnreadableLogits("they cannot be made later from a sharded or offloaded head")
        else:
            self._logits = lazy_linear(hidden.to(linear.weight.device), linear.weight, linear.bias)
        return self._logits

    def _is_untouched(self, logits: Any) -> bool:
        if isinstance(self._logits, UnreadableLogits):
            return logits is self._logits
        return (
            isinstance(logits, LazyLogits)
            and logits.recipe is self._logits.recipe
            and logits.computed is None
        )

    def _fused(self, logits: Any, target: Tensor, **options: Any) -> tuple[Tensor, bool]:
        """The fused loss and True, or real logits and False."""

        def matmul(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            rows = target.to(hidden.device).flatten()
            return linear_cross_entropy(hidden.flatten(0, -2), weight, rows, bias, **options)

        reason: str | None = "its forward changes the logits before the loss"
        result = logits
        if self._is_untouched(logits):
            result, reason = call_head(self._module.lm_head, self._hidden, matmul)
        if reason is not None:
            note_fallback(self._module, reason)
        elif isinstance(logits, LazyLogits) and result.requires_grad:
            result.register_hook(logits.recipe.expire)
        return result, reason is None

    def loss_function(
        self, logits: Any, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None,
        ignore_index: int = -100, shift_labels: Tensor | None = None, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        target = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        if self._per_token is not None:
            result, fused = self._fused(logits, target, reduction="none")
            self._per_token.values = (
                result.view(target.shape) if fused else losses_from_logits(result, target)
            )
            # The model adds its router loss in place.
            return self._per_token.values.clone()
        result, fused = self._fused(logits, target, ignore_index=ignore_index, divisor=num_items_in_batch)
        if fused:
            return result.reshape(num_items_in_batch.shape) if _has_dimensions(num_items_in_batch) else result
        return self._module.loss_function(
            result, labels, vocab_size, num_items_in_batch=num_items_in_batch, ignore_index=ignore_index,
            shift_labels=shift_labels, **kwargs,
        )  # fmt: skip


def _has_dimensions(count: Any) -> bool:
    return isinstance(count, Tensor) and count.ndim > 0


class _DeferredHead(StandIn):
    def __init__(self, head: nn.Module, defer: Callable[[Tensor], Any]) -> None:
        super().__init__(head)
        self._defer = defer

    def __call__(self, hidden: Tensor) -> Any:
        return self._defer(hidden)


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


def _has_trls_head(module: nn.Module) -> bool:
    """TRL's trainers wrap the model's forward, and pass a keyword that keeps it from being called."""

    def is_trls(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")

    forward = vars(module).get("forward")
    return forward is not None and is_trls(inspect.unwrap(forward, stop=is_trls))


@dataclass(frozen=True)
class FusedLossSwap(Swap):
    switch = "fused_loss"
    kernel = "linear_cross_entropy"

    def expected_in(self, model: nn.Module) -> bool:
        return any("lm_head" in module._modules for module in model.modules())

    def obstacle(self, module: Any) -> str | None:
        if _has_trls_head(module):
            return "TRL computes the loss with a chunked head of its own, which holds no logits either"
        return self.call_obstacle(module)

    def call_obstacle(self, module: Any) -> str | None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        reason = head_obstacle(module.lm_head)
        if reason is None and module.loss_function is not ForCausalLMLoss:
            return "it has a custom loss function"
        return reason

    def build(self, upstream: Forward) -> Forward:
        labels_in = argument_reader(upstream, "labels")

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            per_token = kwargs.pop(PER_TOKEN, None)
            if per_token is not None:
                return upstream(_Model(module, per_token), *args, **kwargs)
            training = module.training and torch.is_grad_enabled()
            if not training and not getattr(module, _LOSS_ONLY, False):
                return upstream(module, *args, **kwargs)
            labels = labels_in(args, kwargs)
            reason = "it was called without labels" if labels is None else self.call_obstacle(module)
            if reason is None:
                return upstream(_Model(module, None), *args, **kwargs)
            note_fallback(module, reason, harmless=labels is None)
            return upstream(module, *args, **kwargs)

        return forward

    def probe(self, module: Any, upstream: Forward) -> None:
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
                twin, results(upstream), results(self.build(upstream)), inputs_embeds=hidden, **kwargs
            )
