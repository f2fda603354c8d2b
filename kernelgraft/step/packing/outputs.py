"""Give a decoder's outputs their shape back, as tracked tensors, and make good whatever the call left out.

One autograd function returns them all. It also takes the decoder's inputs and trainable parameters, so that
a gradient which must pass through the padded batch can reach those from a second run.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime.launch import refuse_double_backward
from ...kernels.runtime.torch_private import after_backward_pass, graph_is_retained, tree_map_only
from ...tracking.buffers import Recipe, storage_of
from ...tracking.snapshot import ValueUnavailable, padding_unavailable, tell_before_optimizer_step
from ...tracking.tensor import Tracked, exact_values, reaches, refuse_later_if, stray_gradient, track
from ..call import Cache, Call
from ..state import GRAPHS, UNPAD
from .recorded import Observers, Recorded
from .rerun import Rerun, backward_from, output_tensors
from .unpad import Packing

# Each holds its call's inputs and packed outputs, which the unpatched model's would not.
MOST_KEPT_CALLS = 8
# By identity. Unlike a weak set, it can be listed while another thread adds to it.
_alive: weakref.WeakValueDictionary[int, "Outputs"] = weakref.WeakValueDictionary()


def _all_alive() -> list["Outputs"]:
    return [outputs for held in _alive.valuerefs() if (outputs := held()) is not None]


def preserve_outputs_of(model: nn.Module) -> None:
    """Before its patch changes, after which no call of it can be repeated."""
    for outputs in _all_alive():
        if any(module is outputs.call.decoder for module in model.modules()):
            outputs.preserve()


def _outputs_in(ctx: Any) -> "Outputs":
    outputs = ctx.outputs
    if outputs is None:
        raise RuntimeError("the graph of this call has been freed; pass retain_graph=True to keep it")
    if not graph_is_retained():
        ctx.outputs = None
    return outputs


class _Track(torch.autograd.Function):
    """One output. Each has a node, so that a backward pass visits no layer that the loss did not use."""

    @staticmethod
    def forward(
        ctx: Any, outputs: "Outputs", recipe: Recipe, index: int, computed: Tensor, carrier: Tensor | None
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.outputs = outputs
        return outputs.as_tracked(recipe, index)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = None if incoming is None else exact_values(incoming)
        return None, None, None, _outputs_in(ctx).gradient_of_computed(incoming), incoming


class _Collect(torch.autograd.Function):
    """Gets the gradients of all outputs together, through tensors that have their shapes and no memory."""

    @staticmethod
    def forward(ctx: Any, outputs: "Outputs", anchor: Tensor, *edges: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.outputs = outputs
        return tuple(x.new_empty(()).expand(outputs.padded_shape(x)) for x in outputs.computed)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_outputs_in(ctx).gradients_of_edges(incoming)


class Outputs:
    """Those of one call."""

    def __init__(self, call: Call, rerun: Rerun, packing: Packing | None, replayed: bool) -> None:
        self.call, self.rerun, self.replayed = call, rerun, replayed
        self.history = call.state.histories[call.mode]
        self.batch = None if packing is None else packing.batch
        has_padding = packing is not None and packing.tokens.dropped
        self.padding = torch.from_numpy(~packing.tokens.kept) if packing is not None and has_padding else None
        self.has_dropout = rerun.has_drawn()
        # What the layers gave, and the inputs and parameters from which they did.
        self.computed: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.edges: list[Tensor] = []
        self.observers: list[Observers] = []
        # The padded batch's output, once it has run, or why it cannot.
        self.exact: Any = None
        self.failure: str | None = None
        self.has_lazy_cache = self.was_read = self.has_met_optimizer = self.has_attached = False

    def __del__(self) -> None:
        self.history.ignored_padding |= self.padding is not None and not self.was_read
        self.history.ignored_cache |= self.has_lazy_cache and not self.history.read_cache

    def track(self, output: Any, defers_cache: bool) -> Any:
        """`output`, with tensors in the batch's shape that hold the unpatched model's values when read."""
        call, self.computed = self.call, output_tensors(output)
        self.has_lazy_cache = call.cache is Cache.BY_DEFAULT and call.cache_name is not None
        if self.batch is None and not defers_cache:
            self.exact = type(output)(**output)
        contents = self.rerun.contents
        replaces = self.batch is not None or self.padding is not None or len(self.computed) > 1
        if (replaces or self.has_lazy_cache) and call.mode.has_gradients and contents.can_rerun(call.mode):
            inputs = [x for x in call.tensors if x.requires_grad]
            self.leaves = [*inputs, *contents.trainable()]
            if replaces:
                # Reentrant checkpointing must be the first to reach a parameter.
                self.edges = inputs if contents.is_reentrant() else self.leaves
        if replaces:
            self._replace_tensors(output)
        self.history.tracked += self.padding is not None
        if self.padding is not None or self.has_lazy_cache:
            _alive[id(self)] = self
            tell_before_optimizer_step(self)
        if not self.computed[0].requires_grad:
            self.history.needs_padding |= (
                sum(each.history is self.history for each in _all_alive()) > MOST_KEPT_CALLS
            )
        if not self.has_lazy_cache:
            return output
        # Importing Transformers takes seconds, which `import kernelgraft` must not.
        from .lazy_cache import LazyCache

        return type(output)(**{**output, call.cache_name: LazyCache(call.decoder.config, self._cache)})

    def _replace_tensors(self, output: Any) -> None:
        anchor = self.computed[0].new_empty(0, requires_grad=True)
        self.observers = [Observers(x, anchor) for x in self.computed]
        carriers, recipe, tracked = _Collect.apply(self, anchor, *self.edges), Recipe(self._exact_values), {}
        for i, (x, carrier) in enumerate(zip(self.computed, carriers, strict=True)):
            tracked[id(x)] = _Track.apply(self, recipe, i, x, carrier if x.requires_grad else None)
        for name in ("last_hidden_state", "hidden_states", "router_logits"):
            if output.get(name) is not None:
                output[name] = tree_map_only(Tensor, lambda x: tracked[id(x)], output[name])

    # Hidden states are [batch, tokens, ...], and routers' logits [batch · tokens, experts].

    def _flags(self, x: Tensor) -> Tensor | None:
        if self.padding is None:
            return None
        return self.padding.view(-1, 1) if x.ndim == 2 else self.padding[(..., *[None] * (x.ndim - 2))]

    def _unpack(self, x: Tensor) -> Tensor:
        if self.batch is None:
            return x.clone(memory_format=torch.contiguous_format)
        return self.batch.unpack(x[None]).flatten(0, 1) if x.ndim == 2 else self.batch.unpack(x)

    def _pack(self, gradient: Tensor | None) -> Tensor | None:
        batch = self.batch
        if batch is None or gradient is None:
            return gradient
        packed = batch.pack_gradient(
            gradient.unflatten(0, self.call.shape) if gradient.ndim == 2 else gradient
        )
        return packed[0] if gradient.ndim == 2 else packed

    def padded_shape(self, x: Tensor) -> tuple[int, ...]:
        if self.batch is None:
            return x.shape
        rows, width = self.call.shape
        return (rows * width, x.shape[1]) if x.ndim == 2 else (rows, width, *x.shape[2:])

    def as_tracked(self, recipe: Recipe, index: int) -> Tensor:
        x = self.computed[index]
        tracked = track(self._unpack(x), self._flags(x), recipe, index, Recorded if index else Tracked)
        if index:
            tracked.observers = self.observers[index]  # type: ignore[attr-defined]
        return tracked

    # Reads

    def _check_can_rerun(self) -> None:
        self.failure = self.failure or self.rerun.why_not(self.computed[0])
        if self.failure is not None:
            raise padding_unavailable(self.failure)

    def _exact_values(self) -> list[Tensor]:
        self.history.reads += not self.was_read
        self.was_read = True
        self.history.read_late |= self.has_met_optimizer
        # With no backward pass to spare, a second forward pass is all loss.
        self.history.needs_padding |= self.history.reads_often and not self.computed[0].requires_grad
        if self.exact is None:
            self._check_can_rerun()
            self.exact = self.rerun.output(use_cache=False)
        exact = []
        for x, padded in zip(self.computed, output_tensors(self.exact), strict=True):
            # The real positions keep their values, which under dropout another run does not give.
            flags = self._flags(x)
            values = self._unpack(x)
            exact.append(
                storage_of(values if flags is None else torch.where(flags.to(x.device), padded, values))
            )
        return exact

    def _cache(self) -> Any:
        self.history.read_cache = True
        if self.exact is not None and self.exact.get(self.call.cache_name) is not None:
            return self.exact[self.call.cache_name]
        if failure := self.failure or self.rerun.why_not(self.computed[0]):
            raise ValueUnavailable(
                "the cache that this call did not ask for", failure, "unpad=False and " + GRAPHS
            )
        return self.rerun.output(use_cache=True, leaves=self.leaves)[self.call.cache_name]

    def preserve(self) -> None:
        """Run the padded batch now, since the model is about to change."""
        has_all = self.exact is not None and (not self.has_lazy_cache or self.call.cache_name in self.exact)
        if not has_all and self.failure is None:
            self.failure = self.rerun.why_not(self.computed[0])
            if self.failure is None:
                self.exact = self.rerun.output(use_cache=self.has_lazy_cache)

    def before_optimizer_step(self) -> None:
        """A loop may log its outputs after the step. One that has not is spared the second run."""
        history, self.has_met_optimizer = self.history, True
        of_padding = self.padding is not None and (history.read_late or not history.ignored_padding)
        if (
            of_padding or (self.has_lazy_cache and not history.ignored_cache)
        ) and self.rerun.contents.trainable():
            self.preserve()

    # Gradients

    def _reaches_padding(self, incoming: Sequence[Tensor | None]) -> bool:
        pairs = [(dy, flags) for dy in incoming if dy is not None and (flags := self._flags(dy)) is not None]
        if not pairs:
            return False
        device = pairs[0][0].device
        reached = torch.stack([reaches(dy, flags).to(device) for dy, flags in pairs]).any()
        if self.was_read or self.batch is None:
            return bool(reached)
        refuse_later_if(reached)
        return False

    def _show(self, observers: Observers, is_packed: bool, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not is_packed:
            return None if gradient is None else observers.show(gradient)
        padded, flags = self._unpack(gradient), self._flags(gradient)
        if flags is None:
            return self._pack(observers.show(padded))
        shown = observers.show(padded.masked_fill_(flags.to(padded.device), 0))
        if reaches(shown, flags):
            raise stray_gradient()
        return self._pack(shown)

    def _attach_observers(self, tensors: Sequence[Tensor], is_packed: bool = False) -> None:
        for x, observers in zip(tensors, self.observers, strict=True):
            if observers and x.requires_grad:
                after_backward_pass(
                    x.register_hook(functools.partial(self._show, observers, is_packed)).remove
                )

    def _through_padded_batch(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the edges. Other leaves get theirs at once."""
        refuse_double_backward("a gradient at a padded position")
        gradients = self.rerun.gradients(self.leaves, incoming, self._attach_observers)
        backward_from(self.leaves[len(self.edges) :], gradients[len(self.edges) :])
        return gradients[: len(self.edges)]

    def _is_rerun_for_observers(self) -> bool:
        """Whether a second run stands for the first. It cannot after dropout on a packed batch."""
        if self.batch is None:
            return self.replayed and bool(self.leaves) and any(self.observers)
        return not self.has_dropout and bool(self.leaves) and any(self.observers)

    def gradient_of_computed(self, incoming: Tensor | None) -> Tensor | None:
        if self._is_rerun_for_observers():
            return None
        if not self.has_attached and any(self.observers):
            self.has_attached = True
            after_backward_pass(functools.partial(setattr, self, "has_attached", False))
            self._attach_observers(self.computed, is_packed=self.batch is not None)
        return self._pack(incoming)

    def gradients_of_edges(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        is_observed, reaches_padding = any(self.observers), self._reaches_padding(incoming)
        self.history.hooked_outputs |= is_observed
        self.history.needs_padding |= reaches_padding
        if self._is_rerun_for_observers():
            return self._through_padded_batch(incoming)
        lacks_padding = reaches_padding and self.batch is not None
        is_shared = self.batch is not None and self.batch.copies is not None
        if is_observed and (lacks_padding or self.replayed or is_shared):
            why = "the model is sharded, or its dropout cannot be repeated"
            raise ValueUnavailable("the gradient of a hooked output", why, f"{UNPAD}=False and {GRAPHS}")
        if not lacks_padding:
            return [None] * len(self.edges)
        return self._through_padded_batch(
            [dy if dy is None else dy * self._flags(dy).to(dy.device) for dy in incoming]  # type: ignore[union-attr]
        )
