"""Patch the models that are built from now on: those of one family, or all that we can help."""

import contextlib
import warnings
import weakref
from typing import NamedTuple

from torch import nn

from ..graft import construction
from ..graft.classes import swaps_of
from ..graft.libraries import bitsandbytes
from ..swaps.experts import plain_bytes
from . import announce
from .apply import Patch, patch_model
from .table import ARCHITECTURES, QUANTIZE_EXPERTS, SWITCHES, NothingToSwap, Switches, model_types_of


class Request(NamedTuple):
    switches: Switches
    strict: bool
    quantize_experts: bool


# In place of a family's name.
EVERY_MODEL = "Transformers"

_requests: dict[str, Request] = {}
_adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _family_of(cls: type) -> str | None:
    """The family of one of Transformers' own classes. A subclass is patched after its base's `__init__`."""
    model_type = cls.__module__.rpartition(".modeling_")[2]
    is_upstreams = cls.__module__ == f"transformers.models.{model_type}.modeling_{model_type}"
    if is_upstreams and model_type in ARCHITECTURES and not cls.__name__.endswith("PreTrainedModel"):
        return ARCHITECTURES[model_type].family
    return None


def _patch_for_its_family(model: nn.Module, cls: type) -> None:
    family = _family_of(cls)
    # A vision tower is built as a model of its own, and its type has no table.
    if family in _requests and any(name in ARCHITECTURES for name in model_types_of(model.config)):
        patch_model(model, *_requests[family][:2])


def takes_every_model() -> bool:
    return EVERY_MODEL in _requests


def adopt(model: nn.Module) -> Patch | None:
    """Patch `model` if every model is asked for, unless the script has patched it."""
    if not takes_every_model() or any(swaps_of(part) or part in _adopted for part in model.modules()):
        return None
    # The report tells of it.
    with contextlib.suppress(NothingToSwap):
        patch = patch_model(model, *_requests[EVERY_MODEL][:2])
        _adopted.add(model)
        return patch
    return None


def _quantises_experts() -> bool:
    return takes_every_model() and _requests[EVERY_MODEL].quantize_experts


def _loading() -> contextlib.AbstractContextManager[None]:
    if not _quantises_experts():
        return contextlib.nullcontext()
    # It imports Transformers' quantizers.
    from .quantizer import quantising_experts

    return quantising_experts()


def _adopt_and_announce(model: nn.Module) -> None:
    if _quantises_experts() and (size := plain_bytes(model)):
        warnings.warn(
            f"kernelgraft: {QUANTIZE_EXPERTS} left {size / 2**30:.3g} GiB of experts as they were. It needs "
            f"load_in_4bit, widths that are multiples of {bitsandbytes.BLOCK}, and experts that are not in "
            "llm_int8_skip_modules",
            stacklevel=3,
        )
    if takes_every_model():
        adopt(model)
        announce.show_at_first_step(model)


def _set_request(family: str, request: Request | None) -> None:
    from transformers.modeling_utils import PreTrainedModel

    if request is None:
        _requests.pop(family, None)
    else:
        _requests[family] = request
    if _requests:
        construction.listen(
            PreTrainedModel, construction.Listener(_patch_for_its_family, _adopt_and_announce, _loading)
        )
    else:
        construction.stop_listening()


class FuturePatch(Patch):
    """Patches new models until it is undone. Those that it has patched keep their kernels."""

    def __init__(self, family: str, switches: Switches, strict: bool, quantize_experts: bool = False) -> None:
        self._family = family
        self._before = _requests.get(family)
        _set_request(family, Request(switches, strict, quantize_experts))

    def undo(self) -> None:
        _set_request(self._family, None)

    def _restore(self) -> None:
        _set_request(self._family, self._before)

    def __str__(self) -> str:
        if self._family not in _requests:
            return f"kernelgraft no longer patches new {self._family} models"
        switches, _, quantises = _requests[self._family]
        on = ", ".join([name for name in SWITCHES if switches[name]] + [QUANTIZE_EXPERTS] * quantises)
        return (
            f"kernelgraft patches every {self._family} model built from now on "
            f"(switches on: {on or 'none'}). `kernelgraft.report(model)` describes one."
        )
