"""A tensor with placeholders where a model dropped its padding, which computes the exact values on demand.

Ops run on the placeholders, below autograd, and `rules.py` says which elements of their results are unknown.
A result with none is a plain tensor, which is where a masked loss ends. Any other use of an unknown element
is a read: the padded batch runs after all, the recorded ops are repeated, and the values are filled in.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..kernels.runtime.device import Later
from ..kernels.runtime.torch_private import (
    after_backward_pass,
    function_called,
    graph_is_retained,
    in_autograd_function,
    in_backward_pass,
    is_composite,
    refuse_memory,
    schema_of,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
    without_python_dispatch,
    without_subclass_dispatch,
)
from .buffers import Buffer, Geometry, Operand, Recipe, storage_of
from .rules import Flags, ReadsAll, rule_for
from .snapshot import ValueUnavailable

aten = torch.ops.aten

# These methods reach a tensor's memory without an op. The second kind can write to it, too.
_SHOW_VALUES = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_SHARE_MEMORY = {
    "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "untyped_storage", "storage",
    "_typed_storage", "as_subclass", "apply_", "map_", "share_memory_",
}  # fmt: skip
_READ_NO_VALUES = {
    "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
    "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_same_size", "record_stream",
}  # fmt: skip
_NO_MEMORY = (
    "kernelgraft tracks this output, and cannot follow it into a C++ extension or another tensor's `.data`. "
    "Pass torch.empty_like(x).copy_(x), or patch the model with unpad=False and fused_loss=False."
)


class _Caller(threading.local):
    # In a backward pass: whether Python made the running call, and not one of autograd's own formulas.
    is_python = False


_caller = _Caller()


class Tracked(Tensor):
    buffer: Buffer
    is_watched = False

    @staticmethod
    def __new__(cls, buffer: Buffer, geometry: Geometry) -> "Tracked":  # type: ignore[no-untyped-def]
        tensor = tensor_without_storage(cls, *geometry, dtype=buffer.dtype, device=buffer.device)
        refuse_memory(tensor, _NO_MEMORY)
        tensor.buffer = buffer
        return tensor

    def __init__(self, *_: Any) -> None:
        """`torch.Tensor(x)` calls this too, on an alias of `x`."""

    def view_type(self) -> type["Tracked"]:
        return Tracked

    def note_hook(self, hook: Any) -> None:
        """Someone will see this tensor's gradient, through `hook` or, if that is None, in another way."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kwargs = function_called(func), kwargs or {}
        if func in _AROUND:
            return _AROUND[func](*args, **kwargs)
        before, _caller.is_python = _caller.is_python, True
        try:
            with without_subclass_dispatch():
                if in_autograd_function():
                    tree_map_only(Tracked, _watch_gradient, (args, kwargs))
                name = getattr(func, "__name__", "")
                name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
                if name in _SHARE_MEMORY:
                    args[0].buffer.make_exact()
                if name in _SHARE_MEMORY or name in _SHOW_VALUES:
                    args = exact_values(args[0]), *args[1:]
                return func(*args, **kwargs)
        finally:
            _caller.is_python = before

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_subclass_dispatch():
            return _handler_for(op)(op, args, kwargs or {})


def flags_of(x: Any) -> Flags:
    """Which elements of `x` are unknown, in a shape that broadcasts to it. None if none is."""
    if not isinstance(x, Tracked) or x.buffer.unknown is None:
        return None
    with without_subclass_dispatch():
        return x.buffer.flags(Geometry.of(x))


