"""What a model returns as `logits` when the fused loss never made them."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.runtime.device import autocast_dtype, without_autocast
from ...kernels.runtime.launch import refuse_double_backward
from ...kernels.runtime.recompute import Held
from ...kernels.runtime.rows import widened
from ...kernels.runtime.torch_private import (
    in_autograd_function,
    tensor_without_storage,
    tree_map_only,
    version_of,
    without_subclass_dispatch,
)
from .form import Form

ADVICE = "Patch the model with fused_loss=False to keep its logits, or call it without labels."


class LogitsUnavailable(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"kernelgraft's fused loss did not keep the logits, and {reason}. {ADVICE}")


class _MissingAttribute(LogitsUnavailable, AttributeError):
    """Also an AttributeError, so that libraries can look through a model's outputs with `hasattr`."""


class Origin(Protocol):
    """The head's call. While the forward that made it runs, its logits follow what a `Form` can express."""

    is_open: bool

    def shape(self, form: Form) -> tuple[int, ...]: ...

    def logits(self, form: Form, dtype: torch.dtype | None = None) -> Any: ...

    def note_read(self, method: str) -> None: ...


class UnreadableLogits:
    """Stands for logits that cannot be made later. It is no tensor, since Dynamo cannot build a subclass."""

    def __init__(self, reason: str, origin: Origin, form: Form) -> None:
        self.reason, self.origin, self.form = reason, origin, form

    def __repr__(self) -> str:
        return f"<logits not kept: {self.reason}>"

    def _same(self, *args: Any, **kwargs: Any) -> "UnreadableLogits":
        return self

    # Upstream and Accelerate cast and move every output.
    to = float = contiguous = _same

    def _then(self, method: str, *args: Any) -> "UnreadableLogits":
        form = self.form.then(method, args) if self.origin.is_open else None
        if form is None:
            raise LogitsUnavailable(self.reason)
        return UnreadableLogits(self.reason, self.origin, form)

    def __mul__(self, factor: Any) -> "UnreadableLogits":
        return self._then("mul", factor)

    def __truediv__(self, divisor: Any) -> "UnreadableLogits":
        return self._then("div", divisor)

    def __getitem__(self, index: Any) -> "UnreadableLogits":
        return self._then("__getitem__", index)

    def tanh(self) -> "UnreadableLogits":
        return self._then("tanh")

    __rmul__ = mul = multiply = __mul__
    div = divide = true_divide = __truediv__

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.origin.is_open:
            raise _MissingAttribute(self.reason)
        return self.origin.shape(self.form)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LogitsUnavailable(self.reason)

    __setitem__ = __iter__ = __len__ = __array__ = __neg__ = __matmul__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __rtruediv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("reason", "origin", "form"):
            raise AttributeError(name)
        raise _MissingAttribute(self.reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls) and not kwargs:
            return args[0]._then(func.__name__, *args[1:])
        tree_map_only(cls, cls._refuse, (args, kwargs))
        raise LogitsUnavailable("they cannot be made later")


