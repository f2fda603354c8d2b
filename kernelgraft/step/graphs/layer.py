"""One layer's forward and backward graphs for one signature of inputs, and their place in autograd.

All graphs share one pool of memory, and their tensors only borrow from it. So inputs are written just before
a replay, and outputs are copied out just after. A checkpointed layer's backward graph recomputes it, and
nothing lives between its graphs. Any other layer leaves its activations in the pool.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from ...graft.libraries import transformers
from ...kernels.runtime.launch import refuse_double_backward
from ...kernels.runtime.recompute import Held
from ...kernels.runtime.torch_private import (
    borrowed,
    copies_of,
    copy_each,
    graph_is_retained,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    without_any_autocast,
    without_subclass_dispatch,
)
from ..memory.footprint import without_cached_casts
from ..memory.recompute import call_checkpointed
from ..memory.tiles import Context
from ..modules import Places
from . import capture
from .capture import Graph, Pool
from .survey import Replayable


class Tree:
    """Arguments or outputs, with their tensors taken out."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self.structure = structure
        self.others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.signature: Hashable = (
            structure,
            *(
                (leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad)
                if isinstance(leaf, Tensor)
                else leaf
                for leaf in leaves
            ),
        )

    def around(self, tensors: Sequence[Tensor]) -> Any:
        waiting = iter(tensors)
        return tree_unflatten(
            [next(waiting) if leaf is Tensor else leaf for leaf in self.others], self.structure
        )


