"""What a second run of a decoder must know of its modules, found once for each state of the module tree."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...graft.guard import Reader
from ...graft.libraries import deepspeed, fsdp, peft, transformers
from ...kernels.runtime.torch_private import (
    children_of,
    copied_parameters,
    is_replica,
    parameters_of,
    without_subclass_dispatch,
)
from ..modules import Places, layers_of, unwrapped
from ..state import Mode


class Contents:
    """It holds the modules' tables, and not the decoder."""

    def __init__(self, decoder: nn.Module, reader: Reader) -> None:
        modules = list(decoder.modules())
        for module in filter(children_of, modules):
            reader.children(module)
        self._tables = list(map(vars, modules[1:]))
        self._layers = [vars(unwrapped(layer)) for layer in layers_of(decoder, reader)]
        self._has_reentrant_wrapper = any(
            map(fsdp.may_be_reentrant, filter(fsdp.is_checkpoint_wrapper, modules))
        )
        self.parameters = Places.of_tensors(list(map(parameters_of, modules)))
        if is_replica(decoder):
            self.parameters = Places([(vars(x), name) for x in modules for name in copied_parameters(x)])
        # What a program may switch between a call and a read of its outputs.
        names = "training", *peft.SWITCHED
        self.modes = Places([(own, name) for own in self._tables for name in names if name in own])
        self._rates = [
            (vars(module), name) for module in modules[1:] for name in transformers.rates_in(module)
        ]

    def drops_out(self) -> bool:
        """By each module's own mode, since dropout may be left on in evaluation."""
        return any(own["training"] and own[name] for own, name in self._rates)

    def trainable(self) -> list[Any]:
        with without_subclass_dispatch():
            return [x for x in self.parameters.read() if x is not None and x.requires_grad]

    def devices(self) -> set[torch.device]:
        with without_subclass_dispatch():
            return {x.device for x in self.parameters.read() if x is not None}

    def is_reentrant(self) -> bool:
        """Whether checkpointing accumulates gradients in backward passes of its own."""
        return self._has_reentrant_wrapper or any(map(transformers.is_reentrant, self._layers))

    def can_rerun(self, mode: Mode) -> bool:
        """Whether one rank may run the decoder once more. No collective and no reducer must notice."""
        if not dist.is_available() or not dist.is_initialized():
            return True
        if any(map(dict.get, self._tables, itertools.repeat(fsdp.MANAGED))):
            return False
        parameters = self.parameters.read()
        if any(map(fsdp.is_sharded, set(map(type, parameters)))) or any(
            map(deepspeed.manages, parameters[:1])
        ):
            return False
        return not mode.has_gradients or not (
            self.is_reentrant() or any(map(deepspeed.reduces_in_order_of_arrival, self.trainable()[:1]))
        )
