"""One call of a decoder, and what any of the step's switches must know of it."""

import enum
import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.fallbacks import Code, Severity, Unsupported, quiet
from ..graft.libraries import transformers
from ..graft.records import record_of
from ..kernels.runtime.device import autocast_dtype, may_synchronize

LATE_CACHE = "late cache"
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")


def stop(decoder: nn.Module, kernel: str, doing: str, fallback: Unsupported) -> None:
    """End `kernel` for this model, for good."""
    ended = record_of(decoder).ended
    if kernel not in ended:
        ended[kernel] = quiet(fallback.code, fallback.reason)
        if fallback.severity is not Severity.QUIET:
            name = type(decoder).__name__
            warnings.warn(f"kernelgraft stops {doing} in {name}, because {fallback.reason}.", stacklevel=1)


def check_not_stopped(decoder: nn.Module, kernel: str) -> None:
    if fallback := record_of(decoder).ended.get(kernel):
        raise quiet(fallback.code, fallback.reason)


def any_weight(module: nn.Module) -> Tensor:
    """FSDP1 may list no parameter, and keep each as a plain attribute."""
    weights = (vars(part).get("weight") for part in module.modules())
    return next(x for x in itertools.chain(module.parameters(), weights) if isinstance(x, Tensor))


class Cache(enum.Enum):
    NONE = enum.auto()
    # A training step makes one only because its config says so, and hardly anyone reads it.
    BY_DEFAULT = enum.auto()
    WANTED = enum.auto()


@dataclass
class Call:
    decoder: Any
    # All the arguments, by name.
    given: dict[str, Any]
    # The tokens or their embeddings.
    inputs: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs.shape[0], self.inputs.shape[1]

    @property
    def trains(self) -> bool:
        return self.decoder.training and torch.is_grad_enabled()

    @property
    def weight(self) -> Tensor:
        """Any one of the decoder's, for the device and dtype in which it runs."""
        return any_weight(self.decoder)

    @property
    def matmul_dtype(self) -> torch.dtype:
        weight = self.weight
        return autocast_dtype(weight) or weight.dtype

    def setting(self, name: str) -> Any:
        return transformers.setting(name, self.given, self.decoder.config)

    @property
    def cache(self) -> Cache:
        given = self.given
        if any(given.get(name) is not None for name in transformers.CACHE):
            return Cache.WANTED
        if not self.setting("use_cache") or (self.trains and transformers.is_checkpointed(self.decoder)):
            return Cache.NONE
        # Without a cache, upstream would begin to keep packed documents apart.
        may_be_packed = given.get("attention_mask") is None and given.get("position_ids") is not None
        by_default = self.trains and given.get("use_cache") is None and not may_be_packed
        was_read = LATE_CACHE in record_of(self.decoder).ended
        return Cache.BY_DEFAULT if by_default and not was_read else Cache.WANTED

    def check_is_ordinary(self) -> None:
        """Raise unless the layers get only what we know, and nobody needs them to run as upstream's would."""
        if self.cache is Cache.WANTED:
            raise quiet(Code.CACHE, "the call has a cache; pass use_cache=False")
        for name, value in self.given.items():
            if value is not None and name not in _INPUTS and not transformers.is_usual_keyword(name):
                raise quiet(Code.ARGUMENT, f"it was given {name}, which may depend on the batch's shape")
        if not self.inputs.numel() or self.inputs.is_meta or type(self.inputs) is not Tensor:
            raise quiet(Code.ARGUMENT, "its input is no ordinary tensor")
        if not may_synchronize(self.inputs):
            raise quiet(Code.TRACED, "someone is capturing a CUDA graph of the step")
