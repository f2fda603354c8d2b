"""Every use of Triton's private API.

`start` runs a kernel that has run before without Triton's dispatch, which costs more than the launch itself.
A binary is remembered under a key that tells apart at least what Triton specialises on for NVIDIA: each
tensor's dtype and alignment, each integer's size, divisibility and whether it is one, and named arguments.
"""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends import backends
from triton.compiler import make_backend

from ...installation import release
from .torch_private import current_cuda_device, current_cuda_stream

# Triton reads this when a kernel is defined, so a later change to the environment has no effect.
INTERPRETED: bool = bool(triton.knobs.runtime.interpret)

# Those under which tests/kernels/test_launcher.py has passed. Any other takes Triton's public launcher.
TESTED_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))

STARTS_DIRECTLY = (
    torch.version.hip is None and not INTERPRETED and release(triton.__version__) in TESTED_RELEASES
)
HAS_ASCEND_BACKEND = "ascend" in backends

# Each binary's launcher, its handles, and the values of the parameters that follow the positional arguments.
_binaries: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...], tuple[Any, ...]]] = {}


_dtype_of, _misalignment = operator.attrgetter("dtype"), functools.partial(operator.and_, 15)


def npu_cores(index: int) -> tuple[int, int]:
    """The numbers of vector cores and of cube cores."""
    counts = triton.runtime.driver.active.utils.get_device_properties(index)
    return counts["num_vectorcore"], counts["num_aicore"]


@functools.cache
def compiler_options() -> dict[str, bool]:
    """Ask for fused multiply-adds, which Triton 3.10 no longer makes by default.

    Triton refuses an option that the back end does not know.
    """
    wanted = {"enable_fp_fusion": True}
    known = make_backend(triton.runtime.driver.active.get_current_target()).parse_options(dict(wanted))
    return {name: value for name, value in wanted.items() if hasattr(known, name)}


def describe_arguments(arguments: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """What the binary may depend on, and the arguments with addresses in place of tensors.

    A tuple holds either tensors or floats.
    """
    # Every launch passes through here, so the commonest kinds come first and build no tuples.
    kinds: list[Any] = []
    values = list(arguments)
    for position, value in enumerate(arguments):
        if value is None:
            kinds.append(None)
        elif type(value) is int:
            small = -2147483648 <= value <= 2147483647
            kinds.append("one" if value == 1 else not value & 15 if small else (not value & 15, "wide"))
        elif isinstance(value, Tensor):
            values[position] = address = value.data_ptr()
            kinds.append((value.dtype, "unaligned") if address & 15 else value.dtype)
        elif type(value) is not tuple:
            kinds.append(type(value))
        elif type(value[0]) is float:
            kinds.append((float, len(value)))
        else:
            values[position] = addresses = tuple(map(Tensor.data_ptr, value))
            kinds.append((*map(_dtype_of, value), *map(_misalignment, addresses)))
    return kinds, values


class _NoMetadata:
    def __getattr__(self, name: str) -> None:
        """A launcher's source depends on none of it."""


def _compile_beside_launcher(source: Any, **options: Any) -> Any:
    """Compile a kernel, and in another thread its launcher in C, which Triton 3.6 then finds cached.

    Built afterwards, the launcher would add a third to the time.
    """
    with ThreadPoolExecutor(1) as thread:
        launcher = thread.submit(triton.runtime.driver.active.launcher_cls, source, _NoMetadata())
        binary = triton.compile(source, **options)
    launcher.result()
    return binary


def start(kernel: Any, programs: int, warps: int, arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Launch, if the first argument is on the current NVIDIA GPU. Compile-time arguments must be named."""
    first = arguments[0]
    if not (STARTS_DIRECTLY and first.is_cuda and (index := first.get_device()) == current_cuda_device()):
        return False
    kinds, values = describe_arguments(arguments)
    key = (kernel.fn, index, warps, *kinds, *named, *named.values())
    known = _binaries.get(key)
    if known is None:
        # A kernel's first look at a device sets its `compile`.
        if release(triton.__version__) == (3, 6) and kernel.device_caches[index]:
            kernel.compile = _compile_beside_launcher
        binary = kernel[programs,](*arguments, num_warps=warps, **compiler_options(), **named)
        if any(parameter.is_constexpr for parameter in kernel.params[: len(arguments)]):
            raise TypeError(f"{kernel.__name__} was given a compile-time argument by position")
        rest = tuple(named[name] for name in kernel.arg_names[len(arguments) :])
        _binaries[key] = binary.run, (binary.function, binary.packed_metadata), rest
    else:
        launcher, handles, rest = known
        launcher(programs, 1, 1, current_cuda_stream(index), *handles, None, None, None, *values, *rest)
    return True
