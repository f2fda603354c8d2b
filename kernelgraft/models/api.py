"""The calls that users make."""

from typing import Any

from torch import nn

from ..patching.apply import Patch, patch_model
from ..patching.future import EVERY_MODEL, FuturePatch
from ..patching.table import ONLY_AS_IT_LOADS, QUANTIZE_EXPERTS, architectures_in, read_switches


def apply_kernels(
    model: nn.Module | None = None,
    *,
    strict: bool = False,
    quantize_experts: bool = False,
    **switches: float | str | None,
) -> Patch:
    """Run `model` on our kernels, in place. It may be bare or wrapped, as by PEFT.

    With no model, do so for each that is built from now on and that we can help, and give every Trainer what
    its flag would.

    Every switch is on unless it is set to False, but for `fp8` and `activation_budget`, which is a number of
    GiB or "auto". A step that would not fit is made to: `offload=True` always takes the leanest plan, and
    `offload=False` never uses the host. With `strict`, it is an error to leave out a kernel that the
    architecture's table requires.

    With `quantize_experts` and no model, `load_in_4bit` also quantises the experts, as they load.
    """
    if not isinstance(quantize_experts, bool):
        raise TypeError(f"{QUANTIZE_EXPERTS} must be True or False, but got {quantize_experts!r}")
    if model is not None and quantize_experts:
        raise TypeError(ONLY_AS_IT_LOADS)
    chosen = read_switches(switches)
    if model is not None:
        return patch_model(model, chosen, strict)
    # It imports Trainer, which nobody else should wait for.
    from ..trainer import flag as trainer

    trainer.install()
    return FuturePatch(EVERY_MODEL, chosen, strict, quantize_experts)


def apply_to_family(family: str, model: nn.Module | None, strict: bool, switches: dict[str, Any]) -> Patch:
    chosen = read_switches(switches)
    if model is None:
        return FuturePatch(family, chosen, strict)
    architectures = architectures_in(model)
    if not architectures:
        raise ValueError(
            f"apply_kernels_to_{family} does not support {type(model).__name__}; "
            "call apply_kernels, which recognises the parts of any model"
        )
    for architecture in architectures:
        if architecture.family != family:
            raise ValueError(
                f"apply_kernels_to_{family} was given a model of type {architecture.model_type!r}; "
                "call apply_kernels, which picks the architecture itself"
            )
    return patch_model(model, chosen, strict)