class HeadInputs:
    """The head's input and parameters, for as long as they still give the forward pass's logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> None:
        self.form = form
        self.shape = (*hidden.shape[:-1], len(weight))
        self.dtype = autocast_dtype(hidden) or hidden.dtype
        self.device = hidden.device
        self.tensors = [t for t in (hidden.detach(), weight, bias) if t is not None]
        self.held = Held([tensor for tensor in self.tensors if not tensor.is_inference()])
        # Fused optimizers do not bump versions, so one value per vocabulary entry is remembered as well.
        self.samples = [sample.clone() for sample in self._samples()]

    def _samples(self) -> list[Tensor]:
        return [parameter.detach().view(len(parameter), -1)[:, 0] for parameter in self.tensors[1:]]

    def expire(self, _gradient: Tensor | None = None) -> None:
        self.tensors, self.samples, self.held = [], [], Held([])

    def compute(self, dtype: torch.dtype) -> Tensor:
        if not self.tensors:
            raise LogitsUnavailable("they cannot be made after the backward pass")
        if any(tensor.untyped_storage().size() == 0 and tensor.numel() for tensor in self.tensors):
            raise LogitsUnavailable("the head's weight has been sharded again")
        pairs = zip(self._samples(), self.samples, strict=True)
        unchanged = all(
            now.device == then.device and torch.allclose(now.to(then.dtype), then, 0, 0, equal_nan=True)
            for now, then in pairs
        )
        if self.held.have_changed() or not unchanged:
            raise LogitsUnavailable("the head's weight or input has changed since the forward pass")
        with torch.no_grad(), without_autocast(self.tensors[0]):
            return self.form.of(F.linear(*(tensor.to(self.dtype) for tensor in self.tensors)).to(dtype))


_METADATA_METHODS = {
    "__len__", "__hash__", "dim", "element_size", "get_device", "is_complex", "is_floating_point",
    "ndimension", "nelement", "numel", "register_hook", "retain_grad", "size",
}  # fmt: skip
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag", "__cuda_array_interface__"}


class LazyLogits(Tensor):
    """A tensor whose values are computed when they are first read.

    It has a real `grad_fn`, so a gradient reaches the model even through a user's own autograd function.
    """

    inputs: HeadInputs
    origin: Origin
    computed: Tensor | None

    @staticmethod
    def __new__(cls, inputs: HeadInputs, origin: Origin, dtype: torch.dtype) -> "LazyLogits":  # type: ignore[no-untyped-def]
        lazy = tensor_without_storage(cls, inputs.shape, dtype=dtype, device=inputs.device)
        lazy.inputs, lazy.origin, lazy.computed = inputs, origin, None
        return lazy

    @property
    def form(self) -> Form:
        return self.inputs.form

    def read(self, method: str) -> Tensor:
        if self.computed is None:
            self.origin.note_read(method)
            with torch.inference_mode(False), torch.enable_grad():
                self.computed = _Read.apply(self)
        if in_autograd_function() and self.requires_grad and version_of(self.computed):
            raise LogitsUnavailable("an autograd function would miss the in-place change made to them")
        return self.computed

    def _lazy_cast(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Accelerate casts and moves every output, and DDP clones it in an autograd function.

        Neither counts as reading it. Anyone else clones it in order to keep it.
        """
        unread = name in ("float", "to", "contiguous") or (name == "clone" and in_autograd_function())
        if self.computed is not None or not unread or kwargs.get("copy"):
            return None
        sample = torch.empty(0, dtype=self.dtype, device=self.device)
        result = getattr(sample, name)(*args, **kwargs)
        if result.device != self.device or not result.is_floating_point():
            return None
        return self if result is sample else _Cast.apply(self, result.dtype)

    def _lazy_step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Only for the model's own forward: a user may keep the result beyond the backward pass."""
        follows = self.origin.is_open and self.computed is None and not kwargs
        form = self.form.then(name, args) if follows else None
        return None if form is None else self.origin.logits(form, self.dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_getter = name == "__get__" and getattr(func.__self__, "__name__", "") not in _VALUE_PROPERTIES  # type: ignore[attr-defined]
        with without_subclass_dispatch():
            if is_getter or name in _METADATA_METHODS:
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls):
                for follow in (args[0]._lazy_cast, args[0]._lazy_step):
                    if (lazy := follow(name, args[1:], kwargs)) is not None:
                        return lazy
            args, kwargs = tree_map_only(cls, lambda lazy: lazy.read(name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++ callers. Autograd has already recorded the call against the lazy tensor."""

        def values(lazy: LazyLogits) -> Tensor:
            return lazy.inputs.compute(lazy.dtype) if lazy.computed is None else lazy.computed

        args, kwargs = tree_map_only(cls, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.computed is not None:
            return repr(self.computed)
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, origin: Origin, form: Form, dtype: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        # An alias keeps its values if the weight's `.data` is replaced before the backward pass.
        capped_bias = None if bias is None or form.softcap is None else bias.detach()
        ctx.save_for_backward(hidden, weight.detach(), capped_bias)
        inputs = HeadInputs(hidden, weight, bias, form)
        ctx.form, ctx.dtype = form, inputs.dtype
        return LazyLogits(inputs, origin, dtype or inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 6
        refuse_double_backward("the fused loss's lazy logits")
        hidden, weight, bias = (None if x is None else x.to(ctx.dtype) for x in ctx.saved_tensors)
        assert hidden is not None and weight is not None
        scale, softcap, _ = ctx.form
        if softcap is not None:
            with without_autocast(hidden):
                squashed = widened(F.linear(hidden, weight, bias)).mul_(scale / softcap).tanh_()
            gradient = squashed.square_().neg_().add_(1).mul_(gradient)
        gradient = (gradient if scale == 1 else gradient * scale).to(ctx.dtype)
        rows = gradient.flatten(0, -2)
        return (
            gradient @ weight if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            *(None,) * 3,
        )


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        return LazyLogits(lazy.inputs, lazy.origin, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        # Detached, so that it does not count as a view made inside this function and may be edited in place.
        return lazy.inputs.compute(lazy.dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def lazy_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, origin: Origin, form: Form, dtype: torch.dtype | None
) -> LazyLogits:
    return _Defer.apply(hidden, *form.rows_of(weight, bias), origin, form, dtype)
