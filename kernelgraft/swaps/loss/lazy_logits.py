"""Logits as rows of the hidden state and a head. They are made when an op needs them, for real tokens only.

Views, casts, a scale, a soft cap, `log_softmax` and a choice of rows leave them unmade. Autograd records each
of those as usual, so a gradient that reaches the logits also reaches the model.
"""

import dataclasses
import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.runtime.launch import refuse_double_backward
from ...kernels.runtime.torch_private import (
    graph_is_retained,
    in_backward_pass,
    is_ddp_sink,
    is_formula,
    schema_of,
    tree_map_only,
    without_subclass_dispatch,
)
from ...tracking.buffers import Buffer, Geometry, Recipe, storage_of
from ...tracking.rules import indexed_dims, on_host
from ...tracking.tensor import (
    Tracked,
    exact_values,
    flags_of,
    is_unrecorded_write,
    operand,
    reaches,
    refuse_later_if,
    with_placeholders,
)
from ..children import is_sharding_hook
from .deferred import DeferredHead
from .transform import Transform

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Logits:
    """What a lazy tensor holds."""

    head: DeferredHead
    # On the host, in the shape of the tensor without its vocabulary: which token each row belongs to.
    rows: Tensor
    transform: Transform
    dtype: torch.dtype
    device: torch.device
    # 1 after `log_softmax`, and -1 if that has been negated.
    log_sign: int = 0

    @property
    def entries(self) -> int:
        return self.transform.width(self.head.entries)

    def weights(self) -> tuple[Tensor, Tensor | None]:
        """The head's weight and bias for these entries, in the graph."""
        return self.transform.rows_of(*self.head.weights(differentiable=True))

    def hidden_rows(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return hidden.flatten(0, -2).index_select(0, rows.flatten().to(hidden.device, non_blocking=True))

    def compute(self, hidden: Tensor, rows: Tensor) -> Tensor:
        self.head.check_unchanged()
        z = self.head.logits_of(self.hidden_rows(hidden, rows), self.transform, self.dtype)
        z = z.log_softmax(-1) if self.log_sign else z
        return (z.neg_() if self.log_sign < 0 else z).to(self.device)

    def unknown(self) -> Tensor | None:
        """In the shape of `rows`."""
        unknown = self.head.unknown_rows()
        if unknown is None:
            return None
        own = unknown.take(self.rows)
        return own if own.any() else None


def spread(values: Tensor, known: Tensor) -> Tensor:
    """From the rows of the `known` tokens to those of all. The others repeat one, and so are as finite."""
    if not len(values):
        return values.new_zeros((len(known), *values.shape[1:])) + values.sum(0)
    return values.index_select(0, (known.cumsum(0) - 1).clamp_(min=0).to(values.device, non_blocking=True))


class LogitsBuffer(Buffer):
    """It has one run of elements for each row."""

    def __init__(self, logits: Logits) -> None:
        super().__init__(torch.empty(logits.rows.numel() * logits.entries, dtype=logits.dtype, device="meta"))
        self.device, self.width, self.is_made = logits.device, logits.entries, False
        # The op that is running, for the report.
        self.reader = "an op"
        self.describe(logits)

    def describe(self, logits: Logits) -> None:
        self.logits, unknown = logits, logits.unknown()
        self.unknown = None if unknown is None else unknown.flatten()
        self.recipe = self._own_recipe = None
        if unknown is not None:
            self._own_recipe = Recipe(
                lambda hidden: [storage_of(logits.compute(hidden, logits.rows))],
                (operand(logits.head.hidden),),
            )
            self.wait_for(self._own_recipe)
        # The per-token losses that were last gathered from it, which a sum over the vocabulary can use again.
        self.gathered: Any = None

    def _follow_hidden_state(self) -> None:
        """Once that is exact, a gradient may reach any row, through a tensor that never read this one."""
        waits = self.recipe is not None and self.recipe is self._own_recipe
        if waits and flags_of(self.logits.head.hidden) is None:
            self.make_exact() if self.is_made else self.describe(self.logits)

    def flags(self, geometry: Geometry) -> Tensor | None:
        self._follow_hidden_state()
        return super().flags(geometry)

    def view(self, geometry: Geometry) -> Tensor:
        self._follow_hidden_state()
        if not self.is_made:
            logits, known = self.logits, None if self.unknown is None else ~self.unknown
            with torch.no_grad():
                rows = logits.rows if known is None else logits.rows.flatten()[known]
                values = logits.compute(with_placeholders(logits.head.hidden), rows)
                self._take(storage_of(values if known is None else spread(values, known)))
        return super().view(geometry)

    def fill(self, values: Tensor) -> None:
        if self.is_made:
            super().fill(values)
        else:
            self._take(values)
            self.unknown = self.recipe = None

    def _take(self, values: Tensor) -> None:
        self.values, self.is_made = values, True
        if not in_backward_pass():
            self.logits.head.note_read(self.reader)


class View(NamedTuple):
    """A lazy tensor that is still unmade, and that has the vocabulary in dimension `dim`."""

    logits: Logits
    dim: int

    def is_vocabulary(self, dim: Any) -> bool:
        dims = [dim] if isinstance(dim, int) else list(dim or ())
        return len(dims) == 1 and dims[0] in (self.dim, self.dim - self.logits.rows.ndim - 1)

    def changed(self, **changes: Any) -> "LazyLogits":
        logits = dataclasses.replace(self.logits, **changes)
        shape = list(logits.rows.shape)
        strides = [logits.entries * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        shape.insert(self.dim, logits.entries)
        strides.insert(self.dim, 1)
        return LazyLogits(LogitsBuffer(logits), Geometry(shape, strides))


def view_of(x: Any) -> View | None:
    """None if `x` has been made, or holds no whole rows."""
    if not isinstance(x, LazyLogits) or x.buffer.is_made:
        return None
    with without_subclass_dispatch():
        geometry, whole = Geometry.of(x), x.buffer.logits
    runs = geometry.in_runs(x.buffer.width)
    if runs is None:
        return None
    inner = [dim for dim, size in enumerate(runs.shape) if size != geometry.shape[dim]]
    if len(inner) != 1 or geometry.strides[inner[0]] != 1 or geometry.offset % x.buffer.width:
        return None
    entries = geometry.shape[inner[0]]
    if whole.log_sign and entries != whole.entries:
        return None
    rows = whole.rows.contiguous().view(-1).clone().as_strided(*runs).squeeze(inner[0])
    transform = whole.transform if entries == whole.entries else whole.transform._replace(entries=entries)
    return View(dataclasses.replace(whole, rows=rows, transform=transform), inner[0])


def has_plain_graph(x: "LazyLogits") -> bool:
    """Whether a gradient would reach the head by just the ops that were followed, which a fused loss skips.

    It would not after `detach`, or through someone's autograd function.
    """
    with without_subclass_dispatch():
        node: Any = x.grad_fn
        output, head = x.output_nr, x.buffer.logits.head
        if not torch.is_grad_enabled() or not any((x.requires_grad, *head.needs_gradients())):
            return True
    while is_formula(node) or is_ddp_sink(node):
        node, output = node.next_functions[output if is_ddp_sink(node) else 0]
    return getattr(node, "head_needs_gradients", None) == head.needs_gradients()


def whole_logits(x: Any) -> Logits | None:
    """What `x` stands for, if that is all of its head's rows, in order, unmade and in a plain graph."""
    view = view_of(x)
    if view is None or view.logits.log_sign or view.dim != view.logits.rows.ndim:
        return None
    every_row = torch.arange(view.logits.head.hidden.shape[:-1].numel(), device="cpu")
    return view.logits if torch.equal(view.logits.rows.flatten(), every_row) and has_plain_graph(x) else None


def _follow(name: str, x: "LazyLogits", view: View, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's result, if that can stay unmade."""
    logits, is_last = view.logits, view.dim == view.logits.rows.ndim
    if name in ("_to_copy", "clone"):
        dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
        keeps_layout = is_last or kwargs.get("memory_format") in (None, torch.preserve_format)
        leaves_device = device.type == "cpu" and not x.is_cpu
        stays_lazy = dtype.is_floating_point and keeps_layout and not leaves_device
        return view.changed(dtype=dtype, device=device) if stays_lazy else None
    if name == "index" and is_last and max(indexed_dims(args[0])) < view.dim:
        rows = logits.rows[on_host([None if i is None else exact_values(i) for i in args[0]])]
        return View(logits, rows.ndim).changed(rows=rows)
    if logits.log_sign:
        return view.changed(log_sign=-logits.log_sign) if name == "neg" else None
    if name == "_log_softmax" and view.is_vocabulary(args[0]):
        return view.changed(log_sign=1, dtype=torch.float32 if args[1] else x.dtype)
    transform = None if kwargs else logits.transform.then(name.removesuffix("_"), args)
    if transform is None:
        return None
    if not name.endswith("_"):
        return view.changed(transform=transform)
    if x.numel() != len(x.buffer.values) or is_unrecorded_write(x):
        return None
    x.buffer.describe(dataclasses.replace(x.buffer.logits, transform=transform))
    return x


class LazyLogits(Tracked):
    buffer: LogitsBuffer

    def __init__(self, *_: Any) -> None:
        self.buffer.logits.head.tensors.append(weakref.ref(self))

    def view_type(self) -> type[Tracked]:
        return LazyLogits

    def note_hook(self, hook: Any) -> None:
        self.buffer.logits.head.is_hooked |= not is_sharding_hook(hook)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOWERINGS:
            x = args[0] if args else kwargs["input"]
            # Detached logits give the head no gradient.
            with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
                if (result := LOWERINGS[func](*args, **kwargs or {})) is not None:
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = op.overloadpacket.__name__

        def prepared(x: LazyLogits) -> Tensor:
            """A small part is made alone."""
            is_part = (
                not op.is_view and not schema_of(op).is_mutable and 2 * x.numel() <= len(x.buffer.values)
            )
            part = view.changed() if is_part and (view := view_of(x)) is not None else x
            part.buffer.reader = name
            if name != "_to_copy" and not x.buffer.logits.head.is_running and not in_backward_pass():
                # Accelerate casts every output. Any other use shows that the program cares for them.
                x.buffer.logits.head.outlive_step()
            return part

        with without_subclass_dispatch():
            view = None if op.is_view or not args else view_of(args[0])
            result = None if view is None else _follow(name, args[0], view, args[1:], kwargs or {})
            args = tree_map_only(LazyLogits, prepared, args)
        return super().__torch_dispatch__(op, types, args, kwargs) if result is None else result


# By function: what computes its result without the logits, or returns None. `lowering.py` fills this.
LOWERINGS: dict[Any, Any] = {}


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: DeferredHead, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        # Not saved for backward: an offloader would read every position.
        ctx.head, ctx.head_needs_gradients = head, head.needs_gradients()
        with without_subclass_dispatch():
            rows = torch.arange(hidden.shape[:-1].numel(), device="cpu").view(hidden.shape[:-1])
            return View(Logits(head, rows, Transform(), head.dtype, hidden.device), rows.ndim).changed()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        head: DeferredHead = ctx.head
        if not graph_is_retained():
            ctx.head = None
        if gradient is None:
            return None, None, None, None
        refuse_double_backward("the fused loss's lazy logits")
        if head is None:
            raise RuntimeError("the graph of these logits has been freed; pass retain_graph=True to keep it")
        head.check_unchanged()
        x = with_placeholders(head.hidden).flatten(0, -2)
        dz = exact_values(gradient).flatten(0, -2).to(head.dtype)
        unknown, dx = head.unknown_rows(), None
        if unknown is not None:
            refuse_later_if(reaches(dz, unknown[:, None]))
        known = None if unknown is None else (~unknown).nonzero()[:, 0].to(x.device, non_blocking=True)
        rows, dz = (x, dz) if known is None else (x[known], dz[known])
        if ctx.needs_input_grad[1]:
            dx = dz @ head.weights()[0].to(head.dtype)
            dx = dx if known is None else dx.new_zeros(x.shape).index_copy_(0, known, dx)
        return (
            None,
            None if dx is None else dx.view(head.hidden.shape),
            dz.T @ rows.to(head.dtype) if ctx.needs_input_grad[2] else None,
            dz.sum(0) if ctx.needs_input_grad[3] else None,
        )


def lazy_logits(head: DeferredHead) -> LazyLogits:
    return _Head.apply(head, head.hidden, *head.weights(differentiable=True))
