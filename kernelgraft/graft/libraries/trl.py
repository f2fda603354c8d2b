"""TRL, whose trainers set a forward on the model that computes the loss without calling the head."""

import inspect
from typing import Any

from torch import nn

OWN_HEAD = "TRL computes the loss with a chunked head of its own, which holds no logits either"
_PASSING_CALLS_ON = ("kernelgraft.", "torch.", "transformers.", "peft.", "accelerate.", "deepspeed.")


def _is_trls(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")


def has_own_head(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and _is_trls(inspect.unwrap(forward, stop=_is_trls))


def is_trainer(trainer: object) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def is_the_caller() -> bool:
    """Whether one of its trainers made the model's call that is running. They score real tokens only."""
    frame = inspect.currentframe()
    while frame is not None:
        home = frame.f_globals.get("__name__")
        # Our clones of upstream's functions have no home.
        if home is not None and not home.startswith(_PASSING_CALLS_ON):
            return home.startswith("trl.trainer.")
        frame = frame.f_back
    return False
