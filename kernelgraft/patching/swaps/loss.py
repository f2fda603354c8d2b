"""The fused loss, without a copy of upstream's forward.

That forward runs on a stand-in for `self`, whose head returns lazy logits and whose loss function calls the
real head as a module, so that sharding and offloading hooks fire, with `F.linear` turned into the fused loss.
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
from torch.overrides import TorchFunctionMode

from ...kernels import linear_cross_entropy
from ..classes import instance_forward, own_class
from ..lazy_logits import LazyLogits, UnreadableLogits, lazy_linear
from ..obstacles import has_user_hook, hooks_of, tensor_obstacle
from ..probe import WIDTH, compare_forwards, noise, small_linear, twin_of
from ..records import note_fallback
from ..stand_in import StandIn
from ..table import Forward, Swap

_LOSS_ONLY = "_kernelgraft_loss_only"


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


class _LinearAsLoss(TorchFunctionMode):
    def __init__(self, target: Tensor, ignore_index: int, divisor: Any) -> None:
        super().__init__()
        self.target, self.ignore_index, self.divisor = target, ignore_index, divisor
        self.obstacle: str | None = "the head did not call F.linear"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3:
            hidden, weight, bias = args
            self.obstacle = tensor_obstacle(hidden, weight, bias)
            if self.obstacle is None:
                return linear_cross_entropy(
                    hidden.flatten(0, -2), weight, self.target.to(hidden.device).flatten(), bias,
                    ignore_index=self.ignore_index, divisor=self.divisor,
                )  # fmt: skip
        return func(*args, **(kwargs or {}))


class _Model(StandIn):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._hidden: Tensor | None = None
        self._logits: Any = None

    @property
    def lm_head(self) -> "_DeferredHead":
        return _DeferredHead(self._module.lm_head, self._defer)

    def _defer(self, hidden: Tensor) -> Any:
        head = self._module.lm_head
        self._hidden = hidden
        if torch.compiler.is_compiling():
            self._logits = UnreadableLogits("they cannot be made later under torch.compile")
        elif hooks_of(head) or tensor_obstacle(hidden, head.weight) or head.weight.is_meta:
            self._logits = UnreadableLogits("they cannot be made later from a sharded or offloaded head")
        else:
            self._logits = lazy_linear(hidden.to(head.weight.device), head.weight, head.bias)
        return self._logits

    def _is_untouched(self, logits: Any) -> bool:
        if isinstance(self._logits, UnreadableLogits):
            return logits is self._logits
        return (
            isinstance(logits, LazyLogits)
            and logits.recipe is self._logits.recipe
            and logits.computed is None
        )

    def loss_function(
        self, logits: Any, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None,
        ignore_index: int = -100, shift_labels: Tensor | None = None, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        reason: str | None = "its forward changes the logits before the loss"
        if self._is_untouched(logits):
            target = shift_labels
            if target is None:
                target = torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)
            mode = _LinearAsLoss(target, ignore_index, num_items_in_batch)
            with mode:
                result = self._module.lm_head(self._hidden)
            if mode.obstacle is None:
                if isinstance(logits, LazyLogits) and result.requires_grad:
                    result.register_hook(logits.recipe.expire)
                return (
                    result.reshape(num_items_in_batch.shape)
                    if _has_dimensions(num_items_in_batch)
                    else result
                )
            logits, reason = result, mode.obstacle
        note_fallback(self._module, str(reason))
        return self._module.loss_function(
            logits, labels, vocab_size, num_items_in_batch=num_items_in_batch, ignore_index=ignore_index,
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


@dataclass(frozen=True)
class FusedLossSwap(Swap):
    switch = "fused_loss"
    kernel = "linear_cross_entropy"

    def expected_in(self, model: nn.Module) -> bool:
        return any("lm_head" in module._modules for module in model.modules())

    def obstacle(self, module: Any) -> str | None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        head = module.lm_head
        if type(head) is not nn.Linear and own_class(head) is not nn.Linear:
            return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
        if has_user_hook(head):
            return "its head has a hook"
        if not torch.compiler.is_compiling() and instance_forward(head) is not None:
            return "its head's forward has been replaced"
        if module.loss_function is not ForCausalLMLoss:
            return "it has a custom loss function"
        return tensor_obstacle(head.weight) if not hooks_of(head) else None

    def build(self, upstream: Forward) -> Forward:
        labels_position = list(inspect.signature(upstream).parameters).index("labels") - 1

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            training = module.training and torch.is_grad_enabled()
            if not training and not getattr(module, _LOSS_ONLY, False):
                return upstream(module, *args, **kwargs)
            labels = args[labels_position] if len(args) > labels_position else kwargs.get("labels")
            reason = "it was called without labels" if labels is None else self.obstacle(module)
            if reason is None:
                return upstream(_Model(module), *args, **kwargs)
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