def _placeholders(x: Tracked) -> Tensor:
    return x.buffer.view(Geometry.of(x))


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tracked) -> Tensor:
        ctx.set_materialize_grads(False)
        with without_subclass_dispatch():
            return _placeholders(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def with_placeholders(x: Tensor) -> Tensor:
    """`x` as a plain, differentiable tensor, for a caller that will use none of its unknown elements."""
    return _Values.apply(x) if isinstance(x, Tracked) else x


def exact_values(x: Tensor) -> Tensor:
    """`x` as a plain, differentiable tensor."""
    if flags_of(x) is not None:
        x.buffer.make_exact()  # type: ignore[attr-defined]
    return with_placeholders(x)


def reaches(gradient: Tensor, flags: Tensor) -> Tensor:
    """Whether `gradient` is nonzero at a flagged element. A NaN from an overflow elsewhere does not count."""
    along = [dim for dim, size in enumerate(flags.shape) if size == 1]
    largest = torch.linalg.vector_norm(gradient, torch.inf, along, keepdim=True) if along else gradient.abs()
    return ((largest > 0) & flags.to(gradient.device, non_blocking=True)).any()


def stray_gradient() -> RuntimeError:
    return ValueUnavailable(
        "the gradient that reached a padded position", "nothing had read that position", "unpad"
    )


def refuse_later_if(reached: Tensor) -> None:
    """A backstop with no host sync in the pass. Every known way to such a gradient is a read."""
    found = Later(reached)

    def check() -> None:
        if found.get():
            raise stray_gradient()

    after_backward_pass(check)


def is_unrecorded_write(x: Tracked) -> bool:
    """Whether a write to `x` would change a tensor in autograd's graph, and not its gradient."""
    return not torch.is_grad_enabled() if x.requires_grad else x.buffer.has_graph


def operand(x: Any) -> Any:
    """What a recipe keeps of `x`."""
    if isinstance(x, Tracked) and x.buffer.recipe is not None:
        with without_subclass_dispatch():
            return Operand(x.buffer.recipe, x.buffer.output, Geometry.of(x))
    return x


def track(
    values: Tensor, flags: Flags, recipe: Recipe, output: int = 0, cls: type[Tracked] = Tracked
) -> Tracked:
    """`values`, which fill their storage, with placeholders at `flags` that `recipe` can replace."""
    buffer, geometry = Buffer(storage_of(values)), Geometry.of(values)
    if flags is not None:
        buffer.wait_for(recipe, output)
        buffer.start_flags(geometry, flags)
    return cls(buffer, geometry)


def _set_data(x: Tracked, data: Tensor) -> None:
    """Give `x` the memory of `data`. Its graph stays, and a gradient may then reach any of its elements."""
    with without_subclass_dispatch():
        for each in (x, data):
            if isinstance(each, Tracked):
                each.buffer.make_exact()
                # Lazy logits are made by this.
                _placeholders(each)
        plain = _placeholders(data) if isinstance(data, Tracked) else data
        buffer = x.buffer.with_values(storage_of(plain))
        x.data = Tracked(buffer, Geometry.of(plain))
        x.buffer = buffer


def _laid_out(x: Tensor, like: Geometry) -> Tensor:
    if Geometry.of(x) != like:
        x = x.new_empty_strided(like.shape, like.strides).copy_(x)
    return storage_of(x)


def follow(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], flags: Tensor) -> Any:
    """Run `op` on the placeholders, below autograd, and track its results as unknown at `flags`."""
    given, named = tree_map_only(Tracked, _placeholders, (args, kwargs))
    results = op(*given, **named)
    each = list(results) if isinstance(results, tuple) else [results]
    geometries = list(map(Geometry.of, each))

    def again(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return list(map(_laid_out, tree_leaves(op(*args, **kwargs)), geometries))

    recipe = Recipe(again, tree_map_only(Tracked, operand, (args, kwargs)))
    # A further result of another shape, such as a loss's total weight, reads no value.
    each = [
        track(y, flags, recipe, i) if y.ndim == flags.ndim and y.numel() else y for i, y in enumerate(each)
    ]
    return tuple(each) if isinstance(results, tuple) else each[0]


# Ops, by what they do with a tensor's memory


def _decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """In inference mode, ops such as `linear` and `reshape` arrive whole."""
    return op.decompose(*args, **kwargs)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    x = args[0]
    if not isinstance(x, Tracked):
        return _compute(op, args, kwargs)
    x.buffer.has_graph |= x.requires_grad
    # Not `_placeholders`, which would make lazy logits.
    views = op(x.buffer.values.as_strided(*Geometry.of(x)), *args[1:], **kwargs)
    if any(view.dtype != x.dtype or view.is_neg() for view in tree_leaves(views)):
        return op(exact_values(x), *args[1:], **kwargs)
    with torch.inference_mode(x.is_inference()):
        return tree_map_only(Tensor, lambda view: x.view_type()(x.buffer, Geometry.of(view)), views)


def _reshape_in_place(op: Any, args: Any, kwargs: Any) -> Any:
    with without_python_dispatch():
        return op(*args, **kwargs)


def _read_no_values(op: Any, args: Any, kwargs: Any) -> Any:
    def blank(x: Tracked) -> Tensor:
        return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)

    return op(*tree_map_only(Tracked, blank, args), **kwargs)


