"""Why a kernel cannot run."""

import enum
from collections.abc import Callable

from torch import Tensor, nn

from ..kernels.runtime.device import KERNEL_DTYPES


class Alarm(enum.Enum):
    """How the user hears of an obstacle. The report has them all."""

    # Ordinary set-ups cause it.
    NONE = enum.auto()
    WARNING = enum.auto()
    # A warning, and an error under `strict=True`.
    STRICT = enum.auto()


class Obstacle(Exception):
    """Upstream's code must run in place of ours. The reason says what the user can change."""

    def __init__(self, cause: str, alarm: Alarm = Alarm.STRICT, way_out: str = "") -> None:
        """`way_out` tells how to be rid of the alarm, and so is left unsaid without one."""
        # Dynamo cannot trace `super().__init__` here, and an exception has its `args` without it.
        self.cause, self.alarm, self.way_out = cause, alarm, way_out
        self.reason = f"{cause}; {way_out}" if way_out and alarm is not Alarm.NONE else cause

    def __str__(self) -> str:
        return self.reason

    def with_alarm(self, alarm: Alarm) -> "Obstacle":
        """A copy. It has no traceback, so keeping it keeps no module alive."""
        return Obstacle(self.cause, alarm, self.way_out)


def because(reason: str) -> Obstacle:
    """An obstacle that ordinary set-ups meet, and so raises no alarm."""
    return Obstacle(reason, Alarm.NONE)


# Counts a call that goes to PyTorch's code because of the obstacle.
FallBack = Callable[[Obstacle], None]


def tensor_obstacle(*tensors: Tensor | None) -> Obstacle | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return Obstacle(f"it was given a {type(tensor).__name__}")
        if tensor.dtype not in KERNEL_DTYPES:
            return Obstacle(f"it was given {tensor.dtype}")
    return None
