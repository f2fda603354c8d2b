"""Make every pass through a model take the first pass's top-k choices.

Rounding can flip a router's near-tie. That changes a token's whole path, and says nothing about a kernel.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..kernels.runtime.torch_private import function_mode_count, in_backward_pass
from ..step.graphs.state import without_replay
from ..step.memory.tiles import without_tiles
from ..step.packing.layers import running
from ..step.packing.unpad import Packing

Choices = dict[tuple[Any, ...], Tensor]


class _SameChoices(TorchFunctionMode):
    def __init__(self, choices: Choices, path: str) -> None:
        super().__init__()
        self.choices, self.path, self.calls = choices, path, 0
        # That of the last forward pass, which its recomputation needs too.
        self.packing: Packing | None = None

    def _first_choices(self, own: Tensor) -> Tensor:
        """The first pass's choices, which are kept for the padded batch."""
        packing, batch = self.packing, None if self.packing is None else self.packing.batch

        def first(x: Tensor) -> Tensor:
            return self.choices.setdefault((self.path, self.calls, x.shape), x)

        # Routers have a row a token.
        if batch is not None and len(own) == batch.size:
            return first(batch.unpack(own[None]).flatten(0, 1))[batch.indices]
        if packing is not None and batch is not None and own.shape[:2] == (batch.rows, packing.width):
            return torch.cat((first(own[:, : batch.width]), own[:, batch.width :]), 1)
        return first(own).clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.topk, Tensor.topk) or not args:
            return func(*args, **kwargs)
        scores, self.calls = args[0], self.calls + 1
        own = func(scores.detach(), *args[1:], **kwargs).indices
        indices = self._first_choices(own)
        dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        # Gathering from a copy keeps the scores free to be changed in place, as they are after `topk`.
        return torch.return_types.topk((scores.clone().gather(dim, indices), indices))

    def start(self, *_: Any) -> None:
        self.calls = 0
        if not in_backward_pass():
            self.packing = running.packing
        self.__enter__()

    def stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)


def _leave_modes(down_to: int) -> None:
    """Leave the modes that are still on, since Ctrl-C skips the hooks that would."""
    while function_mode_count() > down_to:
        TorchFunctionMode().__exit__(None, None, None)


def same_choices(model: nn.Module, choices: Choices) -> contextlib.ExitStack:
    """While active, `topk` in a decoder layer gives what `choices` holds for it, and notes what it lacks."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    hooks = contextlib.ExitStack()
    hooks.callback(_leave_modes, function_mode_count())
    # No hook fires in a replay.
    hooks.enter_context(without_replay())
    hooks.enter_context(without_tiles())
    for path, layer in model.named_modules():
        if not isinstance(layer, GradientCheckpointingLayer):
            continue
        # One mode around the whole pass would be off when the backward pass recomputes a checkpointed layer.
        # The hooks of the layer's children fire then too, so each turns on a mode of its own.
        for name, child in layer.named_children():
            mode = _SameChoices(choices, f"{path}.{name}")
            hooks.enter_context(child.register_forward_pre_hook(mode.start, prepend=True))
            hooks.enter_context(child.register_forward_hook(mode.stop, always_call=True))
    return hooks