def _dropout(op: Any, args: Any, kwargs: Any) -> Any:
    """A recipe must repeat the same draws, so they are made apart from the values."""
    x, share, trains = args
    _, kept = op(torch.empty(x.shape, dtype=x.dtype, device=x.device), share, trains)
    # ATen takes None for training.
    return x * kept * (1 / (1 - share) if trains is not False and share < 1 else 1.0), kept


def _result_flags(op: Any, named: dict[str, Any]) -> Flags:
    """Raises `ReadsAll` if the op must have exact operands."""
    found = {id(x): flags_of(x) for x in tree_leaves(named) if isinstance(x, Tracked)}
    if all(flags is None for flags in found.values()):
        return None
    rule = rule_for(op)
    if rule is None:
        raise ReadsAll
    flags = rule(named, lambda x: found.get(id(x)))
    if flags is None or not flags.any():
        return None
    # What a custom autograd function computes may become a gradient, which nobody tracks. DDP only clones.
    is_custom = in_autograd_function() or (in_backward_pass() and not torch.is_grad_enabled())
    if flags.ndim == 0 or (is_custom and op is not aten.clone.default):
        raise ReadsAll
    return flags


def _compute(op: Any, args: Any, kwargs: Any) -> Any:
    parameters = schema_of(op).arguments
    named = (
        {p.name: p.default_value for p in parameters}
        | dict(zip((p.name for p in parameters), args, strict=False))
        | kwargs
    )
    written = tree_leaves([named[p.name] for p in parameters if p.alias_info and p.alias_info.is_write])
    waiting = [x for x in written if isinstance(x, Tracked) and x.buffer.recipe is not None]
    # Autograd's formulas multiply the placeholders by a zero gradient. Any other would have been a read.
    if _caller.is_python or not in_backward_pass():
        try:
            flags = _result_flags(op, named)
            if waiting and rule_for(op):
                return _in_place(op, args, kwargs, flags)
            if waiting or (written and flags is not None):
                raise ReadsAll
            if flags is not None:
                return follow(op, args, kwargs, flags)
        except ReadsAll:
            for x in tree_leaves(named):
                if flags_of(x) is not None or any(x is target for target in waiting):
                    x.buffer.make_exact()
    given, options = tree_map_only(Tracked, _placeholders, (args, kwargs))
    results = op(*given, **options)
    if not written:
        return results
    originals = {}
    for plain, x in zip(tree_leaves((given, options)), tree_leaves((args, kwargs)), strict=True):
        originals[id(plain)] = x
        # `resize_`, `set_` and an `out` of another shape.
        if isinstance(x, Tracked) and not plain.is_set_to(_placeholders(x)):
            _set_data(x, plain)
    return tree_map_only(Tensor, lambda y: originals.get(id(y), y), results)


