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
    frame, found = inspect.currentframe(), False
    while frame is not None:
        home = frame.f_globals.get("__name__")
        if home == nn.Module.__module__:
            # TRL's own forward of the model may have been called by anyone.
            found = False
        elif home is not None and home.startswith("trl.trainer."):
            found = True
        # Our clones of upstream's functions have no home.
        elif home is not None and not home.startswith(_PASSING_CALLS_ON):
            break
        frame = frame.f_back
    return found
