"""Run a decoder again as it ran for one call, for the values and gradients that the call left out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.probe import agree
from ...graft.swap import Forward
from ...kernels.runtime.device import generator_of
from ...kernels.runtime.launch import uncounted
from ...kernels.runtime.torch_private import (
    DispatchState,
    tree_leaves,
    tree_map_only,
    without_subclass_dispatch,
)
from ...tracking.snapshot import Snapshot
from ..call import Call
from ..modules import Places
from .contents import Contents


def output_tensors(output: Any) -> list[Tensor]:
    """A decoder's outputs by token, each once, with its last hidden state first."""
    recorded = tree_leaves([output.get("hidden_states"), output.get("router_logits")])
    return list({id(x): x for x in (output.last_hidden_state, *recorded) if isinstance(x, Tensor)}.values())


def backward_from(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None and y.requires_grad]
    if pairs:
        torch.autograd.backward([y for y, _ in pairs], [dy for _, dy in pairs])


class Rerun:
    """Made just before the call runs. `as_planned` repeats its pass, and `padded` runs upstream's."""

    def __init__(
        self, call: Call, contents: Contents, lock: Any, as_planned: Forward, padded: Forward
    ) -> None:
        self.call, self.contents, self.lock = call, contents, lock
        self.as_planned, self.padded = as_planned, padded
        self.inputs = list(map(Snapshot, call.tensors))
        self.modes = contents.modes.read()
        kind = call.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.dispatch, self.is_inference = DispatchState(), torch.is_inference_mode_enabled()
        self.generators = [generator_of(each) for each in contents.devices() | {call.inputs.device}]
        self.random_states = self._random_states()

    def _random_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self.generators]

    def restore_random_state(self, states: Sequence[Tensor] | None = None) -> None:
        for generator, state in zip(self.generators, states or self.random_states, strict=True):
            generator.set_state(state)

    def has_drawn(self) -> bool:
        """Just after the call: whether it drew random numbers, as dropout does."""
        return not all(map(torch.equal, self._random_states(), self.random_states))

    @contextlib.contextmanager
    def _as_at_the_call(self, with_gradients: bool) -> Iterator[None]:
        """A read may come from inside any op, in any mode, and must leave the program's state as it was."""
        decoder, modes = self.call.decoder, self.contents.modes
        with self.lock, torch.inference_mode(self.is_inference), self.dispatch.restored(), uncounted():
            now = decoder.training, self._random_states()
            decoder.training = self.call.mode.training
            self.restore_random_state()
            try:
                with (
                    modes.holding(self.modes),
                    torch.set_grad_enabled(with_gradients),
                    torch.autocast(*self.autocast, cache_enabled=False),
                    # Not those of a checkpoint that the read is in.
                    torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
                ):
                    yield
            finally:
                decoder.training = now[0]
                self.restore_random_state(now[1])

    def why_not(self, last_hidden_state: Tensor) -> str | None:
        """Why a second run would not be the call's, if it would not.

        No record shows every change to a model, so the call is repeated, and must give the same result.
        """
        if not self.contents.can_rerun(self.call.mode):
            return "one rank of a sharded or distributed model cannot run it again alone"
        if any(snapshot.has_changed() for snapshot in self.inputs):
            return "the call's inputs have changed"
        try:
            with self._as_at_the_call(self.call.mode.has_gradients):
                again = self.as_planned(self.call.given | {"use_cache": False}).last_hidden_state.detach()
                tolerance = torch.finfo(self.call.matmul_dtype).eps
        except (RuntimeError, TypeError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"the model has changed, and fails on the same call ({type(error).__name__}: {error})"
        is_same = agree([last_hidden_state.detach()], [again], tolerance)
        return None if is_same else "the model's weights or settings have changed since the call"

    def output(self, use_cache: bool, leaves: Sequence[Tensor] = ()) -> Any:
        """The padded batch's, with gradients for `leaves`."""
        with self._as_at_the_call(bool(leaves)), self._frozen_but(leaves):
            return self.padded(self.call.given | {"use_cache": use_cache})

    def _frozen_but(self, leaves: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """A parameter that was frozen during the call gets no gradient from it, whatever it is now."""
        others = set(map(id, self.contents.trainable())) - set(map(id, leaves)) if leaves else set()
        places = self.contents.parameters.where(lambda x: id(x) in others)
        return places.aliased(lambda x: nn.Parameter(x.data, requires_grad=False))

    def gradients(
        self,
        leaves: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        prepare: Callable[[list[Tensor]], None],
    ) -> list[Tensor | None]:
        """Those of `leaves`, which are inputs and parameters, for gradients of the padded batch's outputs.

        `prepare` sees those outputs first.
        """
        wanted = set(map(id, leaves))
        places: Places = self.contents.parameters.where(lambda parameter: id(parameter) in wanted)
        originals = places.read()
        with self._as_at_the_call(True), self._frozen_but(leaves), places.aliased() as aliases:
            inputs = {id(x): x for x in self.call.tensors if id(x) in wanted}
            detached = {key: x.detach().requires_grad_() for key, x in inputs.items()}
            given = tree_map_only(Tensor, lambda x: detached.get(id(x), x), self.call.given)
            originals, aliases = [*originals, *inputs.values()], [*aliases, *detached.values()]
            outputs = output_tensors(self.padded(given | {"use_cache": False}))
            prepare(outputs)
            with torch.autocast(self.autocast[0], enabled=False):
                backward_from(outputs, incoming)
        found: dict[int, Tensor] = {}
        with without_subclass_dispatch():
            for original, alias in zip(originals, aliases, strict=True):
                if alias.grad is not None:
                    found[id(original)] = (
                        found[id(original)] + alias.grad if id(original) in found else alias.grad
                    )
        return [found.pop(id(leaf), None) for leaf in leaves]