def take_apart(value: Any) -> tuple[Tree, list[Tensor]]:
    leaves, structure = tree_flatten(value)
    return Tree(leaves, structure), [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _call(
    found: Replayable, tree: Tree, aliased: Context, *tensors: Tensor
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The output, and the two effects that a replay, which runs no Python, must return as further outputs.

    They are what Transformers' hooks record, and what the layer stores in a dict for later layers.
    """
    (args, kwargs), (_, before) = tree.around(tensors), tree.around(tensors)
    layer, tiles = found.layer, found.tiles
    with (
        aliased(),
        transformers.without_checkpointing(layer),
        transformers.recording_apart() as recorded,
    ):
        if tiles is None:
            output = layer(*args, **kwargs)
        else:
            output = call_checkpointed(layer, args, kwargs, tiles, aliased)
    stored = {
        name: {key: x for key, x in table.items() if not _is_same(x, before[name].get(key))}
        for name, table in kwargs.items()
        if isinstance(table, dict)
    }
    return output, recorded, stored


def _is_same(first: Any, second: Any) -> bool:
    return list(map(id, tree_leaves(first))) == list(map(id, tree_leaves(second)))


def _leaves_behind(start: Any) -> set[int]:
    """The identities of the tensors that a backward pass from this node reaches."""
    seen, waiting = {start}, [start]
    while waiting:
        earlier = {node for node, _ in waiting.pop().next_functions} - seen - {None}
        seen |= earlier
        waiting += earlier
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class DetachedRun:
    """A layer's forward pass, in an autograd graph that ends at `inputs` and at aliases of its parameters."""

    def __init__(self, found: Replayable, tree: Tree, inputs: list[Tensor], recompute: bool) -> None:
        # A parameter's gradient accumulator belongs to the main stream, and would draw it into a capture.
        trainable = found.trainable if torch.is_grad_enabled() else Places([])
        with trainable.aliased() as aliases, without_cached_casts(inputs[0].device):
            # A recomputation needs them too, since a swap may choose its path by ZeRO's marks on a parameter.
            call = functools.partial(_call, found, tree, functools.partial(trainable.holding, aliases))
            if recompute and found.tiles is None:
                # It stops recomputing at the last saved tensor. The random state is put back at each replay.
                output = checkpoint(call, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                output = call(*inputs)
        self.tree, outputs = take_apart(output)
        self.outputs = [y.detach() for y in outputs]
        self.differentiable = [y.requires_grad for y in outputs]
        self._edges = [get_gradient_edge(y) for y in outputs if y.requires_grad]
        self._leaves = [*inputs, *aliases]
        # Frozen layers before the first trainable one have none.
        self.has_backward = torch.is_grad_enabled() and bool(self._edges)

    def reached(self) -> list[set[int]]:
        """For each output with a gradient, the places in `gradients` of the leaves that it depends on."""
        if len(self._edges) == 1:
            return [set(range(len(self._leaves)))]
        behind = [_leaves_behind(edge.node) for edge in self._edges]
        return [{i for i, leaf in enumerate(self._leaves) if id(leaf) in ids} for ids in behind]

    def gradients(self, incoming: Sequence[Tensor]) -> list[Tensor | None]:
        """For each input, and then for each trainable parameter."""
        wanted = [leaf for leaf in self._leaves if leaf.requires_grad]
        with without_any_autocast(), torch.autograd.set_multithreading_enabled(False):
            found = iter(torch.autograd.grad(self._edges, wanted, incoming, allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in self._leaves]


def _room_for(x: Tensor) -> Tensor:
    return capture.unfilled(x.shape, x.dtype, x.device)


def signature_of(tree: Tree, recompute: bool) -> Hashable:
    return tree.signature, recompute, *transformers.recorded()


class LayerGraphs:
    backward_graph: Graph

    def __init__(
        self, pool: Pool, found: Replayable, tree: Tree, like: list[Tensor], recompute: bool, scratch: int
    ) -> None:
        """Capture the forward graph. Nothing runs. `scratch` is about the bytes that either pass needs."""
        self.pool, self.found, self.recompute, self.scratch = pool, found, recompute, scratch
        # Through `data`, so that a copy does not count as a change to what another layer has saved.
        self.staged = [x.data for x in found.gathered.read()]
        self.signature = signature_of(tree, recompute)
        with pool.capturing(scratch) as self.forward_graph:
            inputs = [_room_for(x).requires_grad_(x.requires_grad) for x in like]
            run = DetachedRun(found, tree, inputs, recompute)
        self.inputs, self.outputs = [borrowed(x) for x in inputs], [borrowed(y) for y in run.outputs]
        self.output_tree, self.differentiable = run.tree, run.differentiable
        run.outputs.clear()
        self.has_backward = run.has_backward
        self._run = run if self.has_backward else None
        if recompute:
            self.capture_backward()

    def capture_backward(self) -> None:
        """The pool then counts the activations as free, so later layers must have been captured whole."""
        run, self._run = self._run, None
        if run is None:
            return
        self.reached = run.reached()
        with self.pool.capturing(self.scratch) as self.backward_graph:
            incoming = [_room_for(y) for y, has in zip(self.outputs, self.differentiable, strict=True) if has]
            gradients = run.gradients(incoming)
        self.incoming = [borrowed(x) for x in incoming]
        self.gradients = [None if x is None else borrowed(x) for x in gradients]

    def load(self, gathered: Sequence[Tensor]) -> None:
        """Before a replay, copy a sharded layer's weights to where the graphs read them."""
        if gathered:
            copy_each(self.staged, gathered)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        copy_each(self.inputs, inputs)
        self.forward_graph.replay()
        return [y.clone() for y in self.outputs]

    def backward(
        self, inputs: Sequence[Tensor], incoming: Sequence[Tensor], random_state: Tensor, intact: bool
    ) -> list[Tensor | None]:
        """`random_state` is the forward pass's. `intact` is whether its activations are still there."""
        generator = self.pool.generator
        now = generator.get_state()
        generator.set_state(random_state)
        try:
            if self.recompute or not intact:
                copy_each(self.inputs, inputs)
                if not self.recompute:
                    self.forward_graph.replay()
            copy_each(self.incoming, incoming)
            self.backward_graph.replay()
        finally:
            generator.set_state(now)
        of_inputs, of_parameters = self.gradients[: len(inputs)], self.gradients[len(inputs) :]
        copies = iter(copies_of([x for x in of_parameters if x is not None]))
        return [
            *(None if x is None else x.clone() for x in of_inputs),
            *(None if x is None else next(copies) for x in of_parameters),
        ]


class PoolOwner:
    """Which forward pass has its activations in the pool, and for how many layers from the first."""

    def __init__(self) -> None:
        self._pass: object = None
        self._layers = 0

    def claim(self, forward_pass: object, layers: int) -> None:
        self._pass, self._layers = forward_pass, layers

    def is_intact(self, forward_pass: object, index: int) -> bool:
        return self._pass is forward_pass and index < self._layers

    def release(self, forward_pass: object, index: int) -> None:
        """A backward graph may overwrite what its own layer and the later ones left, or any other pass's."""
        self.claim(forward_pass, min(self._layers, index) if self._pass is forward_pass else 0)


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graphs: LayerGraphs, owner: PoolOwner, step: object, index: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """`tensors` are the inputs, and then the trainable parameters."""
        inputs, weights = tensors[: len(graphs.inputs)], graphs.found.tensors.read()
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.place, ctx.random_state = (owner, step, index), graphs.pool.generator.get_state()
        # The backward graph reads this memory, even if someone gives the parameters new data meanwhile.
        with without_subclass_dispatch():
            storages = list(map(Tensor.untyped_storage, weights))
            ctx.kept = graphs, Held(() if graphs.recompute else weights), storages
        # FSDP2 frees their memory, and gives them new memory for the backward pass.
        ctx.gathered = graphs.found.gathered.read()
        graphs.load(ctx.gathered)
        owner.claim(step, index + 1)
        outputs = graphs.forward(inputs)
        ctx.mark_non_differentiable(
            *(y for y, has in zip(outputs, graphs.differentiable, strict=True) if not has)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a layer under cuda_graphs")
        inputs = ctx.saved_tensors
        (graphs, weights, _), (owner, step, index) = ctx.kept, ctx.place
        if weights.have_changed():
            raise RuntimeError("a weight needed for the backward pass was modified by an in-place operation")
        given = [x for x, has in zip(incoming, graphs.differentiable, strict=True) if has]
        wanted = [
            torch.zeros_like(like) if x is None else x for x, like in zip(given, graphs.incoming, strict=True)
        ]
        # What only an unused output depends on gets no gradient, where the graph gives zeros.
        reached = set().union(*(own for x, own in zip(given, graphs.reached, strict=True) if x is not None))
        with graphs.pool.exclusive():
            intact = owner.is_intact(step, index)
            owner.release(step, index)
            graphs.load(ctx.gathered)
            gradients = graphs.backward(inputs, wanted, ctx.random_state, intact)
        if not graph_is_retained():
            ctx.kept = None
        return None, None, None, None, *(x if i in reached else None for i, x in enumerate(gradients))
