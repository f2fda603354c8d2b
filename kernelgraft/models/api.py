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
    return _apply(EVERY_MODEL, model, strict, switches, quantize_experts)


def apply_kernels_to_llama(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | str | None
) -> Patch:
    """`apply_kernels` for one Llama-like model, or with no model for every one built from now on."""
    return _apply("llama", model, strict, switches)


def apply_kernels_to_nemotron(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | str | None
) -> Patch:
    """`apply_kernels` for one Nemotron, or with no model for every Nemotron built from now on."""
    return _apply("nemotron", model, strict, switches)


def apply_kernels_to_qwen3_next(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | str | None
) -> Patch:
    """`apply_kernels` for one model like Qwen3-Next, or with no model for every one built from now on."""
    return _apply("qwen3_next", model, strict, switches)


def apply_kernels_to_mhc(
    model: nn.Module | None = None, *, strict: bool = False, **switches: float | str | None
) -> Patch:
    """`apply_kernels` for one mHC model, or with no model for every one built from now on."""
    return _apply("mhc", model, strict, switches)


def _apply(
    family: str,
    model: nn.Module | None,
    strict: bool,
    switches: dict[str, Any],
    quantize_experts: bool = False,
) -> Patch:
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, but got {strict!r}")
    chosen = read_switches(switches)
    if model is not None:
        if family != EVERY_MODEL:
            _check_family(model, family)
        return patch_model(model, chosen, strict)
    if family == EVERY_MODEL:
        # It imports Trainer, which nobody else should wait for.
        from ..trainer import flag as trainer

        trainer.install()
    return FuturePatch(family, chosen, strict, quantize_experts)


def _check_family(model: nn.Module, family: str) -> None:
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
