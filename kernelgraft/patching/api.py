"""The calls that users make."""

from typing import Any

from torch import nn

from .apply import Patch, patch_model
from .future import FuturePatch
from .table import architectures_in, read_switches


def apply_kernels(model: nn.Module, *, strict: bool = False, **switches: float | None) -> Patch:
    """Run `model` on our kernels, in place. It may be bare or wrapped, as by PEFT.

    Every switch is on unless it is set to False, but for `activation_budget`, which is a number of GiB. With
    `strict`, a kernel that would be left out is an error.
    """
    return patch_model(model, read_switches(switches), strict)


def apply_to_family(family: str, model: nn.Module | None, strict: bool, switches: dict[str, Any]) -> Patch:
    chosen = read_switches(switches)
    if model is None:
        return FuturePatch(family, chosen, strict)
    for architecture in architectures_in(model):
        if architecture.family != family:
            raise ValueError(
                f"apply_kernels_to_{family} was given a model of type {architecture.model_type!r}; "
                "call apply_kernels, which picks the architecture itself"
            )
    return patch_model(model, chosen, strict)
