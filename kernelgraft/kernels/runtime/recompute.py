"""Not saving what is cheap: a tensor that a kernel can make again, or a parameter that lives on anyway."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .device import has_kernels
from .torch_private import (
    SavedTensorHooks,
    graph_is_retained,
    saved_tensor_hooks,
    saved_tensor_hooks_are_allowed,
    storage_id,
    version_of,
)

# Below this, a step is host-bound, and another launch costs more than the memory is worth.
MIN_BYTES = 2**23
RECIPE = "kernelgraft's recipe"
T = TypeVar("T")
# ZeRO-3 sets this on a parameter that it frees after the forward pass, and gathers again for the backward.
REGATHERED = "ds_shape"


class Held:
    """Tensors that are kept outside autograd's storage, and so outside its check for in-place changes."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.versions = tensors, list(map(version_of, tensors))

    def have_changed(self) -> bool:
        return list(map(version_of, self.tensors)) != self.versions

    def get(self) -> Sequence[Tensor]:
        if self.have_changed():
            raise RuntimeError("a tensor needed for the backward pass was modified by an in-place operation")
        return self.tensors


class Recipe(NamedTuple):
    """`op(*inputs)` gives a tensor again, bit for bit. `op` is one of our kernels."""

    op: Callable[..., Tensor]
    inputs: Held


def _recipe(op: Callable[..., Tensor], inputs: Sequence[Tensor], options: dict[str, Any]) -> Recipe:
    return Recipe(functools.partial(op, **options), Held([tensor.detach() for tensor in inputs]))


def _can_be_left_out(y: Tensor) -> bool:
    # Under checkpointing or an offloader, whatever is saved leaves the device anyway.
    return y.requires_grad and has_kernels(y.device) and saved_tensor_hooks() is None


def with_recipe(op: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
    """`op(*inputs, **options)`. If that is large, its node in autograd's graph carries its recipe."""
    y = op(*inputs, **options)
    if not torch.compiler.is_compiling() and y.nbytes >= MIN_BYTES and _can_be_left_out(y):
        node: Any = y.grad_fn
        notes = node.metadata
        notes[RECIPE] = _recipe(op, inputs, options), version_of(y)
        # The graph outlives the backward pass, and the inputs must not.
        node.register_hook(lambda *_: notes.update({RECIPE: None}))
    return y


def recipe_of(y: Tensor) -> Recipe | None:
    """The recipe that `with_recipe` gave `y`, if it still holds."""
    node: Any = y.grad_fn
    if node is None or y.nbytes < MIN_BYTES or node.metadata.get(RECIPE) is None:
        return None
    recipe, version = node.metadata[RECIPE]
    return recipe if version == version_of(y) and not recipe.inputs.have_changed() else None


class recomputed:
    """`with recomputed(op, *inputs) as y`: PyTorch's ops in the block save the recipe in place of `y`."""

    def __init__(self, op: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> None:
        self.y = y = op(*inputs, **options)
        self.hooks: Any = None
        compiling = torch.compiler.is_compiling()
        if not compiling and y.numel() and _can_be_left_out(y) and saved_tensor_hooks_are_allowed():
            self.hooks = _hooks_for(y, _recipe(op, inputs, options))

    def __enter__(self) -> Tensor:
        if self.hooks is not None:
            self.hooks.__enter__()
        return self.y

    def __exit__(self, *exception: Any) -> None:
        if self.hooks is not None:
            self.hooks.__exit__(*exception)


def _hooks_for(y: Tensor, recipe: Recipe) -> torch.autograd.graph.saved_tensors_hooks:
    storage, version, dtype = storage_id(y), version_of(y), y.dtype

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        plain = type(saved) is Tensor and saved.layout == torch.strided and saved.dtype == dtype
        if plain and storage_id(saved) == storage and version_of(saved) == version:
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: recipe.op(*recipe.inputs.get()).as_strided(*view)
        # A leaf stays the same object, since sharding swaps its data. Detaching the others avoids a cycle.
        held = Held([saved if saved.is_leaf else saved.detach()])
        return lambda: held.get()[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())


class _Keeping(threading.local):
    keep: Callable[[Callable[[], Any]], Any] | None = None


_keeping = _Keeping()


@contextlib.contextmanager
def keeping_results(keep: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Give `keep` each `worth_keeping` computation of the block. It may return an earlier run's result."""
    before, _keeping.keep = _keeping.keep, keep
    try:
        yield
    finally:
        _keeping.keep = before


def worth_keeping(compute: Callable[[], T]) -> T:
    """`compute()`, whose tensors are small beside its cost, so that a checkpoint may store them."""
    return compute() if torch.compiler.is_compiling() or _keeping.keep is None else _keeping.keep(compute)


class _Packed:
    """Tensors that were handed to saved-tensor hooks.

    Parameters are not, since the hooks are slow Python and could free nothing.
    """

    def __init__(self, tensors: list[Any], hooks: SavedTensorHooks) -> None:
        self.values, self.unpack, self.packed, parameters = tensors, hooks.unpack, [], []
        for position, tensor in enumerate(tensors):
            if type(tensor) is nn.Parameter:
                # A recomputation reads a replaced `.data`, so under checkpointing the backward pass must too.
                is_aliased = hooks.notes is None and not hasattr(tensor, REGATHERED)
                tensors[position] = tensor.detach() if is_aliased else tensor
                parameters.append(tensor)
            elif tensor is not None:
                tensors[position] = hooks.pack(tensor)
                self.packed.append(position)
        self.parameters = Held(parameters)

    def get(self) -> list[Any]:
        tensors = list(self.values)
        for position in self.packed:
            tensors[position] = self.unpack(tensors[position])
        self.parameters.get()
        return tensors


def save(ctx: Any, *records: Any) -> None:
    """`save_for_backward` for named tuples, whose fields hold a tensor, None or a list of tensors.

    Call it before the last large matmul. Checkpointing stops recomputing a region at the last tensor that it
    is handed, and autograd would hand the tensors over only after the whole forward.
    """
    tensors: list[Any] = []
    ctx.layouts = []
    for record in records:
        places: list[int | slice] = []
        for field in record:
            if type(field) is list:
                places.append(slice(len(tensors), len(tensors) + len(field)))
                tensors += field
            else:
                places.append(len(tensors))
                tensors.append(field)
        ctx.layouts.append((type(record), places))
    hooks = None if torch.compiler.is_compiling() else saved_tensor_hooks()
    ctx.hooked = hooks is not None
    if hooks is None:
        # An alias keeps its values if the parameter's `.data` is replaced before the backward pass.
        ctx.save_for_backward(
            *[t.detach() if type(t) is nn.Parameter and not hasattr(t, REGATHERED) else t for t in tensors]
        )
    else:
        ctx.packed = _Packed(tensors, hooks)


def restore(ctx: Any) -> list[Any]:
    """The records that `save` was given."""
    if not ctx.hooked:
        tensors = ctx.saved_tensors
    elif ctx.packed is None:
        raise RuntimeError("to run a backward pass a second time, give the first one retain_graph=True")
    else:
        tensors = ctx.packed.get()
        if not graph_is_retained():
            ctx.packed = None
    return [kind(*map(tensors.__getitem__, places)) for kind, places in ctx.layouts]
