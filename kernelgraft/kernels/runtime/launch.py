"""How a kernel is started, in eager mode and under `torch.compile`."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy
import torch

from . import device as hardware
from . import triton_private

P = ParamSpec("P")

# Launches by kernel name, so that a test can prove that the kernels ran.
launch_counts: Counter[str] = Counter()


def launch(kernel: Any, programs: int, warps: int, /, *arguments: Any, **named: Any) -> None:
    """Run `kernel` on the device of its first argument and on that device's current stream."""
    if programs == 0:
        return
    device = arguments[0].device
    if not hardware.is_current(device):
        with hardware.made_current(device):
            return launch(kernel, programs, warps, *arguments, **named)
    launch_counts[kernel.__name__] += 1
    if hardware.INTERPRETED:
        # Masked lanes overflow and divide by zero. A GPU says nothing of it, and NumPy would warn.
        with numpy.errstate(all="ignore"):
            kernel.run(*arguments, grid=(programs,), warmup=False, **named)
    elif hardware.is_nvidia(device):
        triton_private.run(kernel, programs, warps, device.index, arguments, named)
    else:
        kernel.run(*arguments, grid=(programs,), warmup=False, num_warps=warps, **named)


def opaque(*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a launcher, which fills the tensors named in `outputs`, as a custom op for the compiler.

    Eager calls go straight to the launcher and skip the dispatcher. The caller allocates the outputs, so the
    op needs no shape function.
    """

    def register(launcher: Callable[P, None]) -> Callable[P, None]:
        name = launcher.__name__.strip("_")
        torch.library.custom_op(f"kernelgraft::{name}", launcher, mutates_args=outputs)
        op = getattr(torch.ops.kernelgraft, name).default

        @functools.wraps(launcher)
        def call(*arguments: P.args, **named: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                op(*arguments, **named)
            else:
                launcher(*arguments, **named)

        return call

    return register


def refuse_double_backward(op: str) -> None:
    """Call first in a backward pass.

    `once_differentiable` stays silent when the incoming gradient is a constant, and a gradient penalty would
    then lose its second-order term.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"{op} has no double backward, so it cannot run with create_graph=True")


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing, an offloader or anything else handles the tensors that are saved now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