def _in_place(op: Any, args: Any, kwargs: Any, flags: Flags) -> Tracked:
    x, *others = args
    buffer, geometry, unknown = x.buffer, Geometry.of(x), flags_of(x)
    # A gradient could then reach what was unknown, with no read.
    if is_unrecorded_write(x) and unknown is not None and (flags is None or (unknown & ~flags).any()):
        raise ReadsAll
    buffer.has_graph |= any(getattr(y, "requires_grad", False) for y in args)

    def again(before: Tensor, others: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        after = before.clone()
        op(after.as_strided(*geometry), *others, **kwargs)
        return [after]

    given, named = tree_map_only(Tracked, _placeholders, (args, kwargs))
    if buffer.recipe is not None:
        whole = Operand(buffer.recipe, buffer.output, Geometry(buffer.values.shape, (1,)))
        buffer.wait_for(Recipe(again, (whole, *tree_map_only(Tracked, operand, (others, kwargs)))))
        buffer.set_flags(geometry, flags)
    op(*given, **named)
    return x


@functools.cache
def _handler_for(op: Any) -> Callable[[Any, Any, Any], Any]:
    name = op.overloadpacket.__name__
    if name in _READ_NO_VALUES:
        return _read_no_values
    if is_composite(op):
        return _decompose
    if op is aten.native_dropout.default:
        return _dropout
    if torch.Tag.inplace_view in op.tags and name not in ("resize_", "resize_as_", "set_"):
        return _reshape_in_place
    return _view if op.is_view or name == "_unsafe_view" else _compute


# Functions that are followed above autograd


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On a CPU it would read the largest and the smallest index."""
    flags = flags_of(tensor)
    if flags is None or num_classes < 0:
        return F.one_hot(exact_values(tensor), num_classes)
    with without_subclass_dispatch():
        return follow(F.one_hot, (tensor, num_classes), {}, flags[..., None])


def _make_exact_if_reached(buffer: Buffer, geometry: Geometry, gradient: Tensor | None) -> None:
    """A gradient at an unknown element would meet placeholders in the backward pass."""
    flags = buffer.flags(geometry)
    if flags is not None and gradient is not None and reaches(exact_values(gradient), flags):
        buffer.make_exact()


def _watch_gradient(x: Tracked) -> None:
    """For an input of someone's autograd function, which may send a gradient to what it has not read."""
    if x.grad_fn is None or x.is_watched or x.buffer.unknown is None:
        return
    x.is_watched, check = True, functools.partial(_make_exact_if_reached, x.buffer, Geometry.of(x))

    def hook(gradient: Tensor | None) -> None:
        check(gradient)
        # The graph may outlive its backward pass, and the values must not.
        if not graph_is_retained():
            after_backward_pass(handle.remove)

    handle = Tensor.register_hook(x, hook)


def _register_hook(x: Tracked, hook: Callable[[Tensor], Tensor | None]) -> Any:
    def checked(gradient: Tensor | None) -> Tensor | None:
        changed = hook(gradient)  # type: ignore[arg-type]
        if changed is not None and changed is not gradient:
            changed = exact_values(changed)
            _make_exact_if_reached(buffer, geometry, changed)
        return changed

    x.note_hook(hook)
    with without_subclass_dispatch():
        buffer, geometry = x.buffer, Geometry.of(x)
        return Tensor.register_hook(x, checked)


def _as_root(x: Tensor, gradient: Tensor | None) -> Tensor:
    if isinstance(x, Tracked) and gradient is not None:
        _make_exact_if_reached(x.buffer, Geometry.of(x), gradient)
        return with_placeholders(x)
    return exact_values(x)


def _backward(x: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
    _as_root(x, gradient).backward(gradient if gradient is None else exact_values(gradient), *args, **kwargs)


def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    """Calls `torch.autograd.grad` with no tracked argument, so that Python's calls in the pass are seen."""
    given = tree_leaves(grad_outputs) if grad_outputs is not None else [None] * len(outputs)
    edges = []
    for x in inputs:
        if isinstance(x, Tracked):
            x.note_hook(None)
        edges.append(get_gradient_edge(x) if isinstance(x, Tracked) else x)
    zeros = options.pop("materialize_grads", False)
    roots = [_as_root(x, gradient) for x, gradient in zip(outputs, given, strict=True)]
    gradients = torch.autograd.grad(roots, edges, tree_map_only(Tensor, exact_values, given), **options)
    return tuple(
        torch.zeros_like(x) if zeros and y is None else y for x, y in zip(inputs, gradients, strict=True)
    )


_AROUND: dict[Any, Callable[..., Any]] = {
    F.one_hot: _one_hot,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.register_hook: _register_hook,
    Tensor.backward: _backward,
    torch.autograd.grad: _grad,
}
