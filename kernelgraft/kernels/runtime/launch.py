"""How a kernel is started, in eager mode and under `torch.compile`."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, get_type_hints

import numpy
import torch
from torch import Tensor

from . import device as hardware
from . import triton_private
from .torch_private import dispatch_mode_count, ops_are_replayed, under_legacy_vmap, under_torch_func

P = ParamSpec("P")

# Launches by kernel name, so that a test can prove that the kernels ran.
launch_counts: Counter[str] = Counter()

REMEDY = "It is kernelgraft's: undo the patch for this pass, or call PyTorch's own op."


def launch(kernel: Any, programs: int, warps: int, /, *arguments: Any, **named: Any) -> None:
    """Run `kernel` on the device of its first argument and on that device's current stream."""
    if programs == 0:
        return
    if not triton_private.start(kernel, programs, warps, arguments, named):
        device = arguments[0].device
        if not hardware.is_current(device):
            with hardware.made_current(device):
                return launch(kernel, programs, warps, *arguments, **named)
        if hardware.INTERPRETED:
            # Masked lanes overflow and divide by zero. A GPU says nothing of it, and NumPy would warn.
            with numpy.errstate(all="ignore"):
                kernel[programs,](*arguments, **named)
        else:
            kernel[programs,](*arguments, num_warps=warps, **triton_private.compiler_options(), **named)
    launch_counts[kernel.__name__] += 1


@contextlib.contextmanager
def uncounted() -> Iterator[Counter[str]]:
    """The block's launches go to the counter that this yields, and not to `launch_counts`."""
    before, own = launch_counts.copy(), Counter[str]()
    try:
        yield own
    finally:
        own.update(launch_counts - before)
        launch_counts.subtract(own)


def _custom_op(launcher: Callable[..., None], outputs: tuple[str, ...]) -> Any:
    """Register `launcher` with PyTorch. A schema has no named tuples, so it lists their fields instead.

    A field of type `Any` is an optional tensor.
    """
    parameters: list[inspect.Parameter] = []
    records, mutated = {}, []
    for position, whole in enumerate(inspect.signature(launcher).parameters.values()):
        fields = [whole]
        if hasattr(whole.annotation, "_fields"):
            records[position] = whole.annotation
            fields = [
                whole.replace(name=f"{whole.name}_{name}", annotation=Tensor | None if kind is Any else kind)
                for name, kind in get_type_hints(whole.annotation).items()
            ]
        parameters += fields
        mutated += [field.name for field in fields if whole.name in outputs]

    def from_fields(*values: Any, **named: Any) -> None:
        arguments = list(values)
        for position, record in records.items():
            own = slice(position, position + len(record._fields))
            arguments[own] = [record(*arguments[own])]
        launcher(*arguments, **named)

    from_fields.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
    name = launcher.__name__.strip("_")
    torch.library.custom_op(f"kernelgraft::{name}", from_fields, mutates_args=mutated)
    return getattr(torch.ops.kernelgraft, name).default


def opaque(*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a launcher, which fills the tensors named in `outputs`, as a custom op.

    The compiler, tracers and selective checkpointing would otherwise miss its writes. Other calls go straight
    to the launcher and skip the dispatcher. The caller allocates the outputs, so it needs no shape function.
    Arguments may be grouped in named tuples, which are passed by position.
    """

    def register(launcher: Callable[P, None]) -> Callable[P, None]:
        op = _custom_op(launcher, outputs)

        @functools.wraps(launcher)
        def call(*arguments: P.args, **named: P.kwargs) -> None:
            if torch.compiler.is_compiling() or (dispatch_mode_count() and ops_are_replayed()):
                groups = [value if isinstance(value, tuple) else (value,) for value in arguments]
                op(*[field for group in groups for field in group], **named)
            else:
                launcher(*arguments, **named)

        return call

    return register


def refuse_double_backward(op: str) -> None:
    """Raise if this backward pass is being differentiated or batched. Call it first.

    `once_differentiable` stays silent when the incoming gradient is a constant, and a gradient penalty would
    then lose its second-order term.
    """
    if torch.compiler.is_dynamo_compiling():
        return
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"{op} has no double backward, so it cannot run with create_graph=True. {REMEDY}")
    if under_torch_func() or under_legacy_vmap():
        raise RuntimeError(f"{op} cannot take batched gradients, as from is_grads_batched or vmap. {REMEDY}")
