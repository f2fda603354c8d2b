"""The calls that users make."""

from torch import nn

from .apply import Patch, patch_model
from .future import FuturePatch
from .table import architectures_in, switched_off


def apply_kernels(model: nn.Module, *, strict: bool = False, **switches: bool) -> Patch:
    """Run `model` on our kernels, in place. It may be bare or wrapped, as by PEFT.

    Every switch is on unless it is set to False. With `strict`, a kernel that would be left out is an error.
    """
    return patch_model(model, switched_off(switches), strict)


def apply_to_family(family: str, model: nn.Module | None, strict: bool, switches: dict[str, bool]) -> Patch:
    off = switched_off(switches)
    if model is None:
        return FuturePatch(family, off, strict)
    for architecture in architectures_in(model):
        if architecture.family != family:
            raise ValueError(
                f"apply_kernels_to_{family} was given a model of type {architecture.model_type!r}; "
                "call apply_kernels, which picks the architecture itself"
            )
    return patch_model(model, off, strict)
