"""TRL, whose trainers set a forward on the model that computes the loss without calling the head."""

import inspect
from typing import Any

from torch import nn

OWN_HEAD = "TRL computes the loss with a chunked head of its own, which holds no logits either"


def _is_trls(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")


def has_own_head(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and _is_trls(inspect.unwrap(forward, stop=_is_trls))


def is_trainer(trainer: object) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
