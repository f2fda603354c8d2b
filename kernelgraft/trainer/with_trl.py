"""What the Trainer flag does for TRL's trainers, beyond patching their model."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..graft.libraries import trl
from ..swaps.loss.fused import fused_loss_of
from ..swaps.loss.trl_head import fallback_under_trl, replace_trls_head


def reference_models(trainer: Any) -> Iterator[tuple[nn.Module, bool]]:
    """Each model that the policy is compared with, and whether it is a teacher."""
    if not trl.is_trainer(trainer) or trainer.model is None:
        return
    policy = set(trainer.model.modules())
    for model, teaches in trl.other_models(trainer):
        # In self-distillation the teacher is the student.
        if isinstance(model, nn.Module) and policy.isdisjoint(model.modules()):
            yield model, teaches


def take_heads(trainer: Any) -> None:
    """Before Accelerate wraps the forward. A reference follows the policy, so that the two round alike."""
    if not trl.is_trainer(trainer) or trainer.model is None or trainer.args.torch_compile:
        return
    policy = next(filter(fused_loss_of, trainer.model.modules()), None)
    if policy is None:
        return
    held = weakref.ref(policy)

    def is_patched() -> bool:
        return (module := held()) is not None and fused_loss_of(module) is not None

    def policy_has_ours() -> bool:
        return (module := held()) is not None and fallback_under_trl(module) is None

    replace_trls_head(policy, is_patched)
    for model, _ in reference_models(trainer):
        for module in model.modules():
            replace_trls_head(module, policy_has_ours)
