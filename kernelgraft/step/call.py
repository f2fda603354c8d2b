"""The facts of one call of a decoder."""

import enum
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..graft.fallbacks import Code, quiet
from ..graft.libraries import fsdp, transformers
from ..kernels.runtime.device import autocast_dtype, may_synchronize
from ..kernels.runtime.torch_private import (
    fsdp2_policy,
    in_autograd_function,
    in_backward_pass,
    is_replica,
    saved_tensor_hooks,
    tree_leaves,
)
from .state import History, Mode, StepState, state_of

# Qwen3-VL adds image features to the hidden state at these positions, between its layers.
IMAGE_POSITIONS, IMAGE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
_INPUTS = (
    "input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "per_layer_inputs", IMAGE_POSITIONS,
    IMAGE_FEATURES, *transformers.FOR_THE_LOSS,
)  # fmt: skip


def any_weight(module: nn.Module) -> Tensor:
    """One of the module's weights, for its device and dtype. FSDP1 may keep them all as plain attributes."""
    weights = (vars(part).get("weight") for part in module.modules())
    return next(x for x in itertools.chain(module.parameters(), weights) if isinstance(x, Tensor))


def dtype_in_use(weight: Tensor, module: nn.Module) -> torch.dtype:
    """That of one of the module's weights. FSDP2 may cast its shards as it gathers them."""
    units = filter(fsdp.is_unit, module.modules()) if fsdp.is_sharded(type(weight)) else ()
    return next((fsdp2_policy(unit).param_dtype for unit in units), None) or weight.dtype


class Cache(enum.Enum):
    NONE = enum.auto()
    # The call makes one only because the config says so, and hardly anyone reads it.
    BY_DEFAULT = enum.auto()
    WANTED = enum.auto()


@dataclass
class Call:
    decoder: Any
    # All the arguments, by name.
    given: dict[str, Any]
    # The tokens or their embeddings.
    inputs: Tensor
    # The name of the cache among its arguments and outputs. Older Mamba models have one of their own.
    cache_name: str | None

    def __post_init__(self) -> None:
        self.mode = Mode(self.decoder.training, torch.is_grad_enabled())
        self.state: StepState = state_of(self.decoder)

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs.shape[0], self.inputs.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in tree_leaves(self.given) if isinstance(x, Tensor)]

    @property
    def trains(self) -> bool:
        return all(self.mode)

    @property
    def history(self) -> History:
        return self.state.history(self.mode)

    @functools.cached_property
    def weight(self) -> Tensor:
        return any_weight(self.decoder)

    @functools.cached_property
    def device(self) -> torch.device:
        """Where the layers run. Offloaded weights are brought to the inputs."""
        return (self.inputs if self.weight.is_cpu or self.weight.is_meta else self.weight).device

    @functools.cached_property
    def weight_dtype(self) -> torch.dtype:
        return dtype_in_use(self.weight, self.decoder)

    @property
    def matmul_dtype(self) -> torch.dtype:
        return autocast_dtype(self.weight, self.device) or self.weight_dtype

    @property
    def implementation(self) -> transformers.Implementation | None:
        return transformers.implementation_of(self.decoder.config)

    def setting(self, name: str) -> Any:
        return transformers.setting(name, self.given, self.decoder.config)

    @property
    def records_outputs(self) -> bool:
        return any(map(self.setting, transformers.RECORDED))

    @property
    def cache(self) -> Cache:
        given = self.given
        if transformers.cache_in(given) is not None:
            return Cache.WANTED
        is_checkpointed = self.trains and transformers.is_checkpointed(self.decoder)
        if not self.setting("use_cache") or is_checkpointed or not self.state.makes_cache:
            return Cache.NONE
        # Without a cache, upstream would begin to keep packed documents apart.
        may_be_packed = given.get("attention_mask") is None and given.get("position_ids") is not None
        by_default = (
            given.get("use_cache") is None
            and (self.cache_name is not None or self.trains)
            and not may_be_packed
            and not self.history.read_cache
            # DataParallel reads each replica's.
            and not is_replica(self.decoder)
        )
        return Cache.BY_DEFAULT if by_default else Cache.WANTED

    @property
    def has_plain_input(self) -> bool:
        return type(self.inputs) is Tensor and self.inputs.numel() > 0 and not self.inputs.is_meta

    def check_is_ordinary(self) -> None:
        """Raise unless the layers get only what we know, and nobody needs them to run as upstream's would."""
        if self.cache is Cache.WANTED:
            raise quiet(Code.CACHE, "the call has a cache")
        for name, value in self.given.items():
            is_unset = value is None or (name == "logits_to_keep" and type(value) is int and value == 0)
            if not is_unset and name not in _INPUTS and not transformers.is_usual_keyword(name):
                raise quiet(Code.ARGUMENT, f"it was given {name}, which may depend on the batch's shape")
        if self.setting("output_attentions"):
            raise quiet(Code.RECORDED_OUTPUTS, "its attention weights are asked for")
        if self.records_outputs and self.history.hooked_outputs:
            raise quiet(
                Code.HOOK, "the program reads or changes the gradient of hidden states or router logits"
            )
        if not self.has_plain_input:
            raise quiet(Code.ARGUMENT, "its input is no ordinary tensor")
        if not may_synchronize(self.inputs):
            raise quiet(Code.TRACED, "someone is capturing a CUDA graph of the step")
        # The recomputation must do what the first pass did, whatever has been read in between.
        hooks = saved_tensor_hooks()
        if in_backward_pass() or in_autograd_function() or (hooks is not None and hooks.notes is not None):
            raise quiet(Code.CHECKPOINTING, "someone recomputes the whole decoder")
